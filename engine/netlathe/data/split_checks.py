"""Check that the splits can train a model and compute its metric."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from netlathe.data.annotation_kind import AnnotationKind, get_annotation_kind
from netlathe.data.name_lists import format_name_list
from netlathe.data.samples import SampleList, SampleRecord
from netlathe.errors import InputError
from netlathe.report import DataReport, SplitName
from netlathe.spec import TaskName

MIN_IMAGES_PER_CLASS = 10
HELD_OUT_SPLITS: tuple[SplitName, ...] = ("val", "test")
_NO_LABEL = "has no image with a label"


def count_labels(samples: Sequence[SampleRecord], rows: Iterable[int]) -> Counter[str]:
    """Return the number of images of each label among `rows`."""
    return Counter(label for row in rows for label in samples[row].labels)


def _find_class_error(label_counts: Counter[str], image_count: int) -> str | None:
    if len(label_counts) == 1:
        return f"has only the class {next(iter(label_counts))!r}"
    return None if label_counts else _NO_LABEL


def _find_label_set_error(label_counts: Counter[str], image_count: int) -> str | None:
    if set(label_counts.values()) == {image_count}:
        return (
            f"has the labels {format_name_list(list(label_counts))} in every image, and no others"
        )
    return None if label_counts else _NO_LABEL


def _find_box_error(label_counts: Counter[str], image_count: int) -> str | None:
    return None if label_counts else "has no box"


_METRIC_ERROR_FINDERS: dict[AnnotationKind, Callable[[Counter[str], int], str | None]] = {
    AnnotationKind.LABEL: _find_class_error,
    AnnotationKind.LABEL_SET: _find_label_set_error,
    AnnotationKind.MASK: _find_class_error,
    AnnotationKind.BOXES: _find_box_error,
}


def find_metric_error(task: TaskName, label_counts: Counter[str], image_count: int) -> str | None:
    """Return why a split with these labels gives every model, or a constant one, a full score."""
    if not image_count:
        return "has no image"
    return _METRIC_ERROR_FINDERS[get_annotation_kind(task)](+label_counts, image_count)


def describe_metric_errors(report: DataReport) -> list[str]:
    """Return a message for each held-out split on which the metric cannot be computed."""
    messages = []
    for name in HELD_OUT_SPLITS:
        counts = Counter(dict(zip(report.labels, report.counts[name], strict=True)))
        if error := find_metric_error(report.task, counts, report.images[name]):
            missing_labels = [label for label in report.labels if not counts[label]]
            subject = (
                format_name_list(missing_labels) if missing_labels else "each combination of labels"
            )
            messages.append(
                f"The metric cannot be computed: the {name} split {error}. Add images of "
                f"{subject}; train, val and test each need at least one that is not a "
                "near-duplicate of, or in a group with, the others."
            )
    return messages


def check_splits_support_metric(report: DataReport) -> None:
    """Raise InputError if the metric cannot be computed on the validation or the test split."""
    if messages := describe_metric_errors(report):
        raise InputError(messages[0])


def check_train_split(sample_list: SampleList, rows: list[int]) -> None:
    """Raise InputError unless the training `rows` have a box, or two different targets."""
    samples, kind = sample_list.samples, sample_list.annotation_kind
    if kind.is_spatial:
        target_count = len(count_labels(samples, rows))
    else:
        target_count = len({samples[row].labels for row in rows})
    if kind is AnnotationKind.BOXES:
        if not target_count:
            raise InputError("every training box is ignored, or has no area: check the boxes")
    elif target_count < 2:
        raise InputError("fewer than two classes have a usable training image: add some")


def describe_rare_classes(
    sample_list: SampleList, rows_by_split: dict[SplitName, list[int]]
) -> list[str]:
    """Return notes on the classes that a split lacks, or holds out few images of."""
    notes, labels = [], sample_list.labels
    for name, rows in rows_by_split.items():
        counts = count_labels(sample_list.samples, rows)
        if missing_labels := [label for label in labels if not counts[label]]:
            notes.append(f"Classes with no {name} image: {format_name_list(missing_labels)}.")
        rare_labels = [label for label in labels if 0 < counts[label] < MIN_IMAGES_PER_CLASS]
        if rare_labels and name != "train":
            notes.append(
                f"Classes with under {MIN_IMAGES_PER_CLASS} {name} images, too few for a reliable "
                f"score: {format_name_list(rare_labels)}."
            )
    return notes
