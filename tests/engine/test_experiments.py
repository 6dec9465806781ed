"""Jobs with controls, seeds and stock models, and multi-label jobs."""

import statistics

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from sklearn.metrics import average_precision_score
from timm.data import create_transform

import netlathe
from netlathe.errors import InputError
from netlathe.export.bundle import read_bundle
from netlathe.importers.sources import Source
from netlathe.tasks import TASKS
from support.tiny_models import IMAGE_SIZE, create_tiny_job

TIMM_TINY = "timm:test_resnet"


@pytest.fixture
def job(tmp_path):
    return create_tiny_job(tmp_path) | {"device": "cpu"}


def test_a_fixed_recipe_adds_a_control_and_a_spread_over_seeds(job, tmp_path):
    recipe = {"epochs": 1, "optimiser": "sgd", "schedule": "cosine", "distil": False}
    plans = [{"name": "slim", "edits": [{"op": "narrow", "layer": "mix.0", "channels": 16}]}]
    job["training"]["augmentation"] = ["shift"]
    report = netlathe.refine(out=tmp_path / "out", plans=plans, recipe=recipe, seeds=2, **job)
    names = ["control-seed-1", "control-seed-2", "slim-seed-1", "slim-seed-2"]
    assert [model.name for model in report.candidates] == names
    assert {(m.recipe.optimiser, round(m.recipe.epochs)) for m in report.candidates} == {("sgd", 1)}
    assert report.candidates[0].params == report.baseline.params
    assert (
        len({(tmp_path / "out" / name / "model.safetensors").read_bytes() for name in names}) == 4
    )
    control, slim = report.spreads
    scores = [model.test_score for model in report.candidates[2:]]
    assert (control.plan, slim.plan, slim.models) == ("control", "slim", names[2:])
    assert (slim.test_mean, slim.test_std) == (statistics.fmean(scores), statistics.stdev(scores))


def test_stock_model_uses_the_job_preprocessing(job, tmp_path, monkeypatch):
    stock = read_bundle(tmp_path / "tiny")
    other = stock.preprocessing.model_copy(update={"mean": (0.5,) * 3, "std": (0.5,) * 3})
    # In place of a hub's download.
    monkeypatch.setattr(
        "netlathe.pipeline.stock.load_source", lambda *_: Source(stock.network, other)
    )
    job["budget"]["candidates"] = 1
    report = netlathe.refine(out=tmp_path / "out", compare_with=[TIMM_TINY], **job)
    assert [(m.name, m.stock) for m in report.candidates] == [("c1", None), ("stock-1", TIMM_TINY)]
    assert report.candidates[1].test_score > 0.85
    assert read_bundle(tmp_path / "out/stock-1").preprocessing.mean == stock.preprocessing.mean


def test_an_unknown_stock_model_is_refused_before_any_training(job, tmp_path):
    events = []
    with pytest.raises(InputError, match="compare_with timm:resnet19: timm has no model"):
        netlathe.refine(
            out=tmp_path / "out", compare_with=["timm:resnet19"], on_event=events.append, **job
        )
    assert not [event for event in events if event.type == "curve"]


def test_separation_plan_can_be_forced_in_a_search(job, tmp_path):
    job["training"]["stretch_split"] = True
    job |= {"operations": ["drop", "split", "stretch"], "budget": {"minutes": 5, "candidates": 1}}
    [model] = netlathe.refine(out=tmp_path / "out", **job).candidates
    assert "stretch" in model.operations or "split" in model.operations


def test_multilabel_job_is_scored_by_map(job, tmp_path):
    random, root = np.random.default_rng(0), tmp_path / "lights"
    root.mkdir()
    is_positive = random.random((400, 3)) < [0.5, 0.3, 0.15]
    rows = ["file,split,blue,green,red"]
    for number, row_labels in enumerate(is_positive):
        pixels = random.integers(0, 150, (IMAGE_SIZE, IMAGE_SIZE, 3)) + 25 * row_labels[::-1]
        Image.fromarray(pixels.astype(np.uint8)).save(root / f"{number}.png")
        split = "test" if number < 80 else "val" if number < 130 else "train"
        rows.append(f"{number}.png,{split},{','.join(map(str, row_labels * 1))}")
    (root / "labels.csv").write_text("\n".join(rows))
    job["training"] |= {"max_epochs": 8, "disturb_label": 0.1}
    report = netlathe.refine(out=tmp_path / "out", **job | {"dataset": root})
    assert (report.metric, report.data.task) == ("map", "multilabel")

    transform = create_transform(
        **read_bundle(tmp_path / "out/baseline").preprocessing.model_dump()
    )
    images = np.stack([transform(Image.open(root / f"{number}.png")) for number in range(80)])
    for model in report.models:
        session = onnxruntime.InferenceSession((tmp_path / "out" / model.onnx).read_bytes())
        [outputs] = session.run(None, {"images": images})
        assert model.test_score == pytest.approx(average_precision_score(is_positive[:80], outputs))
        assert model.precision_at_k[1] == pytest.approx(
            is_positive[np.arange(80), outputs.argmax(1)].mean()
        )
        assert model.test_score > 0.8


def test_multilabel_disturb_label_keeps_label_frequencies():
    generator = torch.Generator().manual_seed(0)
    labels = (torch.rand(50_000, 2, generator=generator) < torch.tensor([0.5, 0.02])).float()
    disturbed = TASKS["multilabel"].disturb_targets(labels, labels, 2, 0.2, generator)
    torch.testing.assert_close(disturbed.mean(0), labels.mean(0), rtol=0.06, atol=0)
    assert labels[disturbed[:, 1] > 0, 1].mean() == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize("name", ["classification", "multilabel"])
def test_fisher_probe_matches_the_loss_hessian(name):
    torch.manual_seed(0)
    task, logits = TASKS[name], torch.randn(1, 4)
    labels = torch.zeros(1, 4) if name == "multilabel" else torch.zeros(1, dtype=torch.long)
    hessian = torch.func.hessian(lambda x: task.compute_loss(x[None], labels).sum())(logits[0])
    signs = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 4)
    directions = task.apply_hessian_root(logits.expand(16, -1), signs)
    torch.testing.assert_close(directions.T @ directions / 16, hessian)
