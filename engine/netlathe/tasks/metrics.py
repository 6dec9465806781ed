"""What the tasks' metrics share: metric selection, per-class metrics and confidence intervals."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from netlathe.errors import InputError
from netlathe.report import DataReport, TestDetail
from netlathe.spec import Metric
from netlathe.tasks.task import Task

IMBALANCE_RATIO = 3  # of the largest class to the smallest, above which the metric is balanced
JACKKNIFE_FOLD_COUNT = 20


@dataclass(frozen=True)
class Evaluator:
    """Evaluates a task's predictions in one metric."""

    task: Task
    metric: Metric

    @classmethod
    def create_for_dataset(cls, task: Task, metric: Metric | None, data: DataReport) -> "Evaluator":
        """Return an evaluator for `metric`, or if it is None for the default metric of `data`."""
        if metric and metric not in task.metrics:
            raise InputError(
                f"metric={metric} does not apply to a {data.task} dataset: set it to "
                f"{' or '.join(task.metrics)}"
            )
        class_sizes = [count for count in data.counts["train"] if count]
        is_imbalanced = max(class_sizes) > IMBALANCE_RATIO * min(class_sizes)
        return cls(task, metric or (task.balanced_metric if is_imbalanced else task.metrics[0]))

    def compute_score(self, predictions: np.ndarray) -> float:
        """Return the score, rounded so that it does not depend on the order of summation."""
        return round(self.task.compute_score(predictions, self.metric), 12)

    def compute_interval(
        self, predictions: np.ndarray, reference: np.ndarray
    ) -> tuple[float, float]:
        """Return the paired 95% interval of the score of `predictions` minus `reference`'s."""
        difference = self.compute_score(predictions) - self.compute_score(reference)
        margin = float(self.task.compute_margin_of_error(predictions, reference, self.metric))
        return max(difference - margin, -1.0), min(difference + margin, 1.0)

    def compute_class_metrics(self, predictions: np.ndarray, num_classes: int) -> TestDetail:
        """Return the recall, precision and other metrics of each class."""
        return self.task.compute_class_metrics(predictions, num_classes, self.metric)


def average_present_classes(values: np.ndarray) -> float:
    """Return the mean of the `values` that are not NaN, or 0 if all are."""
    present = values[~np.isnan(values)]
    return float(present.mean()) if len(present) else 0.0


def divide_counts(counts: np.ndarray, totals: np.ndarray) -> list[float | None]:
    """Return `counts / totals`, with None where a total is 0."""
    return [count / total if total else None for count, total in zip(counts, totals, strict=True)]


def build_class_metrics(
    correct_counts: np.ndarray, true_counts: np.ndarray, predicted_counts: np.ndarray, **fields: Any
) -> TestDetail:
    """Return the recall and precision of each class, with any other `fields`."""
    return TestDetail(
        recall=divide_counts(correct_counts, true_counts),
        precision=divide_counts(correct_counts, predicted_counts),
        **fields,
    )


def assign_folds(image_count: int, max_fold_count: int) -> np.ndarray:
    """Return a (folds, images) mask that assigns each image to one random fold."""
    fold_count = min(max_fold_count, image_count)
    fold_indices = np.random.default_rng(0).permutation(image_count) % fold_count
    return fold_indices == np.arange(fold_count)[:, None]


def compute_t_margin(variance: float, fold_count: int, image_count: int) -> float:
    """Return the half-width of a 95% t interval.

    One pseudo-disagreement keeps it positive where two models agree on every image.
    """
    return float(stdtrit(max(fold_count - 1, 1), 0.975) * np.sqrt(variance + image_count**-2))


def compute_jackknife_margin(
    compute_difference: Callable[[np.ndarray], float], image_count: int
) -> float:
    """Return the half-width of a 95% interval of a score difference, by a grouped jackknife.

    `compute_difference` takes a mask of the images to score.
    """
    folds = assign_folds(image_count, JACKKNIFE_FOLD_COUNT)
    differences = [compute_difference(~fold) for fold in folds]
    variance = (len(folds) - 1) * float(np.var(differences))
    return compute_t_margin(variance, len(folds), image_count)
