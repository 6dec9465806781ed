"""COCO's mean average precision, computed by torchmetrics.

An image's predictions are `MAX_BOXES` rows of (x1, y1, x2, y2, class, score), then its targets.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from netlathe.report import TestDetail
from netlathe.spec import Metric
from netlathe.tasks.metrics import assign_folds, build_class_metrics, compute_t_margin
from netlathe.tasks.suppression import MAX_BOXES

CLASS_COLUMN = 4
SCORE_COLUMN = 5  # of a predicted box
IGNORED_COLUMN = 5  # of a target box
SCORE_THRESHOLD = 0.5  # recall and precision count the boxes above this score
FOLD_COUNT = 10


def collect_predictions(results: Sequence[Tensor], targets: Tensor) -> Tensor:
    """Return the predicted boxes, padded to `MAX_BOXES`, followed by `targets`."""
    boxes, scores, labels = results
    predicted = torch.cat([boxes, labels[..., None], scores[..., None]], 2)
    return torch.cat([F.pad(predicted, (0, 0, 0, MAX_BOXES - predicted.shape[1])), targets], 1)


def compute_map(predictions: np.ndarray, metric: Metric) -> float:
    """Return the mean average precision, or 0 where there is no true box."""
    return max(float(_run_coco_evaluation(predictions, metric)["map"]), 0.0)


def compute_margin_of_error(
    predictions: np.ndarray, reference: np.ndarray, metric: Metric
) -> float:
    """Return the half-width of a paired 95% interval, from the variance over disjoint folds.

    A jackknife would repeat the box matching of each image many times.
    """
    folds = assign_folds(len(predictions), FOLD_COUNT)
    differences = [
        compute_map(predictions[fold], metric) - compute_map(reference[fold], metric)
        for fold in folds
    ]
    variance = float(np.var(differences)) / max(len(folds) - 1, 1)
    return compute_t_margin(variance, len(folds), len(predictions))


def compute_class_metrics(predictions: np.ndarray, num_classes: int, metric: Metric) -> TestDetail:
    """Return each class's average precision, and its recall and precision at an IoU of 0.5."""
    predicted, targets = predictions[:, :MAX_BOXES], predictions[:, MAX_BOXES:]
    true_boxes = targets[(targets[..., CLASS_COLUMN] >= 0) & (targets[..., IGNORED_COLUMN] == 0)]
    confident_boxes = predicted[predicted[..., SCORE_COLUMN] > SCORE_THRESHOLD]
    true_counts, predicted_counts = (
        np.bincount(boxes[:, CLASS_COLUMN].astype(int), minlength=num_classes)
        for boxes in (true_boxes, confident_boxes)
    )

    def evaluate_classes(key: str, metric: Metric, min_score: float) -> np.ndarray:
        result = _run_coco_evaluation(predictions, metric, min_score, per_class=True)
        values = np.zeros(num_classes)
        if result["classes"].numel():
            values[result["classes"].flatten().numpy()] = result[key].flatten().clamp_min(0)
        return values

    recalls = evaluate_classes("mar_100_per_class", "map50", SCORE_THRESHOLD)
    precisions = evaluate_classes("map_per_class", metric, 0.0)
    scores = [ap if count else None for ap, count in zip(precisions, true_counts, strict=True)]
    correct_counts = np.rint(recalls * true_counts)
    return build_class_metrics(correct_counts, true_counts, predicted_counts, scores=scores)


def _run_coco_evaluation(
    predictions: np.ndarray, metric: Metric, min_score: float = 0.0, per_class: bool = False
) -> dict[str, Any]:
    from torchmetrics.detection import MeanAveragePrecision

    def convert_to_dict(boxes: Tensor, **fields: Tensor) -> dict[str, Tensor]:
        return {"boxes": boxes[:, :4], "labels": boxes[:, CLASS_COLUMN].long(), **fields}

    detections, targets = [], []
    for rows in torch.from_numpy(predictions):
        predicted, true = rows[:MAX_BOXES], rows[MAX_BOXES:]
        predicted = predicted[predicted[:, SCORE_COLUMN] > min_score]
        true = true[true[:, CLASS_COLUMN] >= 0]
        detections.append(convert_to_dict(predicted, scores=predicted[:, SCORE_COLUMN]))
        targets.append(convert_to_dict(true, iscrowd=true[:, IGNORED_COLUMN].long()))
    iou_thresholds = [0.5] if metric == "map50" else None
    evaluator = MeanAveragePrecision(iou_thresholds=iou_thresholds, class_metrics=per_class)
    evaluator.update(detections, targets)
    return evaluator.compute()
