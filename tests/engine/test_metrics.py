"""The metrics and confidence intervals of classification and multi-label classification."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from netlathe.errors import InputError
from netlathe.report import DataReport
from netlathe.tasks import TASKS
from netlathe.tasks.metrics import Evaluator


def choose_metric(class_sizes, task_name="classification", requested_metric=None):
    report = DataReport(labels=[], counts={"train": class_sizes}, image_size=8, task=task_name)
    return Evaluator.create_for_dataset(TASKS[task_name], requested_metric, report).metric


def create_evaluator(metric) -> Evaluator:
    return Evaluator(TASKS["multilabel" if metric == "map" else "classification"], metric)


def stack_predictions(outputs, labels):
    return np.stack([outputs, labels], 1)


def score_outputs(outputs, labels, metric):
    return create_evaluator(metric).compute_score(stack_predictions(outputs, labels))


def compute_paired_interval(outputs, reference, labels, metric):
    predictions = stack_predictions(outputs, labels)
    return create_evaluator(metric).compute_interval(
        predictions, stack_predictions(reference, labels)
    )


def test_default_metric_depends_on_task_and_class_balance():
    assert choose_metric([98, 2]) == "balanced_accuracy"
    assert choose_metric([60, 40, 0]) == "top1"
    assert choose_metric([98, 2], "multilabel") == "map"
    with pytest.raises(InputError, match=r"top1 does not apply to a multilabel dataset: .* map"):
        choose_metric([98, 2], "multilabel", "top1")


def test_balanced_accuracy_penalizes_missing_a_rare_class():
    labels = np.array([0] * 98 + [1] * 2)
    majority_class = np.zeros(100, int)
    assert score_outputs(majority_class, labels, "top1") == 0.98
    assert score_outputs(majority_class, labels, "balanced_accuracy") == 0.5
    metrics = create_evaluator("top1").compute_class_metrics(
        stack_predictions(majority_class, labels), 3
    )
    assert (metrics.recall, metrics.precision) == ([1, 0, None], [0.98, None, None])
    assert metrics.confusion == [(0, 0, 98), (1, 0, 2)]


@pytest.mark.parametrize("metric", ["top1", "balanced_accuracy"])
def test_paired_accuracy_interval_has_95_percent_coverage(metric):
    rng = np.random.default_rng(0)
    labels = np.array([0] * 400 + [1] * 100)
    covered_count = 0
    for _ in range(1000):
        uniform = rng.random(500)
        outputs = np.where(uniform < 0.85, labels, 2)
        reference = np.where((uniform > 0.05) & (uniform < 0.93), labels, 2)
        low, high = compute_paired_interval(outputs, reference, labels, metric)
        covered_count += low <= 0.85 - 0.88 <= high
    assert 930 <= covered_count <= 975


def test_map_matches_scikit_learn_with_ties_and_excludes_absent_labels():
    rng = np.random.default_rng(0)
    labels = (rng.random((200, 6)) < [0.5, 0.2, 0.05, 0.9, 0.3, 0]).astype("f")
    outputs = np.round(labels + rng.normal(size=labels.shape))
    expected = average_precision_score(labels[:, :5], outputs[:, :5])
    assert score_outputs(outputs, labels, "map") == pytest.approx(expected)


def test_paired_map_interval_has_95_percent_coverage():
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(200):
        labels = (rng.random((300, 3)) < 0.3).astype("f")
        outputs, reference = 2 * labels + rng.normal(size=(2, *labels.shape))
        low, high = compute_paired_interval(outputs, reference, labels, "map")
        covered_count += low <= 0 <= high
    assert 182 <= covered_count <= 197


def test_multilabel_metrics_use_rank_and_sign_of_logits():
    labels = np.array([[1, 1, 0, 0], [0, 0, 1, 0]], "f")
    predictions = stack_predictions(np.array([[3, -1, 2, -4], [1, -2, 0.5, -3]]), labels)
    extra_metrics = TASKS["multilabel"].compute_extra_metrics(predictions)
    assert extra_metrics == {"precision_at_k": {1: 0.5, 3: 0.5}}
    metrics = create_evaluator("map").compute_class_metrics(predictions, 4)
    assert (metrics.recall, metrics.precision) == ([1, 0, 1, None], [0.5, None, 0.5, None])


def test_regressions_are_images_that_only_the_reference_classifies_correctly():
    labels = np.array([0, 1, 2, 2])
    predictions = stack_predictions([0, 2, 0, 1], labels)
    reference = stack_predictions([1, 1, 1, 2], labels)
    task = TASKS["classification"]
    assert task.find_regressions(predictions, reference, 12) == [(1, 1, 2), (3, 2, 1)]
    assert task.find_regressions(predictions, reference, 1) == [(1, 1, 2)]
