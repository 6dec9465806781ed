"""Ranking metrics of multi-label predictions, which are (images, 2, classes): logits and labels."""

from collections.abc import Callable

import numpy as np

TOP_K_VALUES = (1, 3, 5)


def prepare_average_precisions(predictions: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from image weights to each class's average precision, NaN if absent.

    It equals scikit-learn's `average_precision_score`, but sorts once for all the subsets that a
    confidence interval needs.
    """
    logits, labels = predictions.swapaxes(0, 1)
    order = np.argsort(-logits, axis=0)
    sorted_logits, sorted_labels = (np.take_along_axis(x, order, 0) for x in (logits, labels))
    # Images with tied logits, which int8 models produce, all get the precision of the last one.
    is_tie_end = np.diff(sorted_logits, axis=0, append=-np.inf) != 0
    ranks = np.where(is_tie_end, np.arange(len(logits))[:, None], len(logits) - 1)
    tie_end_ranks = np.minimum.accumulate(ranks[::-1])[::-1]

    def compute_average_precisions(weights: np.ndarray) -> np.ndarray:
        sorted_weights = weights[order]
        positives = sorted_weights * sorted_labels
        with np.errstate(invalid="ignore"):
            precision = positives.cumsum(0) / sorted_weights.cumsum(0)
            precision = np.take_along_axis(precision, tie_end_ranks, 0)
            return np.nansum(positives * precision, 0) / positives.sum(0)

    return compute_average_precisions


def compute_precision_at_k(predictions: np.ndarray) -> dict[int, float]:
    """Return, by k, the mean fraction of true labels among an image's k highest logits."""
    logits, labels = predictions.swapaxes(0, 1)
    sorted_labels = np.take_along_axis(labels, np.argsort(-logits, axis=1, kind="stable"), 1)
    return {k: float(sorted_labels[:, :k].mean()) for k in TOP_K_VALUES if k < labels.shape[1]}
