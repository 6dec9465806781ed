"""Probability thresholds that keep a minimum recall on new images. Imports no torch.

A threshold is an order statistic of the probabilities that a model gives a class's validation
samples. With the k-th lowest of n as the threshold, the number of misses among m new samples is
beta-binomial(m, k, n - k + 1) for any model (Wilks, 1941), which gives the margin.
"""

import math
from bisect import bisect_left

import numpy as np
from scipy.stats import betabinom

from netlathe.report import DataReport
from netlathe.spec import Goal

CONFIDENCE = 0.9  # that the test split meets the minimum recall
MIN_TEST_COUNT = 10  # a smaller test split would pass by chance, with no margin for new images
# At the upper limit the class is the most probable one, and is predicted with no threshold too.
MIN_THRESHOLD, MAX_THRESHOLD = 1e-6, 0.5
# Another batch size or processor changes the last digits of the sample that set the threshold.
ROUNDING_MARGIN = 0.999


def fit_threshold(
    probabilities: np.ndarray, min_recall: float, val_count: int, test_count: int
) -> float:
    """Return a threshold for the `probabilities` of one class's images, pixels or boxes.

    `val_count` and `test_count` are the class's independent samples in each split.
    """
    if rank := find_threshold_rank(min_recall, val_count, test_count):
        miss_rate = rank / (val_count + 1)
    else:
        miss_rate = min(1 / (val_count + 1), (1 - min_recall) / 2)
    quantile = np.quantile(probabilities, miss_rate, method="weibull")
    return float(np.clip(quantile * ROUNDING_MARGIN, MIN_THRESHOLD, MAX_THRESHOLD))


def find_threshold_rank(min_recall: float, val_count: int, test_count: int) -> int:
    """Return the largest rank k that meets `min_recall` with `CONFIDENCE`, or 0 if none does."""
    sample_count = max(test_count, MIN_TEST_COUNT)
    max_misses = math.floor((1 - min_recall) * sample_count + 1e-9)

    def is_too_high(rank: int) -> bool:
        return betabinom.cdf(max_misses, sample_count, rank, val_count - rank + 1) < CONFIDENCE

    return bisect_left(range(1, val_count + 1), True, key=is_too_high)


def get_sample_counts(data: DataReport, label: str) -> tuple[int, int]:
    """Return the independent validation and test samples of a class."""
    counts, index = data.group_counts or data.counts, data.labels.index(label)
    return counts["val"][index], counts["test"][index]


def describe_small_samples(data: DataReport, goal: Goal) -> list[str]:
    """Return a warning for each class of `goal.min_recall` whose recall cannot be guaranteed."""
    warnings = []
    for label, min_recall in goal.min_recall.items():
        val_count, test_count = get_sample_counts(data, label)
        if min_recall and not find_threshold_rank(min_recall, val_count, test_count):
            warnings.append(
                f"The class {label!r} has too few images to guarantee a recall of {min_recall:g}: "
                f"{val_count} independent ones in validation and {test_count} in test. Its "
                "threshold is as low as validation supports. Add images of this class."
            )
    return warnings
