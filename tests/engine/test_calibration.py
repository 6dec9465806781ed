"""Temperature scaling, and the class thresholds that keep a minimum recall."""

import json

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

import netlathe
from netlathe.export.predict import Predictor
from netlathe.export.runtime import open_session
from netlathe.graph.capture import capture_network
from netlathe.pipeline.calibration import fit_temperature, scale_logits
from netlathe.report import DataReport
from netlathe.spec import Goal
from netlathe.tasks import TASKS
from netlathe.tasks.thresholds import describe_small_samples, fit_threshold


@pytest.mark.parametrize("task", ["classification", "multilabel"])
@pytest.mark.parametrize("overconfidence", [0.3, 4])
def test_temperature_recovers_the_true_probabilities(task, overconfidence):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(3000, 4, generator=generator)
    if task == "classification":
        labels = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    else:
        labels = torch.bernoulli(logits.sigmoid(), generator=generator)
    temperature = fit_temperature(TASKS[task], logits * overconfidence, labels)
    assert temperature == pytest.approx(overconfidence, rel=0.08)


@pytest.mark.parametrize(
    ("margin", "min_confidence", "max_confidence"), [(1, 0.9, 0.99), (8, 0.999, 0.9999)]
)
def test_sample_without_errors_gives_bounded_confidence(margin, min_confidence, max_confidence):
    logits, labels = margin * torch.eye(2).repeat(10, 1), torch.arange(2).repeat(10)
    temperature = fit_temperature(TASKS["classification"], logits, labels)
    assert min_confidence < (logits / temperature).softmax(1).max() < max_confidence


@pytest.mark.parametrize(("tail", "added_node_count"), [(nn.Identity(), 0), (nn.Tanh(), 1)])
def test_scaling_the_logits_is_exact_for_any_head(tail, added_node_count):
    module = nn.Sequential(nn.Conv2d(3, 4, 4), nn.Flatten(), nn.Linear(4, 3), tail)
    network, images = capture_network(module, (3, 4, 4)), torch.randn(5, 3, 4, 4)
    scaled = scale_logits(network, 3.0, images)
    torch.testing.assert_close(scaled(images), 3 * module(images))
    torch.testing.assert_close(network(images), module(images))
    assert len(scaled.nodes) - len(network.nodes) == added_node_count


@pytest.mark.parametrize(("val_count", "test_count"), [(60, 40), (150, 100), (1000, 1000)])
def test_threshold_keeps_the_recall_on_nine_in_ten_test_splits(val_count, test_count):
    rng, recalls = np.random.default_rng(0), []
    for _ in range(150):
        threshold = fit_threshold(rng.random(val_count), 0.9, val_count, test_count)
        recalls.append((rng.random(test_count) >= threshold).mean())
    assert np.mean(np.array(recalls) >= 0.9) >= 0.85
    assert np.mean(recalls) < 0.9 + 0.7 / val_count**0.5


def test_class_with_few_independent_samples_gets_a_warning():
    counts = dict.fromkeys(("train", "val", "test"), (300, 60))
    data = DataReport(labels=["free", "crack"], counts=counts, image_size=8)
    goal = Goal(min_recall={"free": 0.9, "crack": 0.9})
    assert describe_small_samples(data, goal) == []
    data.group_counts = {"val": [50, 10], "test": [50, 10]}
    [warning] = describe_small_samples(data, goal)
    assert "'crack' has too few images to guarantee a recall of 0.9" in warning


def create_results(task):
    """Return results and targets in which the class 1 has probabilities of 0.8 and 0.3."""
    if task == "detection":
        boxes = torch.tensor([[[0.0, 0, 4, 4], [5, 5, 9, 9]]])
        targets = torch.cat([boxes, torch.tensor([[[1.0, 0], [1, 0]]])], 2)
        return [boxes, torch.tensor([[0.8, 0.3]]), torch.tensor([[1, 1]])], targets
    logits = torch.tensor([[0.2, 0.8], [0.7, 0.3]]).log()
    if task == "segmentation":
        return [logits.T[None, :, None]], torch.ones(1, 1, 2, dtype=torch.uint8)
    if task == "multilabel":
        return [logits.exp().logit()], torch.tensor([[0.0, 1], [0, 1]])
    return [logits], torch.tensor([1, 1])


@pytest.mark.parametrize("task_name", TASKS)
def test_every_task_reports_the_recall_at_its_threshold(task_name):
    task = TASKS[task_name]
    results, targets = create_results(task_name)
    probabilities = task.get_true_probabilities(results, targets, 1)
    assert probabilities.tolist() == pytest.approx([0.8, 0.3])
    for threshold, expected_recall in ((0.4, 0.5), (0.25, 1)):
        predictions = task.collect_predictions(
            task.apply_thresholds(results, {1: threshold}), targets
        ).numpy()
        assert (
            task.compute_class_metrics(predictions, 2, task.metrics[0]).recall[1] == expected_recall
        )


def test_exported_model_has_the_reported_recall(tmp_path):
    """The classes overlap, so the most probable class has a recall of about 0.75."""
    rng = np.random.default_rng(0)
    for split in ("train", "val", "test"):
        for label, mean in (("crack", 110), ("free", 140)):
            (tmp_path / "data" / split / label).mkdir(parents=True)
            for index in range(80):
                pixels = (rng.normal(mean, 22) + rng.normal(0, 15, (8, 8, 3))).clip(0, 255)
                Image.fromarray(np.uint8(pixels)).save(
                    tmp_path / f"data/{split}/{label}/{index}.png"
                )
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)
    narrow = {"op": "narrow", "layer": "0", "channels": 8}
    plans = [
        {"name": "small", "edits": [narrow], "recipe": {"epochs": 1}},
        {"name": "int8", "parent": "small", "edits": [{"op": "quantize"}]},
    ]
    report = netlathe.refine(
        nn.Sequential(*layers),
        tmp_path / "data",
        out=tmp_path / "out",
        image_size=8,
        goal={"min_recall": {"crack": 0.9}},
        plans=plans,
        training={"max_epochs": 2, "augmentation": []},
    )
    for model in report.models:
        path = tmp_path / "out" / model.onnx
        metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
        assert json.loads(metadata["class_thresholds"]) == model.class_thresholds
        exported = Predictor(open_session(path))
        is_correct = {
            label: [
                exported.classify_image(Image.open(file))[0][0][0] == label
                for file in (tmp_path / "data/test" / label).iterdir()
            ]
            for label in report.labels
        }
        assert np.mean(is_correct["crack"]) == model.test_detail.recall[0] >= 0.9
        assert np.mean(list(is_correct.values())) == pytest.approx(model.test_score)
        assert model.test_score > 0.55
