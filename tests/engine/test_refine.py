"""Whole jobs, through the library."""

import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from timm.data import create_transform

import netlathe
from netlathe.context import StepContext
from netlathe.data.resolution import find_dataset
from netlathe.errors import InputError
from netlathe.export.prediction import predict_images
from netlathe.export.quantization import quantize_onnx
from netlathe.pipeline.inspection import inspect_job
from netlathe.pipeline.runner import run_step
from netlathe.search.lagrangian_sampler import LagrangianSampler
from netlathe.spec import JobSpec, Limits
from netlathe.training.train_step import TrainStep
from support.tiny_models import IMAGE_SIZE, build_tiny_module, create_tiny_job


@pytest.fixture(scope="module")
def digits_directory(tmp_path_factory):
    """The digits, with a test split that the tests can score for themselves."""
    root = tmp_path_factory.mktemp("digits")
    for number, item in enumerate(find_dataset("sample:digits", Limits()).read(root).samples):
        directory = root / "set" / {0: "test", 1: "val"}.get(number % 6, "train") / item.labels[0]
        directory.mkdir(parents=True, exist_ok=True)
        item.path.rename(directory / item.path.name)
    return root / "set"


@pytest.fixture
def job(tmp_path, digits_directory):
    return create_tiny_job(tmp_path) | {"dataset": str(digits_directory), "device": "cpu"}


def set_training_options(job, **training):
    return job | {"training": job["training"] | training}


def read_weights(directory, name):
    return (directory / name / "model.safetensors").read_bytes()


def test_report_matches_exported_files(job, digits_directory, tmp_path, device):
    job = set_training_options(job, volterra=True, disturb_label=0.1, max_epochs=4)
    job |= {"budget": {"minutes": 5, "candidates": 3}, "device": device.type}
    del job["operations"]
    netlathe.refine(out=tmp_path / "out", **job)
    report = json.loads((tmp_path / "out/report.json").read_text(encoding="utf-8"))
    assert report["baseline"]["test_score"] > 0.9
    assert [model["name"] for model in report["candidates"][:3]] == ["c1", "c2", "c3"]
    models = {model["name"]: model for model in (report["baseline"], *report["candidates"])}
    int8 = report["candidates"][3]
    parent = models[int8["plan"]["parent"]]
    assert int8["operations"] == [*parent["operations"], "quantize"]
    assert int8["val_score"] == pytest.approx(parent["val_score"], abs=0.03)
    stored = onnx.load(tmp_path / "out" / int8["onnx"]).graph.initializer
    signed = [onnx.numpy_helper.to_array(t) for t in stored if t.data_type == t.INT8]
    assert max(abs(weight).max() for weight in signed) == 64  # two products then fit in 16 bits

    paths = sorted(digits_directory.glob("test/*/*"))
    for model in models.values():
        session = onnxruntime.InferenceSession((tmp_path / "out" / model["onnx"]).read_bytes())
        metadata = session.get_modelmeta().custom_metadata_map
        transform = create_transform(**json.loads(metadata["preprocessing"]))
        images = np.stack([transform(Image.open(path).convert("RGB")) for path in paths])
        predicted_labels = np.array(json.loads(metadata["labels"]))[
            session.run(None, {"images": images})[0].argmax(1)
        ]
        accuracy = np.mean(predicted_labels == [path.parent.name for path in paths])
        assert model["test_score"] == pytest.approx(accuracy)
        network = netlathe.load(tmp_path / "out" / model["name"])
        assert model["params"] == sum(p.numel() for p in network.parameters())
    assert min(model["params"] for model in models.values()) < report["baseline"]["params"]
    for model in report["candidates"][:3]:
        assert "volterra" in model["operations"] and model["recipe"]["disturb_label"] == 0.1
        is_pruned = model["operations"] != ["volterra"]  # else the baseline was trained further
        assert (model["params"] < report["baseline"]["params"]) == is_pruned
        low, high = model["test_interval"]
        assert low < model["test_score"] - report["baseline"]["test_score"] < high
        assert all(
            (tmp_path / "out" / m["image"]).exists() for m in model["test_detail"]["mistakes"]
        )

    [prediction] = predict_images(
        tmp_path / "out" / report["candidates"][-1]["onnx"], paths[-1:], Limits()
    )
    assert prediction.labels[0][0] == predicted_labels[-1]


