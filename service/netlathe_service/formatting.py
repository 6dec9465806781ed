"""Text formatting of numbers and report fields, shared by the CLI and the dashboard."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from netlathe.references import format_upload_reference, get_upload_id
from netlathe.report import Effect, Inspection, Report

MISSING_VALUE = "\N{EN DASH}"
CLASS_COUNT_NOTE = "An image is counted under each class that appears in it."
UNTRAINED_NOTE = "Its weights come from the edits and the refit alone, with no training step."
HOLDOUT_NOTE = (
    "The model already solves this task, so it may have been trained on these images. "
    "Validation and test splits taken from them would then overstate every score."
)
MAX_NAMED_CLASSES = 50
SHORT_UPLOAD_ID_LENGTH = 8


class CostTerms(NamedTuple):
    """The display names of a cost, and the formatter of its values."""

    name: str
    superlative: str  # completes "the ... model"
    format_value: Callable[[float], str]


class ClassMetric(NamedTuple):
    """The name and definition of a per-class metric."""

    name: str
    description: str


_COST_TERMS = {
    "latency": CostTerms("latency", "fastest", lambda latency_ms: f"{latency_ms:g} ms"),
    "params": CostTerms("parameters", "smallest", lambda count: pluralize(count, "parameter")),
    "macs": CostTerms(
        "multiply-adds", "lowest-compute", lambda count: pluralize(count, "multiply-add")
    ),
}
_METRIC_NAMES = {"top1": "accuracy", "map": "mAP", "map50": "mAP50", "miou": "mIoU"}
_BOX_MATCHING_NOTE = (
    "Recall and precision count the boxes that score above 0.5. "
    "A box is correct if its IoU with a ground-truth box is at least 0.5."
)
_CLASS_METRICS = {
    "miou": ClassMetric(
        "IoU",
        "IoU is the intersection over the union of the ground-truth and predicted pixels; mIoU is "
        "its mean. Recall and precision count pixels.",
    ),
    "map50": ClassMetric(
        "AP50", f"AP50 is average precision, and mAP50 its mean. {_BOX_MATCHING_NOTE}"
    ),
    "map": ClassMetric(
        "AP",
        "AP is average precision over IoUs from 0.5 to 0.95, and mAP its mean. "
        f"{_BOX_MATCHING_NOTE}",
    ),
}
_OPTION_NAMES = {
    "disturb_label": "DisturbLabel",
    "volterra": "Volterra convolution",
    "stretch_split": "The stretch-and-split plan",
}


def get_cost_terms(cost: str) -> CostTerms:
    """Return the display terms of `latency`, `params` or `macs`."""
    return _COST_TERMS[cost]


def get_class_metric(metric: str) -> ClassMetric:
    """Return the per-class metric that a segmentation or detection metric averages."""
    return _CLASS_METRICS[metric]


def format_metric_name(metric: str) -> str:
    """Return a metric's display name, such as `mAP` for `map`."""
    return _METRIC_NAMES.get(metric, metric.replace("_", " "))


def format_significant(value: float, digit_count: int = 3) -> str:
    """Return `value` with at least `digit_count` significant digits, and no exponent."""
    exponent = int(f"{value:.{digit_count - 1}e}".partition("e")[2])  # after rounding
    decimal_count = max(digit_count - 1 - exponent, 0)
    return f"{value:,.{decimal_count}f}"


def format_si(value: float, unit: str = "") -> str:
    """Return `value` with an SI prefix, such as `11.2 M`."""
    for factor, prefix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= factor * 0.9995:
            return f"{format_significant(value / factor)} {prefix}{unit}"
    return f"{value:.0f} {unit}".rstrip()


def format_bytes(byte_count: float | None) -> str:
    """Return a size such as `400 kB`."""
    return MISSING_VALUE if byte_count is None else format_si(byte_count, "B")


def format_latency(latency_ms: float) -> str:
    """Return a latency such as `1.25 ms`."""
    return f"{format_significant(latency_ms)} ms"


def format_percent(fraction: float | None) -> str:
    """Return a fraction as a percentage with one decimal."""
    return MISSING_VALUE if fraction is None else f"{fraction:.1%}"


def format_score_delta(delta: float) -> str:
    """Return the difference of two scores in signed percentage points."""
    text = f"{delta * 100:+.1f}".replace("-", "\N{MINUS SIGN}")
    return "0.0" if text[1:] == "0.0" else text


def format_interval(bounds: tuple[float, float]) -> str:
    """Return the confidence interval of a score difference in percentage points."""
    return " to ".join(map(format_score_delta, bounds))


