"""Single-label classification: a softmax over the outputs."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from netlathe.layers.disturb_label import disturb_labels
from netlathe.report import Z_95, TestDetail
from netlathe.spec import Metric
from netlathe.tasks import softmax
from netlathe.tasks.image_task import ImageTask
from netlathe.tasks.metrics import build_class_metrics

DISTILLATION_TEMPERATURE = 4.0


class Classification(ImageTask):
    """One class per image. Predictions are (images, 2): the predicted class and the true class."""

    name = "classification"
    metrics = ("top1", "balanced_accuracy")
    balanced_metric = "balanced_accuracy"
    accepts_single_logit = True

    def encode_class_membership(self, labels: Tensor, num_classes: int) -> Tensor:
        return F.one_hot(labels, num_classes).float()

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets, reduction="none")

    def compute_distillation_loss(self, outputs: Tensor, teacher_outputs: Tensor) -> Tensor:
        return softmax.compute_divergence(outputs, teacher_outputs, DISTILLATION_TEMPERATURE).mean()

    def apply_hessian_root(self, outputs: Tensor, signs: Tensor) -> Tensor:
        return softmax.apply_hessian_root(outputs, signs)

    def disturb_targets(
        self,
        targets: Tensor,
        train_labels: Tensor,
        num_classes: int,
        rate: float,
        generator: torch.Generator,
    ) -> Tensor:
        return disturb_labels(targets, num_classes, rate, generator)

    def get_true_probabilities(
        self, results: Sequence[Tensor], targets: Tensor, class_index: int
    ) -> Tensor:
        return results[0].double().softmax(1)[targets == class_index, class_index]

    def apply_thresholds(
        self, results: Sequence[Tensor], thresholds: Mapping[int, float]
    ) -> list[Tensor]:
        return [softmax.apply_thresholds(results[0], thresholds)]

    def collect_predictions(self, results: Sequence[Tensor], targets: Tensor) -> Tensor:
        return torch.stack([results[0].argmax(1).cpu(), targets], 1)

    def find_recalled_labels(self, predictions: Tensor) -> tuple[Tensor, Tensor]:
        predicted, true = predictions.T
        return predicted == true, true

    def correlate_with_labels(self, predictions: Tensor, num_classes: int) -> Tensor:
        predicted, true = predictions.T
        confusion = (true * num_classes + predicted).bincount(minlength=num_classes**2)
        return confusion.view(num_classes, -1)

    def get_top_labels(self, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        predicted, true = predictions.T
        return predicted, predicted == true

    def compute_score(self, predictions: np.ndarray, metric: Metric) -> float:
        is_correct = self.get_top_labels(predictions)[1]
        return float(_compute_image_weights(predictions, metric) @ is_correct)

    def compute_margin_of_error(
        self, predictions: np.ndarray, reference: np.ndarray, metric: Metric
    ) -> float:
        weights = _compute_image_weights(predictions, metric)
        is_correct = self.get_top_labels(predictions)[1]
        differences = is_correct.astype(float) - self.get_top_labels(reference)[1]
        variance = weights**2 @ (differences - weights @ differences) ** 2
        # One pseudo-disagreement (Agresti and Min) keeps the margin positive where all agree.
        return Z_95 * np.sqrt(variance + weights.max() ** 2)

    def compute_class_metrics(
        self, predictions: np.ndarray, num_classes: int, metric: Metric
    ) -> TestDetail:
        predicted, true = predictions.T
        correct = true[predicted == true]
        counts = (np.bincount(x, minlength=num_classes) for x in (correct, true, predicted))
        class_pairs, image_counts = np.unique(predictions[:, ::-1], axis=0, return_counts=True)
        confusion = np.column_stack([class_pairs, image_counts]).tolist()
        return build_class_metrics(*counts, confusion=confusion)


def _compute_image_weights(predictions: np.ndarray, metric: Metric) -> np.ndarray:
    """Return weights that sum to 1. Both metrics are a weighted fraction of correct images."""
    labels = predictions[:, 1]
    weights = np.ones(len(labels)) if metric == "top1" else 1 / np.bincount(labels)[labels]
    return weights / weights.sum()