def test_job_is_reproducible_cached_and_refinable(job, tmp_path, monkeypatch):
    job = set_training_options(job, volterra="auto", disturb_label="auto", stretch_split="auto")
    job["budget"]["minutes"] = 10
    first = netlathe.refine(out=tmp_path / "first", **job)
    assert [model.recipe.views for model in first.candidates] == [first.teacher_views] * 2
    assert [effect.option for effect in first.effects] == [
        "volterra",
        "stretch_split",
        "disturb_label",
    ]

    messages = []

    def record_message(event):
        if event.type == "message":
            messages.append(event.text)

    netlathe.refine(
        out=tmp_path / "reused",
        on_event=record_message,
        **job | {"budget": {"minutes": 10, "candidates": 1}},
    )
    assert [text.split()[2] for text in messages if text.startswith("Reused")] == [
        "decoded",
        "baseline",
        "analysis",
    ]

    monkeypatch.setenv("NETLATHE_HOME", str(tmp_path / "another home"))
    netlathe.refine(out=tmp_path / "repeat", **first.repeat().model_dump())
    for model in first.models:
        assert read_weights(tmp_path / "repeat", model.name) == read_weights(
            tmp_path / "first", model.name
        )

    job |= {"model": tmp_path / "first/baseline", "plans": [{"name": "same"}]}
    second_report = netlathe.refine(out=tmp_path / "again", **job)
    assert (second_report.baseline.recipe, second_report.baseline.test_score) == (
        None,
        first.baseline.test_score,
    )


def test_maximize_respects_caps_and_ignored_layers(job, tmp_path):
    goal = {"maximize": "accuracy", "max_params": 9000, "min_recall": {"0": 0.5}}
    report = netlathe.refine(out=tmp_path / "out", goal=goal, fence=["stem"], **job)
    best = next(model for model in report.models if model.name == report.recommended)
    assert report.goal_met and 5000 < best.params <= 9000 and best.val_classes["0"][0] >= 0.5
    assert (best.layers[0].out_channels, best.layers[0].pinned) == (32, "stem.0 is fenced off")


def test_separation_strategy_retrains_a_module_from_scratch(job, tmp_path):
    module = build_tiny_module("concatenating")
    before = [parameter.clone() for parameter in module.parameters()]
    job = set_training_options(job, from_scratch=True) | {"model": module, "strategy": "separation"}
    report = netlathe.refine(out=tmp_path / "out", image_size=IMAGE_SIZE, **job)
    assert all("paper's rule" in m.plan.reason and m.recipe.from_scratch for m in report.candidates)
    assert {op for m in report.candidates for op in m.operations} <= {"stretch", "split"}
    assert len(report.candidates) == 2 and min(m.val_score for m in report.candidates) > 0.5
    assert all(map(torch.equal, before, module.parameters()))


