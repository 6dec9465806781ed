"""The data of each plot. static/figures.js draws it."""

from collections.abc import Callable, Iterable
from typing import Any, get_args

from netlathe.report import ModelReport, TestDetail
from netlathe.spec import Cost
from netlathe_service import formatting
from netlathe_service.rendering import comparison
from netlathe_service.rendering.job_result import JobResult
from netlathe_service.schemas import CurvePointView

COSTS: tuple[Cost, ...] = get_args(Cost)
# A model is an outlier if its drop exceeds both this and that multiple of the allowed drop.
OUTLIER_MIN_DROP = 0.08
OUTLIER_DROP_MULTIPLE = 3
MAX_CONFUSION_CLASSES = 100


def _build_error_bar(
    score: float | None, baseline_score: float | None, delta_interval: tuple[float, float] | None
) -> dict[str, float] | None:
    """Return a score with the bounds of its paired interval, offset by the baseline's score."""
    if score is None or baseline_score is None:
        return None
    if not delta_interval:
        return {"score": score, "low": score, "high": score}
    low, high = (baseline_score + delta for delta in delta_interval)
    return {"score": score, "low": low, "high": high}


def _build_tooltip(model: ModelReport) -> list[str]:
    scores = f"validation {formatting.format_percent(model.val_score)}"
    if model.test_score is not None:
        scores += f", test {formatting.format_percent(model.test_score)}"
    latency = formatting.format_latency(model.latency_ms)
    lines = [scores, f"{latency}, {formatting.format_si(model.params)} parameters"]
    if model.stock:
        lines.append(model.stock)
    if model.operations:
        lines.append(", ".join(model.operations))
    if model.is_untrained:
        lines.append("untrained")
    return lines


def build_frontier_data(result: JobResult, get_page_url: Callable[[str], str]) -> dict[str, Any]:
    """Return the Pareto frontier plot's points, axis names and goal."""
    baseline, goal = result.baseline, result.goal
    allowed_drop = None if goal.maximize else goal.max_accuracy_drop
    outlier_threshold = min(baseline.val_score, result.selected_model.val_score)
    outlier_threshold -= max(OUTLIER_MIN_DROP, OUTLIER_DROP_MULTIPLE * (allowed_drop or 0))

    def build_point(model: ModelReport) -> dict[str, Any]:
        return {
            "name": model.name,
            "role": result.get_role(model),
            "url": get_page_url(f"models/{model.name}"),
            "isPretrained": bool(model.stock),
            "isOutlier": model.val_score < outlier_threshold,
            "costs": {cost: model.get_cost(cost) for cost in COSTS},
            "val": _build_error_bar(model.val_score, baseline.val_score, model.val_interval),
            "test": _build_error_bar(model.test_score, baseline.test_score, model.test_interval),
            "tooltip": _build_tooltip(model),
        }

    return {
        "points": [build_point(model) for model in result.models],
        "metricName": result.metric_name,
        "costNames": {cost: formatting.get_cost_terms(cost).name for cost in COSTS},
        "latencyName": result.latency_name.lower(),
        "allowedDrop": allowed_drop,
        "allowedDropLabel": comparison.describe_allowed_drop(result),
        "costLimits": {
            cost: (limit, comparison.describe_cost_limit(cost, limit))
            for cost, limit in goal.caps.items()
        },
    }


def build_curve_data(points: Iterable[CurvePointView]) -> list[tuple[str, float, float | None]]:
    """Return rounded (model, epoch, loss) rows."""
    return [
        (point.model, round(point.epoch, 3), point.loss and float(f"{point.loss:.4g}"))
        for point in points
    ]


def build_confusion_data(labels: list[str], detail: TestDetail) -> dict[str, Any]:
    """Return the confusion matrix of at most `MAX_CONFUSION_CLASSES` classes, by error count."""
    error_counts = [0] * len(labels)
    totals = [0] * len(labels)
    for label, predicted, image_count in detail.confusion:
        totals[label] += image_count
        if label != predicted:
            error_counts[label] += image_count
            error_counts[predicted] += image_count
    by_error_count = sorted(range(len(labels)), key=lambda label: -error_counts[label])
    included_labels = sorted(by_error_count[:MAX_CONFUSION_CLASSES])
    indices = {label: index for index, label in enumerate(included_labels)}
    return {
        "labels": [labels[label] for label in included_labels],
        "totals": [totals[label] for label in included_labels],
        "cells": [
            (indices[label], indices[predicted], image_count)
            for label, predicted, image_count in detail.confusion
            if label in indices and predicted in indices
        ],
    }


def build_separation_data(result: JobResult) -> dict[str, Any]:
    """Return the data of the class separation plot and of the class correlation maps."""
    assert result.analysis
    layers = result.analysis.separation
    return {
        "fractions": [layer.model_dump(include={"layer", "p", "q"}) for layer in layers],
        "maps": {
            "labels": [result.labels[label] for label in result.analysis.shown_labels],
            "layers": [layer.model_dump(include={"layer", "correlation"}) for layer in layers],
        },
    }
