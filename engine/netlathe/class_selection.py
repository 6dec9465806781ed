"""Convert logits to probabilities, and select classes by their thresholds.

This module is inlined into the standalone `predict.py`, so it imports only NumPy.
"""

import numpy as np


def compute_probabilities(logits: np.ndarray, task: str) -> np.ndarray:
    """Return the sigmoid of each logit for a multilabel task, else the softmax of the last axis."""
    logits = logits.astype(np.float64)
    if task == "multilabel":
        return np.exp(logits - np.logaddexp(0, logits))
    return np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))


def select_classes(probabilities: np.ndarray, thresholds: dict[int, float]) -> np.ndarray:
    """Return one class index for each row of softmax `probabilities`.

    Of the classes that reach their threshold, the one that exceeds it by the largest factor is
    selected. If none does, the most probable class is.
    """
    ratios = np.zeros_like(probabilities)
    for index, threshold in thresholds.items():
        ratios[..., index] = probabilities[..., index] / threshold
    return np.where(ratios.max(-1) >= 1, ratios.argmax(-1), probabilities.argmax(-1))
