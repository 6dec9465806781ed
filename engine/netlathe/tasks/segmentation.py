"""Semantic segmentation. Outputs are logits of (images, classes, height, width)."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from netlathe.data.samples import IGNORE_INDEX
from netlathe.graph.network import Network
from netlathe.layers.disturb_label import disturb_labels
from netlathe.report import TestDetail
from netlathe.spec import Metric
from netlathe.tasks import softmax
from netlathe.tasks.deeplab import build_mobile_deeplab
from netlathe.tasks.dense_prediction import DensePredictionTask
from netlathe.tasks.metrics import (
    average_present_classes,
    build_class_metrics,
    compute_jackknife_margin,
    divide_counts,
)
from netlathe.tasks.output_remapping import remap_outputs, reorder_logits
from netlathe.tasks.task import DecodedAnnotations, OutputIndices
from netlathe.warp import warp_images

DISTILLATION_TEMPERATURE = 2.0
CACHED_LOGIT_COUNT = 8192  # per image: a teacher's logits are pooled to about this many
THRESHOLD_PIXEL_COUNT = 4096  # per image: the sample that a class threshold is fitted on


class Segmentation(DensePredictionTask):
    """One class per pixel.

    Predictions are (images, 3, classes): the counts of correct, true and predicted pixels.
    """

    name = "segmentation"
    metrics = ("miou",)
    balanced_metric = "miou"
    default_image_size = 512
    accepts_single_logit = True

    def attach_head(self, backbone: Network, num_classes: int, sample_targets: Tensor) -> Network:
        pixel_counts = sample_targets.flatten().byte().bincount(minlength=num_classes)
        return build_mobile_deeplab(backbone, pixel_counts[:num_classes])

    def remap_classes(self, network: Network, indices: OutputIndices) -> Network:
        return remap_outputs(network, indices)

    def reorder_results(self, results: Sequence[Tensor], indices: OutputIndices) -> list[Tensor]:
        return [reorder_logits(results[0], indices)]

    def warp_targets(
        self, targets: Tensor, transforms: Tensor, image_size: Sequence[int]
    ) -> Tensor:
        # Subtracted from IGNORE, so that the zero padding becomes IGNORE.
        warped = warp_images(
            IGNORE_INDEX - targets[:, None].float(), transforms, "nearest", "zeros"
        )
        return IGNORE_INDEX - warped[:, 0].long()

    def sample_grid_labels(
        self, targets: Tensor, grid_size: int, image_size: Sequence[int]
    ) -> Tensor:
        labels = F.interpolate(targets[:, None], grid_size, mode="nearest-exact")[:, 0].long()
        return labels.masked_fill(labels == IGNORE_INDEX, -1)

    def classify_samples(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        is_labeled = targets != IGNORE_INDEX
        return outputs.max(1).indices.cpu()[is_labeled], targets[is_labeled].long()

    def get_constant_score(self, num_classes: int) -> float:
        return 1 / num_classes

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return cross-entropy plus a soft IoU loss, which weights all classes equally."""
        is_labeled = targets != IGNORE_INDEX
        labels = targets.long() * is_labeled
        log_probs = outputs.log_softmax(1)
        true_log_probs = log_probs.gather(1, labels[:, None])[:, 0]

        def sum_by_class(values: Tensor) -> Tensor:
            totals = values.new_zeros(outputs.shape[1])
            return totals.index_add(0, labels.flatten(), values.flatten())

        intersections = sum_by_class(true_log_probs.exp() * is_labeled)
        true_areas = sum_by_class(is_labeled.float())
        predicted_areas = (log_probs.exp() * is_labeled[:, None]).sum((0, 2, 3))
        is_present = true_areas > 0
        ious = intersections / (predicted_areas + true_areas - intersections + 1)
        iou_losses = (1 - ious) * is_present
        cross_entropy = -(true_log_probs * is_labeled).sum() / is_labeled.sum().clamp_min(1)
        return cross_entropy + iou_losses.sum() / is_present.sum().clamp_min(1)

    def compress_outputs(self, outputs: Tensor) -> Tensor:
        _, num_classes, height, width = outputs.shape
        size = max(math.isqrt(CACHED_LOGIT_COUNT // num_classes), 1)
        return F.adaptive_avg_pool2d(outputs, (min(size, height), min(size, width)))

    def count_cached_values(self, num_classes: int) -> int:
        return CACHED_LOGIT_COUNT

    def compute_distillation_loss(self, outputs: Tensor, teacher_outputs: Tensor) -> Tensor:
        pooled = self.compress_outputs(outputs)
        return softmax.compute_divergence(pooled, teacher_outputs, DISTILLATION_TEMPERATURE).mean()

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
        """Disturb the class of each labeled pixel independently."""
        noisy_targets = disturb_labels(targets.long(), num_classes, rate, generator).to(targets)
        return torch.where(targets == IGNORE_INDEX, targets, noisy_targets)

    def get_true_probabilities(
        self, results: Sequence[Tensor], targets: Tensor, class_index: int
    ) -> Tensor:
        """Return a strided sample of the pixels, so that a large split fits in memory."""
        stride = max(targets[0].numel() // THRESHOLD_PIXEL_COUNT, 1)
        return results[0].softmax(1)[:, class_index][targets == class_index][::stride].clone()

    def apply_thresholds(
        self, results: Sequence[Tensor], thresholds: Mapping[int, float]
    ) -> list[Tensor]:
        return [softmax.apply_thresholds(results[0], thresholds)]

    def collect_predictions(self, results: Sequence[Tensor], targets: Tensor) -> Tensor:
        num_classes = results[0].shape[1]
        counts = []
        for outputs, mask in zip(results[0].split(1), targets.split(1), strict=True):
            predicted, true = self.classify_samples(outputs, mask)
            correct = true[predicted == true]
            counts += [x.bincount(minlength=num_classes) for x in (correct, true, predicted)]
        return torch.stack(counts).view(len(targets), 3, num_classes)

    def compute_score(self, predictions: np.ndarray, metric: Metric) -> float:
        correct, true, predicted = predictions.sum(0)
        with np.errstate(invalid="ignore"):
            return average_present_classes(correct / (true + predicted - correct))

    def compute_margin_of_error(
        self, predictions: np.ndarray, reference: np.ndarray, metric: Metric
    ) -> float:
        def compute_difference(mask: np.ndarray) -> float:
            score = self.compute_score(predictions[mask], metric)
            return score - self.compute_score(reference[mask], metric)

        return compute_jackknife_margin(compute_difference, len(predictions))

    def compute_class_metrics(
        self, predictions: np.ndarray, num_classes: int, metric: Metric
    ) -> TestDetail:
        correct, true, predicted = predictions.sum(0)
        ious = divide_counts(correct, true + predicted - correct)
        return build_class_metrics(correct, true, predicted, scores=ious)

    def decode_annotations(self, target: np.ndarray, ignored_class: int) -> DecodedAnnotations:
        return np.where(target == IGNORE_INDEX, np.uint8(ignored_class), target)
