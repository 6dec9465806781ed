"""Object detection as in SSD (Liu et al., ECCV 2016), with torchvision's matching and loss.

Outputs are (images, anchors, columns), with the columns that `ssdlite` defines.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netlathe.graph.network import Network
from netlathe.layers.disturb_label import disturb_labels
from netlathe.report import TestDetail
from netlathe.spec import Metric
from netlathe.tasks import box_metrics, softmax, suppression
from netlathe.tasks.box_metrics import CLASS_COLUMN, IGNORED_COLUMN, SCORE_THRESHOLD
from netlathe.tasks.dense_prediction import DensePredictionTask
from netlathe.tasks.head import select_head_classes
from netlathe.tasks.ssdlite import ANCHOR, LOGITS, OFFSETS, build_ssdlite, find_class_layers
from netlathe.tasks.task import DecodedAnnotations, OutputIndices

DISTILLATION_TEMPERATURE = 2.0
CACHED_ANCHOR_COUNT = 256  # of a teacher: those with the lowest background probability
MIN_VISIBLE_FRACTION = 0.3  # of a box's area after a warp, for it to remain a target


@cache
def _get_ssd() -> Any:
    """Return an SSD with no layers, for its matcher, loss and non-maximum suppression."""
    from torchvision.models.detection.ssd import SSD

    identity = nn.Identity()
    return SSD(
        backbone=identity,
        anchor_generator=identity,
        size=(1, 1),
        num_classes=0,
        head=identity,
        score_thresh=suppression.MIN_SCORE,
        nms_thresh=suppression.MAX_IOU,
        detections_per_img=suppression.MAX_BOXES,
    )


def _split_outputs(outputs: Tensor) -> tuple[dict[str, Tensor], list[Tensor]]:
    """Return the head outputs and the anchors in the form that torchvision's SSD takes."""
    head_outputs = {"bbox_regression": outputs[..., OFFSETS], "cls_logits": outputs[..., LOGITS]}
    return head_outputs, list(outputs.detach()[..., ANCHOR])


def _select_valid_boxes(boxes: Tensor) -> Tensor:
    """Return the target boxes that are neither padding nor ignored."""
    return boxes[(boxes[:, CLASS_COLUMN] >= 0) & (boxes[:, IGNORED_COLUMN] == 0)]


def _compute_ious(boxes: Tensor, anchors: Tensor) -> Tensor:
    from torchvision.ops import box_iou

    return box_iou(boxes[:, :4], anchors)


def _compute_areas(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:4] - boxes[..., :2]).prod(-1)


