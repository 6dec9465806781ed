"""A dataset as a list of image files with their annotations, before any image is decoded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from netlathe.archives import ExtractedArchive
from netlathe.data.annotation_kind import AnnotationKind, get_annotation_kind
from netlathe.errors import InputError
from netlathe.input_files import FileSource, InputDirectory
from netlathe.report import LeftOut, SplitName
from netlathe.spec import Limits, TaskName

if TYPE_CHECKING:
    import numpy as np

IGNORE_INDEX = 255  # the value of a decoded mask's pixels that have no class
MAX_LABEL_MATRIX_SIZE = 2**29  # images x labels, which a step holds as floats
MAX_ERROR_FRACTION = 0.05
TOLERATED_ERROR_COUNT = 3  # however small the dataset is

FileRoot = Path | ExtractedArchive | InputDirectory  # `root / name` is a FileSource


@dataclass(frozen=True)
class DatasetOptions:
    """The job fields that determine how its dataset is read."""

    limits: Limits
    task: TaskName | None = None
    group_by: str | None = None
    label_column: tuple[str, ...] = ()
    ignore_index: int | None = None

    @property
    def annotation_kind(self) -> AnnotationKind | None:
        """The kind of annotation that `task` requires, or None if it is to be inferred."""
        return get_annotation_kind(self.task) if self.task else None

    @property
    def spatial_kind(self) -> AnnotationKind | None:
        """`annotation_kind` if it is masks or boxes, otherwise None."""
        kind = self.annotation_kind
        return kind if kind and kind.is_spatial else None


@dataclass(frozen=True, slots=True)
class Boxes:
    """One image's bounding boxes, in the coordinates of its annotation file."""

    names: tuple[str, ...]  # each box's class
    rows: "np.ndarray"  # float32 (boxes, 5): x1, y1, x2, y2, and 1 if the box is ignored
    size: tuple[float, float] | None  # the image's width and height, as the annotation states them
    is_normalized: bool  # coordinates are fractions of the image's size, not pixels


@dataclass(frozen=True)
class MaskClassMap:
    """The class of each pixel value or color in a dataset's masks."""

    by_color: bool  # look up a palette image's colors, not its palette indices
    classes: dict[int, int]  # pixel value or color code -> class index or IGNORE_INDEX


@dataclass(frozen=True, slots=True)
class SampleRecord:
    """One image with its annotation, split and group."""

    root: FileRoot  # shared: a Path per image would dominate the sample list's memory
    file: str
    name: str  # the name that reports and errors show
    labels: tuple[str, ...]  # sorted; with a mask or boxes, decoding fills them in
    split: SplitName
    group: str | None = None
    annotation: str | Boxes | None = None  # the mask's file, or the boxes

    @property
    def path(self) -> FileSource:
        """The image file, which may be a member of a zip archive."""
        return self.root / self.file


@dataclass(frozen=True)
class SampleList:
    """A dataset's samples, with the notes and skipped files that its report shows."""

    samples: list[SampleRecord]
    notes: list[str] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    declared_labels: list[str] | None = None  # all labels, if the dataset defines their order
    task: TaskName = AnnotationKind.LABEL.task
    mask_class_map: MaskClassMap | None = None

    @property
    def annotation_kind(self) -> AnnotationKind:
        """The kind of annotation that `task` trains on."""
        return get_annotation_kind(self.task)

    @cached_property
    def labels(self) -> list[str]:
        """The class names, in the order of the model's outputs."""
        return self.declared_labels or sorted(
            {label for sample in self.samples for label in sample.labels}
        )

    @cached_property
    def class_indices(self) -> dict[str, int]:
        """The index of each class name in `labels`."""
        return {label: index for index, label in enumerate(self.labels)}

    def resolve_task(self, requested_kind: AnnotationKind | None) -> "SampleList":
        """Return a copy with the requested task, or with the one that the labels imply."""
        kind = self._infer_annotation_kind(requested_kind)
        if not self.labels:
            raise InputError("no image of the dataset has a label: add a label for each image")
        if kind is AnnotationKind.LABEL:
            if len(self.labels) < 2:
                raise InputError(
                    f"the dataset has one class, {self.labels[0]!r}: provide two or more"
                )
        elif len(self.samples) * len(self.labels) > MAX_LABEL_MATRIX_SIZE:
            raise InputError(
                f"{len(self.samples):,} images x {len(self.labels):,} labels exceeds the limit of "
                f"{MAX_LABEL_MATRIX_SIZE:,} for {kind.task} data: use fewer images or labels"
            )
        return replace(self, task=kind.task)

    def _infer_annotation_kind(self, requested_kind: AnnotationKind | None) -> AnnotationKind:
        multilabel_sample = next(
            (sample for sample in self.samples if len(sample.labels) != 1), None
        )
        if multilabel_sample and requested_kind is AnnotationKind.LABEL:
            raise InputError(
                f"the task is classification, but {multilabel_sample.name!r} has "
                f"{len(multilabel_sample.labels)} labels: assign one label to each image, or set "
                "task to multilabel"
            )
        if self.annotation_kind is not AnnotationKind.LABEL:
            return self.annotation_kind
        if requested_kind:
            return requested_kind
        return AnnotationKind.LABEL_SET if multilabel_sample else AnnotationKind.LABEL


@dataclass(frozen=True)
class ResolvedDataset:
    """A dataset that is identified by its digest, and read only on a cache miss."""

    digest: str  # of the images with their annotations, splits and groups
    read: Callable[[Path], SampleList]  # takes an empty directory that must outlive the samples


def exceeds_error_limit(error_count: int, total_count: int) -> bool:
    """Return True if `error_count` of `total_count` files is too many to be isolated mistakes."""
    return error_count > max(MAX_ERROR_FRACTION * total_count, TOLERATED_ERROR_COUNT)


def format_count_note(names: Sequence[str], noun: str, predicate: str) -> list[str]:
    """Return one note with the count of `names` and an example, or no note if `names` is empty."""
    if not names:
        return []
    return [f"{len(names):,} {noun}, such as {names[0]!r}, {predicate}."]


def check_image_count(image_count: int, limits: Limits) -> None:
    """Raise InputError if `image_count` exceeds `limits.images`."""
    if image_count > limits.images:
        raise InputError(f"the dataset exceeds the limit of {limits.images:,} images: use fewer")


def check_skipped_files(
    skipped_files: list[LeftOut], total_count: int, problem: str, hint: str
) -> None:
    """Raise InputError if all of `total_count` files were skipped, or more than the error limit."""
    count = len(skipped_files)
    if count and (exceeds_error_limit(count, total_count) or count == total_count):
        raise InputError(
            f"{count:,} of {total_count:,} {problem}, starting with {skipped_files[0].file!r} "
            f"({skipped_files[0].reason}): {hint}"
        )