def test_divergence_fails_one_candidate_and_oom_halves_the_batch(job, tmp_path, monkeypatch):
    step = TrainStep.__call__

    def step_with_memory_limit(self, batch, rate):
        if len(batch["labels"]) > 32:
            torch.empty(2**60, dtype=torch.uint8)
        return step(self, batch, rate * 1e30 if rate > 1 else rate)

    monkeypatch.setattr(TrainStep, "__call__", step_with_memory_limit)
    plans = [
        {"name": "diverging", "recipe": {"learning_rate": 1000}},
        {"name": "orphan", "parent": "diverging"},
        {"name": "large", "recipe": {"batch_size": 128}},
    ]
    report = netlathe.refine(out=tmp_path / "out", plans=plans, **job)
    assert [(m.name, m.recipe.batch_size) for m in report.candidates] == [("large", 32)]
    assert any("diverging failed: training diverged" in note for note in report.notes)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dataset": "nowhere"}, "'nowhere' does not exist"),
        ({"model": "nowhere"}, "'nowhere' does not exist"),
        ({"fence": ["stam"]}, "no layer matches 'stam': the nearest are stem.0"),
        ({"goal": {"min_recall": {"ten": 0.9}}}, "names 'ten', which is no class"),
        ({"seeed": 1}, "did you mean 'seed'"),
        ({"budget": {"minutes": 0.001}}, r"too small.*give \d+ minutes"),
        (
            {"plans": [{"name": "a", "edits": [{"op": "drop", "layer": "x"}]}]},
            "plan 'a'.*no layer 'x'",
        ),
    ],
)
def test_bad_input_is_refused_before_any_training(job, tmp_path, fields, cause):
    events = []
    with pytest.raises(InputError, match=cause):
        netlathe.refine(out=tmp_path / "out", on_event=events.append, **job | fields)
    assert not [event for event in events if event.type == "curve"]


def test_plan_over_the_parameter_limit_is_refused(job, tmp_path):
    size = sum(p.numel() for p in netlathe.load(job["model"]).parameters())
    context = StepContext(cache_directory=tmp_path / "cache", limits=Limits(model_params=size))
    plan = {"name": "wide", "edits": [{"op": "stretch", "layer": "stem.0", "factor": 8}]}
    (tmp_path / "out").mkdir()
    with pytest.raises(InputError, match=r"plan 'wide'.*past the limit"):
        inspect_job(JobSpec(**job, plans=[plan]), tmp_path / "out", context)


def test_collapsed_int8_model_is_omitted_with_a_note(job, tmp_path, monkeypatch):
    def quantize_with_wrong_ranges(source, batches, path):
        quantize_onnx(source, (batch * 1e4 for batch in batches), path)

    monkeypatch.setattr(
        sys.modules["netlathe.pipeline.steps.export"], "quantize_onnx", quantize_with_wrong_ranges
    )
    job |= {"operations": ["narrow", "quantize"], "budget": {"minutes": 5, "candidates": 1}}
    report = netlathe.refine(out=tmp_path / "out", **job)
    assert [model.name for model in report.candidates] == ["c1"]
    assert any("int8 failed: in int8, its score falls from" in note for note in report.notes)


def test_wrong_latency_is_corrected_before_later_rounds(job, tmp_path, monkeypatch):
    def run_step_with_wrong_latency(*arguments):
        result = run_step(*arguments)
        if result.step.name == "export-c1":
            result.model.latency_ms = 1e-9
        return result

    def record_latencies(sampler, count):
        rounds.append({model.name: model.latency_ms for model in sampler.state.models})
        return propose_plans(sampler, count) if len(rounds) < 3 else []

    rounds, propose_plans = [], LagrangianSampler.propose_plans
    monkeypatch.setattr("netlathe.pipeline.local.run_step", run_step_with_wrong_latency)
    monkeypatch.setattr(LagrangianSampler, "propose_plans", record_latencies)
    job |= {"operations": ["narrow"], "budget": {"minutes": 5, "candidates": 3}}
    netlathe.refine(out=tmp_path / "out", **job)
    assert rounds[2]["baseline"] == pytest.approx(rounds[0]["baseline"])
    assert rounds[2]["c1"] > 1e-6


def test_inspection_reports_labels_and_samples(job, tmp_path):
    (tmp_path / "out").mkdir()
    inspection = inspect_job(
        JobSpec(**job), tmp_path / "out", StepContext(cache_directory=tmp_path / "cache")
    )
    assert (inspection.data.labels, inspection.source_score) == (list("0123456789"), None)
    assert {sample.label for sample in inspection.samples} == set(range(10))
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["_images"]