def format_mean_std(mean: float, std: float | None) -> str:
    """Return a mean score, with its standard deviation in points if it has one."""
    if std is None:
        return f"{mean:.2%}"
    return f"{mean:.2%} \N{PLUS-MINUS SIGN} {std * 100:.2f}"


def format_ratio(ratio: float) -> str:
    """Return a ratio with a multiplication sign, and one decimal if it is below 10."""
    return f"{ratio:.{1 if ratio < 9.95 else 0}f}\N{MULTIPLICATION SIGN}"


def format_duration(seconds: float) -> str:
    """Return a duration in its two largest units, such as `3 min 20 s`."""
    minutes, remaining_seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {remaining_seconds} s" if minutes else f"{remaining_seconds} s"


def format_image_size(size: int | tuple[int, int]) -> str:
    """Return a square size, or a height and a width, as a phrase."""
    return f"{size} pixels" if isinstance(size, int) else f"{size[0]} high, {size[1]} wide"


def format_thresholds(class_thresholds: Mapping[str, float]) -> str:
    """Return each label with its probability threshold."""
    return ", ".join(
        f"{label} at {format_significant(value)}" for label, value in class_thresholds.items()
    )


def format_sentence(message: str) -> str:
    """Return an error message with a capital and a period. An identifier keeps its case."""
    first_word = message.partition(" ")[0]
    initial = message[:1].upper() if first_word.isalpha() else message[:1]
    return initial + message[1:] + ("" if message.endswith((".", "?")) else ".")


def pluralize(count: float, singular: str, plural: str = "") -> str:
    """Return `count` and its noun. `plural` defaults to `singular` with an s."""
    return f"{count:,.15g} {singular if count == 1 else plural or singular + 's'}"


def shorten_upload_reference(reference: str) -> str:
    """Return an upload reference with a prefix of its SHA-256, and any other one unchanged."""
    if upload_id := get_upload_id(reference):
        return format_upload_reference(upload_id[:SHORT_UPLOAD_ID_LENGTH])
    return reference


def shorten_reference(reference: str) -> str:
    """Return a reference for a title: a path's last component, or a shortened upload ID."""
    if reference.startswith("/"):
        return PurePosixPath(reference).name or reference
    return shorten_upload_reference(reference)


def describe_effect(effect: Effect) -> str:
    """Return a sentence with the measured effect of an `auto` training option."""
    return (
        f"{_OPTION_NAMES[effect.option]} was tried against a control: "
        f"{format_score_delta(effect.change)} points ({format_interval(effect.interval)}), "
        f"so it was {'kept' if effect.kept else 'not used'}."
    )


def describe_preprocessing(inspection: Inspection) -> str:
    """Return the preprocessing settings, and which of them were assumed."""

    def format_setting(value: Any) -> str:
        if isinstance(value, list | tuple):
            return " ".join(f"{number:g}" for number in value)
        return str(value)

    settings = [
        f"{name} {format_setting(value)}"
        for name, value in inspection.preprocessing.items()
        if name != "input_size"
    ]
    text = f"Preprocessing: {', '.join(settings)}."
    if inspection.assumed:
        text += f" Assumed, as the model does not specify them: {', '.join(inspection.assumed)}."
    return text


def describe_scored_images(inspection: Inspection) -> str:
    """Return the phrase for the images that `source_score` was computed on."""
    scored_count, available_count = inspection.scored_image_count, inspection.available_image_count
    noun = "validation image" if inspection.scored_split == "val" else "image"
    if not scored_count:  # an inspection that release 0.1.0 stored
        return f"{noun}s"
    if scored_count < available_count:
        return f"a random sample of {scored_count:,} of the {pluralize(available_count, noun)}"
    return f"all {pluralize(scored_count, noun)}"


def describe_unpredicted_classes(labels: Sequence[str]) -> str:
    """Return a sentence that names the classes which the baseline never predicts."""
    names = ", ".join(labels[:MAX_NAMED_CLASSES])
    if len(labels) > MAX_NAMED_CLASSES:
        names += f" and {len(labels) - MAX_NAMED_CLASSES:,} more, which report.json lists"
    class_count = pluralize(len(labels), "class", "classes")
    return f"On validation, the baseline never predicts {class_count}: {names}."


def explain_goal_status(report: Report) -> str:
    """Return why the goal is inconclusive or not met, or an empty string if it is met."""
    if report.goal_explanation or report.goal_met:
        return report.goal_explanation or ""
    # Release 0.1.0 stored the explanation as a note.
    explanations = (note for note in report.notes if note.startswith("No model "))
    return next(explanations, "No model meets the goal.")


def list_notes(report: Report) -> list[str]:
    """Return the report's notes, without the explanation of its goal status."""
    explanation = explain_goal_status(report)
    return [note for note in report.notes if note != explanation]
