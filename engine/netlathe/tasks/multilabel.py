"""Multi-label classification: a sigmoid on each output."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from netlathe.report import TestDetail
from netlathe.spec import Metric
from netlathe.tasks.image_task import ImageTask
from netlathe.tasks.metrics import (
    average_present_classes,
    build_class_metrics,
    compute_jackknife_margin,
)
from netlathe.tasks.ranking import compute_precision_at_k, prepare_average_precisions

DISTILLATION_TEMPERATURE = 2.0
PROBE_LABEL_SMOOTHING = 0.02


class Multilabel(ImageTask):
    """Any number of labels per image. Predictions are (images, 2, classes): logits and labels."""

    name = "multilabel"
    label_noun = "labels, any number per image"
    metrics = ("map",)
    balanced_metric = "map"

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, targets, reduction="none").sum(1)

    def compute_probe_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.compute_loss(logits, labels.lerp(labels.mean(0), PROBE_LABEL_SMOOTHING)).mean()

    def compute_distillation_loss(self, outputs: Tensor, teacher_outputs: Tensor) -> Tensor:
        student = outputs / DISTILLATION_TEMPERATURE
        teacher = teacher_outputs / DISTILLATION_TEMPERATURE
        probabilities = teacher.sigmoid()
        divergences = self.compute_loss(student, probabilities) - self.compute_loss(
            teacher, probabilities
        )
        return divergences.mean() * DISTILLATION_TEMPERATURE**2

    def apply_hessian_root(self, outputs: Tensor, signs: Tensor) -> Tensor:
        return (outputs.sigmoid() * (-outputs).sigmoid()).sqrt() * signs

    def disturb_targets(
        self,
        targets: Tensor,
        train_labels: Tensor,
        num_classes: int,
        rate: float,
        generator: torch.Generator,
    ) -> Tensor:
        """Replace all labels of an image by another image's.

        Flipping single labels would give a rare label more false positives than true ones.
        """
        is_disturbed = torch.rand(*targets.shape[:-1], 1, generator=generator) < rate
        other_indices = torch.randint(len(train_labels), targets.shape[:-1], generator=generator)
        return torch.where(is_disturbed, train_labels[other_indices], targets)

    def get_true_probabilities(
        self, results: Sequence[Tensor], targets: Tensor, class_index: int
    ) -> Tensor:
        return results[0][targets[:, class_index] > 0, class_index].double().sigmoid()

    def apply_thresholds(
        self, results: Sequence[Tensor], thresholds: Mapping[int, float]
    ) -> list[Tensor]:
        probabilities = [thresholds.get(index, 0.5) for index in range(results[0].shape[1])]
        return [results[0] - torch.tensor(probabilities).logit()]

    def collect_predictions(self, results: Sequence[Tensor], targets: Tensor) -> Tensor:
        return torch.stack([results[0].cpu(), targets], 1)

    def find_recalled_labels(self, predictions: Tensor) -> tuple[Tensor, Tensor]:
        image_indices, class_indices = predictions[:, 1].nonzero().T
        return predictions[image_indices, 0, class_indices] > 0, class_indices

    def correlate_with_labels(self, predictions: Tensor, num_classes: int) -> Tensor:
        logits, labels = F.normalize(predictions - predictions.mean(0), dim=0).unbind(1)
        return labels.T @ logits * len(predictions)

    def get_top_labels(self, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        top_labels = predictions[:, 0].argmax(1)
        return top_labels, predictions[np.arange(len(predictions)), 1, top_labels] > 0

    def compute_score(self, predictions: np.ndarray, metric: Metric) -> float:
        compute_precisions = prepare_average_precisions(predictions)
        return average_present_classes(compute_precisions(np.ones(len(predictions))))

    def compute_margin_of_error(
        self, predictions: np.ndarray, reference: np.ndarray, metric: Metric
    ) -> float:
        compute_precisions = prepare_average_precisions(predictions)
        compute_reference_precisions = prepare_average_precisions(reference)

        def compute_difference(mask: np.ndarray) -> float:
            differences = compute_precisions(mask) - compute_reference_precisions(mask)
            return average_present_classes(differences)

        return compute_jackknife_margin(compute_difference, len(predictions))

    def compute_class_metrics(
        self, predictions: np.ndarray, num_classes: int, metric: Metric
    ) -> TestDetail:
        """Count a label as predicted where its probability is above 0.5."""
        predicted, true = predictions.swapaxes(0, 1) > 0
        return build_class_metrics((predicted & true).sum(0), true.sum(0), predicted.sum(0))

    def compute_extra_metrics(self, predictions: np.ndarray) -> dict[str, Any]:
        return {"precision_at_k": compute_precision_at_k(predictions)}