class Detection(DensePredictionTask):
    """Boxes with one class each. `box_metrics` defines the predictions."""

    name = "detection"
    metrics = ("map50", "map")
    balanced_metric = "map50"
    output_names = suppression.INPUT_NAMES
    default_image_size = 320
    has_fixed_input_size = True  # the anchors are in pixels

    def attach_head(self, backbone: Network, num_classes: int, sample_targets: Tensor) -> Network:
        _, height, width = backbone.input_shape
        areas = _compute_areas(_select_valid_boxes(sample_targets.flatten(0, 1)))
        return build_ssdlite(backbone, num_classes, (areas / (height * width)).sqrt())

    def remap_classes(self, network: Network, indices: OutputIndices) -> Network:
        logit_count = network.sample_shapes[network.outputs[0]][1] - LOGITS.start
        # Logit 0 is the background.
        logit_indices = [0, *(None if index is None else index + 1 for index in indices)]
        return select_head_classes(
            network, find_class_layers(network), logit_indices, logit_count, classes_first=False
        )

    def reorder_results(self, results: Sequence[Tensor], indices: OutputIndices) -> list[Tensor]:
        boxes, scores, labels = results
        is_class = labels[..., None] == torch.tensor(indices)
        return [boxes, scores * is_class.any(-1), is_class.long().argmax(-1)]

    def warp_targets(
        self, targets: Tensor, transforms: Tensor, image_size: Sequence[int]
    ) -> Tensor:
        half_size = targets.new_tensor(image_size).flip(0) / 2
        corners = targets[..., :4].reshape(len(targets), -1, 2) / half_size - 1
        # A transform maps output to input coordinates, and keeps boxes axis-aligned.
        corners = (corners - transforms[:, None, :, 2]) @ transforms[..., :2].inverse().mT
        warped = ((corners + 1) * half_size).unflatten(1, (-1, 2)).sort(2).values
        clipped = warped.clamp(half_size * 0, half_size * 2).flatten(2)
        min_areas = MIN_VISIBLE_FRACTION * _compute_areas(warped.flatten(2))
        labels = targets[..., CLASS_COLUMN].masked_fill(_compute_areas(clipped) <= min_areas, -1)
        return torch.cat([clipped, labels[..., None], targets[..., IGNORED_COLUMN:]], 2)

    def sample_grid_labels(
        self, targets: Tensor, grid_size: int, image_size: Sequence[int]
    ) -> Tensor:
        """Use the smallest box that contains a cell's center. The background is -1."""
        y, x = ((torch.arange(grid_size) + 0.5) * size / grid_size for size in image_size)
        left, top, right, bottom = targets[..., :4, None, None].unbind(2)
        is_inside = (left < x) & (x < right) & (top < y[:, None]) & (y[:, None] < bottom)
        areas = torch.where(is_inside, _compute_areas(targets)[..., None, None], torch.inf)
        min_areas, box_indices = areas.min(1)
        labels = targets[..., CLASS_COLUMN].gather(1, box_indices.flatten(1))
        return labels.view_as(min_areas).long().masked_fill(min_areas.isinf(), -1)

    def classify_samples(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        true_boxes = [_select_valid_boxes(boxes) for boxes in targets]
        predicted = []
        for rows, boxes in zip(outputs.cpu(), true_boxes, strict=True):
            matched_rows = rows[_compute_ious(boxes, rows[:, ANCHOR]).argmax(1)]
            predicted.append(matched_rows[:, LOGITS][:, 1:].argmax(1))
        return torch.cat(predicted), torch.cat(true_boxes)[:, CLASS_COLUMN].long()

    def get_constant_score(self, num_classes: int) -> float:
        return 0.0

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        head_outputs, anchors = _split_outputs(outputs)
        no_matches = torch.full((outputs.shape[1],), -1, device=outputs.device)
        ssd_targets, matches = [], []
        for boxes in map(_select_valid_boxes, targets):
            ssd_targets.append({"boxes": boxes[:, :4], "labels": boxes[:, CLASS_COLUMN].long() + 1})
            ious = _compute_ious(boxes, anchors[0])
            matches.append(_get_ssd().proposal_matcher(ious) if len(boxes) else no_matches)
        head_outputs["cls_logits"] = head_outputs["cls_logits"].contiguous()
        losses = _get_ssd().compute_loss(ssd_targets, head_outputs, anchors, matches)
        ssd_loss = sum(losses.values())
        # SSD mines three negatives per positive, so its loss is zero on an image with no box.
        empty_images = [i for i, target in enumerate(ssd_targets) if not len(target["labels"])]
        background_losses = -head_outputs["cls_logits"][empty_images].log_softmax(2)[..., 0]
        return ssd_loss + background_losses.amax(1).sum() / len(targets)

    def compress_outputs(self, outputs: Tensor) -> Tensor:
        """Return the rows most likely to hold an object, each with its anchor index in column 0."""
        background = outputs[..., LOGITS].log_softmax(2)[..., 0]
        indices = background.topk(min(CACHED_ANCHOR_COUNT, outputs.shape[1]), largest=False).indices
        rows = outputs.take_along_dim(indices[..., None], 1)
        rows[..., 0] = indices
        return rows

    def count_cached_values(self, num_classes: int) -> int:
        return CACHED_ANCHOR_COUNT * (LOGITS.start + 1 + num_classes)

    def compute_distillation_loss(self, outputs: Tensor, teacher_outputs: Tensor) -> Tensor:
        """Normalize by the teacher's expected object count, as SSD's loss is by its positives."""
        student = outputs.take_along_dim(teacher_outputs[..., :1].long(), 1).flatten(0, 1)
        teacher = teacher_outputs.flatten(0, 1)
        objectness = 1 - teacher[:, LOGITS].softmax(1)[:, 0]
        box_losses = F.smooth_l1_loss(
            student[:, OFFSETS], teacher[:, OFFSETS], reduction="none"
        ).sum(1)
        class_losses = softmax.compute_divergence(
            student[:, LOGITS], teacher[:, LOGITS], DISTILLATION_TEMPERATURE
        )
        total_loss = (class_losses + objectness * box_losses).sum()
        return total_loss / objectness.sum().clamp_min(len(outputs))

    def apply_hessian_root(self, outputs: Tensor, signs: Tensor) -> Tensor:
        logits = outputs[..., LOGITS].mT
        objectness = 1 - logits.softmax(1)[:, 0, :, None]
        directions = torch.zeros_like(signs)
        directions[..., LOGITS] = softmax.apply_hessian_root(logits, signs[..., LOGITS].mT).mT
        directions[..., OFFSETS] = objectness.sqrt() * signs[..., OFFSETS]
        return directions

    def disturb_targets(
        self,
        targets: Tensor,
        train_labels: Tensor,
        num_classes: int,
        rate: float,
        generator: torch.Generator,
    ) -> Tensor:
        """Disturb the class of each box independently."""
        labels = targets[..., CLASS_COLUMN].long()
        noisy_labels = disturb_labels(labels, num_classes, rate, generator)
        targets = targets.clone()
        targets[..., CLASS_COLUMN] = noisy_labels.where(labels >= 0, labels)
        return targets

    def build_export_module(self, network: Network) -> nn.Module:
        return suppression.BoxDecoder(network, _get_ssd().box_coder.weights)

    def append_postprocessing(self, model: onnx.ModelProto) -> onnx.ModelProto:
        return suppression.append_suppression(model)

    def postprocess_outputs(self, outputs: Tensor, input_shape: Sequence[int]) -> list[Tensor]:
        image_sizes = [input_shape[1:]] * len(outputs)
        detections = _get_ssd().postprocess_detections(*_split_outputs(outputs.cpu()), image_sizes)
        boxes, scores, labels = (
            nn.utils.rnn.pad_sequence([image[name] for image in detections], batch_first=True)
            for name in suppression.OUTPUT_NAMES
        )
        return [boxes, scores, labels - 1]

    def get_true_probabilities(
        self, results: Sequence[Tensor], targets: Tensor, class_index: int
    ) -> Tensor:
        """Return each true box's best score at an IoU of 0.5, or 0 where it is not detected."""
        best_scores = []
        for boxes, scores, labels, image_targets in zip(*results, targets, strict=True):
            true_boxes = _select_valid_boxes(image_targets)
            ious = _compute_ious(true_boxes[true_boxes[:, CLASS_COLUMN] == class_index], boxes)
            best_scores.append((scores * (labels == class_index) * (ious >= 0.5)).amax(1))
        return torch.cat(best_scores)

    def apply_thresholds(
        self, results: Sequence[Tensor], thresholds: Mapping[int, float]
    ) -> list[Tensor]:
        """Map each threshold to `SCORE_THRESHOLD`. The map is monotonic, so mAP does not change."""
        boxes, scores, labels = results
        scores = scores.clone()
        for class_index, threshold in thresholds.items():
            is_class = labels == class_index
            mapped = np.interp(scores[is_class], (0, threshold, 1), (0, SCORE_THRESHOLD, 1))
            scores[is_class] = torch.from_numpy(mapped).float()
        return [boxes, scores, labels]

    def collect_predictions(self, results: Sequence[Tensor], targets: Tensor) -> Tensor:
        return box_metrics.collect_predictions(results, targets)

    def compute_score(self, predictions: np.ndarray, metric: Metric) -> float:
        return box_metrics.compute_map(predictions, metric)

    def compute_margin_of_error(
        self, predictions: np.ndarray, reference: np.ndarray, metric: Metric
    ) -> float:
        return box_metrics.compute_margin_of_error(predictions, reference, metric)

    def compute_class_metrics(
        self, predictions: np.ndarray, num_classes: int, metric: Metric
    ) -> TestDetail:
        return box_metrics.compute_class_metrics(predictions, num_classes, metric)

    def decode_annotations(self, target: np.ndarray, ignored_class: int) -> DecodedAnnotations:
        return [
            (ignored_class if is_ignored else int(label), corners)
            for *corners, label, is_ignored in target.tolist()
            if label >= 0
        ]
