"""Terminal tables of a job's Pareto frontier, of an inspection and of predictions."""

from collections.abc import Sequence
from pathlib import Path

from netlathe.output.layout import SPLITS_CSV
from netlathe.report import DataReport, Inspection, ModelReport, Prediction, Report
from netlathe_service import formatting
from netlathe_service.cli.display import print_legend, print_output, print_table

MAX_LISTED_FILES = 5
MAX_LISTED_CLASSES = 20


def _format_score(score: float | None) -> str:
    return "" if score is None else f"{score:.2%}"


def _print_warnings(data: DataReport, notes: Sequence[str] = ()) -> None:
    for text in dict.fromkeys([*data.notes, *notes]):
        print_output(text, "yellow")
    if data.left_out:
        print_output(f"Skipped files: {len(data.left_out):,}", "yellow")
        for item in data.left_out[:MAX_LISTED_FILES]:
            print_output(f"  {item.file}: {item.reason}", "yellow")


def _print_class_scores(report: Report, selected: ModelReport) -> None:
    """Print the per-class scores of a segmentation or detection model, lowest first."""
    models = {model.name: model.test_detail for model in (report.baseline, selected)}
    scores = [detail.scores for detail in models.values() if detail]
    rows = [row for row in zip(report.labels, *scores, strict=True) if row[-1] is not None]
    rows.sort(key=lambda row: row[-1])
    metric_name = formatting.get_class_metric(report.metric).name
    print_table(
        ("class", *(f"{model} test {metric_name}>" for model in models)),
        [(label, *map(_format_score, values)) for label, *values in rows[:MAX_LISTED_CLASSES]],
    )
    if len(rows) > MAX_LISTED_CLASSES:
        print_output(f"These are the lowest {MAX_LISTED_CLASSES} of {len(rows):,} classes.", "dim")


def _print_optional_tables(report: Report, selected: ModelReport) -> None:
    """Print the per-class, precision@k and per-seed tables, if the report has them."""
    if selected.test_detail and selected.test_detail.scores:
        print_output("")
        _print_class_scores(report, selected)
    if k_values := list(report.baseline.precision_at_k):
        print_output("")
        rows = [
            (model.name, *map(_format_score, model.precision_at_k.values()))
            for model in report.models
        ]
        print_table(("model", *(f"test precision@{k}>" for k in k_values)), rows)
    if report.spreads:
        print_output("")
        rows = [
            (
                spread.plan,
                str(len(spread.models)),
                formatting.format_mean_std(spread.val_mean, spread.val_std),
                formatting.format_mean_std(spread.test_mean, spread.test_std),
            )
            for spread in report.spreads
        ]
        print_table(("plan", "seeds>", "val>", "test>"), rows)


def _print_goal_status(report: Report) -> None:
    explanation = formatting.explain_goal_status(report)
    if not report.goal_met:
        print_output(f"Goal not met. {explanation}", "red")
    elif report.goal_status == "inconclusive":
        print_output(f"Goal inconclusive. {explanation}", "yellow")
    elif report.goal_status == "met":
        print_output("Goal met.", "green")


def print_report(
    report: Report, directory: Path | None = None, html_name: str = "report.html"
) -> None:
    """Print the models and the goal status, and the main paths in `directory`."""
    baseline = report.baseline
    selected = next(model for model in report.models if model.name == report.recommended)
    marker, role = ("*", "recommended") if report.goal_met else ("~", "nearest")
    columns = ("", "model", "val>", "test>", "ms>", "faster>", "params>", "smaller>", "memory>")
    rows = [
        (
            marker if model is selected else "+" if model.on_frontier else "",
            f"{model.name} (untrained)" if model.is_untrained else model.name,
            _format_score(model.val_score),
            _format_score(model.test_score),
            f"{model.latency_ms:.3f}",
            f"{baseline.latency_ms / model.latency_ms:.1f}x",
            f"{model.params:,}",
            f"{baseline.params / model.params:.1f}x",
            formatting.format_bytes(model.peak_activation_bytes),
        )
        for model in sorted(report.models, key=lambda model: -model.latency_ms)
    ]
    print_table(columns, rows)
    metric = formatting.format_metric_name(report.metric)
    print_output(f"{marker} {role}, + on the Pareto frontier. Scores are {metric}.", "dim")
    print_output(f"Latency: {report.hardware}. Memory: activations at their peak.", "dim")
    for model in report.models:
        if model.stock:
            print_output(f"{model.name} is the pretrained model {model.stock}.", "dim")
    for effect in report.effects:
        print_output(formatting.describe_effect(effect), "dim")
    _print_optional_tables(report, selected)
    _print_warnings(report.data, formatting.list_notes(report))
    if report.unpredicted_classes:
        print_output(formatting.describe_unpredicted_classes(report.unpredicted_classes), "yellow")
    if selected.class_thresholds:
        thresholds = formatting.format_thresholds(selected.class_thresholds)
        print_output(f"Class thresholds of {selected.name}: {thresholds}")
    _print_goal_status(report)
    if directory:
        if (directory / SPLITS_CSV).is_file():
            print_output(f"Splits: {directory / SPLITS_CSV}")
        print_output(f"Report: {directory / html_name}")
        print_output(f"{role.capitalize()} model: {directory / selected.onnx}", "bold")


def print_inspection(inspection: Inspection, has_dataset: bool) -> None:
    """Print the model's layers and, if `has_dataset`, the dataset's classes and splits."""
    data = inspection.data
    rows = [
        (
            layer.name,
            layer.kind,
            f"{layer.in_channels}",
            f"{layer.out_channels}",
            f"{layer.params:,}",
            f"{layer.macs:,}",
            layer.pinned or "",
        )
        for layer in inspection.layers
    ]
    print_table(("layer", "kind", "in>", "out>", "params>", "multiply-adds>", "pinned"), rows)
    size = formatting.format_image_size(data.image_size)
    print_output(f"{inspection.params:,} parameters; {inspection.macs:,} multiply-adds at {size}")
    if inspection.preprocessing:
        print_output(formatting.describe_preprocessing(inspection))
    if has_dataset:
        print_output("")
        counts = zip(data.labels, *(map(str, split) for split in data.counts.values()), strict=True)
        print_table(("class", *(f"{split}>" for split in data.counts)), counts)
        if data.task != "classification":
            print_output(formatting.CLASS_COUNT_NOTE, "dim")
        print_output(
            ", ".join(f"{split}: {count:,} images" for split, count in data.images.items())
        )
        print_output(f"Task: {data.task}. Metric: {inspection.metric}")
        if inspection.source_score is not None:
            images = formatting.describe_scored_images(inspection)
            print_output(
                f"The source model scores {_format_score(inspection.source_score)} on {images}"
            )
        _print_warnings(data, inspection.notes)
        if inspection.needs_holdout:
            print_output(f"Needs a holdout dataset. {formatting.HOLDOUT_NOTE}", "bold yellow")
            print_output(
                "Give --holdout-dataset DATASET, with images that the model was not trained on, "
                "or --assume-no-train-overlap if it was trained on none of these.",
                "yellow",
            )


def _build_prediction_rows(prediction: Prediction) -> list[tuple[str, ...]]:
    if prediction.boxes is not None:
        rows = [
            (
                detection.label,
                f"{detection.score:.1%}",
                *(f"{value:.0f}" for value in detection.box),
            )
            for detection in prediction.boxes
        ]
        return rows or [("(no box)",)]
    predicted_labels = (prediction.labels or [])[: len(prediction.predicted or ())]
    rows = [(label, f"{fraction:.1%}") for label, fraction in prediction.shares or predicted_labels]
    return rows or [("(no label)",)]


def print_predictions(predictions: Sequence[Prediction]) -> None:
    """Print one model's predictions, and the paths of the images that were written."""
    value_columns = ["probability>" if predictions[0].labels else "pixels>"]
    if predictions[0].boxes is not None:
        value_columns = ["score>", "x1>", "y1>", "x2>", "y2>"]
    rows: list[tuple[str, ...]] = []
    paths: list[str] = []
    colors: dict[str, str] = {}
    for prediction in predictions:
        rows += [(prediction.image, *row) for row in _build_prediction_rows(prediction)]
        paths += filter(None, (prediction.drawn, prediction.mask))
        colors.update(prediction.legend or ())
    print_table(("image", "label", *value_columns), rows)
    if paths:
        print_output("")
        print_legend(colors)
        for path in paths:
            print_output(f"Wrote {path}")
