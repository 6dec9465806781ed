"""The base of the bounding box formats."""

import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from netlathe.data.annotation_kind import AnnotationKind
from netlathe.data.files import DatasetFiles
from netlathe.data.formats.annotation_matching import AnnotationMatches
from netlathe.data.formats.annotations import AnnotatedImage, AnnotationReader, get_unique_match
from netlathe.data.samples import Boxes, SampleRecord, check_skipped_files
from netlathe.errors import InputError
from netlathe.report import LeftOut

MAX_BOXES_PER_IMAGE = 5_000
MAX_BOX_CLASSES = 2_000
MAX_COORDINATE = 1e9

Box = tuple[str, float, float, float, float, bool]  # class, x1, y1, x2, y2, is ignored


@dataclass(frozen=True, kw_only=True)
class BoxReader(AnnotationReader):
    """A reader of bounding boxes."""

    annotation_kind = AnnotationKind.BOXES

    def _filter_samples(
        self, samples: list[SampleRecord], labels: list[str]
    ) -> tuple[list[SampleRecord], list[str]]:
        """Drop each split without boxes: competition datasets omit the test annotations."""
        all_splits = {sample.split for sample in samples}
        annotated_splits = {
            sample.split
            for sample in samples
            if isinstance(sample.annotation, Boxes) and sample.annotation.names
        }
        empty_splits = all_splits - annotated_splits
        if not annotated_splits or "train" in empty_splits:
            raise InputError("no training image of the dataset has a box: add some")
        if len(labels) > MAX_BOX_CLASSES:
            raise InputError(
                f"the boxes have {len(labels):,} classes, above the limit of {MAX_BOX_CLASSES:,}: "
                "merge some"
            )
        notes = [
            f"The {split} split has no boxes, and is not used." for split in sorted(empty_splits)
        ]
        return [sample for sample in samples if sample.split in annotated_splits], notes


def build_boxes(
    boxes: Sequence[Box],
    display_name: str,
    image_size: tuple[float, float] | None,
    is_normalized: bool = False,
) -> Boxes:
    """Return one image's boxes as an array. Raise ValueError if a coordinate is not finite."""
    if len(boxes) > MAX_BOXES_PER_IMAGE:
        raise InputError(
            f"{display_name!r} has {len(boxes):,} boxes, above the limit of "
            f"{MAX_BOXES_PER_IMAGE:,} per image: split the image into tiles"
        )
    rows = np.array([box[1:] for box in boxes], np.float64).reshape(-1, 5)
    if not (abs(rows) < MAX_COORDINATE).all():
        raise ValueError("a coordinate is not a finite number")
    # Some annotation tools store the corners in the order in which they were drawn.
    rows[:, :4] = np.sort(rows[:, :4].reshape(-1, 2, 2), 1).reshape(-1, 4)
    if image_size and not all(0 < length < MAX_COORDINATE for length in image_size):
        image_size = None
    class_names = tuple(box[0] for box in boxes)
    return Boxes(class_names, rows.astype(np.float32), image_size, is_normalized)


def read_box_files(
    files: DatasetFiles, matches: AnnotationMatches, parse_file: Callable[[str], Boxes]
) -> tuple[list[AnnotatedImage], list[LeftOut]]:
    """Return the images with their boxes, and those skipped because of a ValueError."""
    annotated_images = []
    skipped_files = []
    for image, candidates in sorted(matches.items()):
        name = get_unique_match(files, image, candidates)
        try:
            annotated_images.append(AnnotatedImage(image, parse_file(name)))
        except ValueError as error:
            reason = f"{files.get_display_name(name)}: {error}"
            skipped_files.append(LeftOut(file=files.get_display_name(image), reason=reason))
    problem = "images have boxes that cannot be read"
    check_skipped_files(skipped_files, len(matches), problem, "correct them")
    return annotated_images, skipped_files


def collect_boxes(annotated_images: list[AnnotatedImage]) -> list[Boxes]:
    """Return each image's boxes."""
    return [entry.annotation for entry in annotated_images if isinstance(entry.annotation, Boxes)]


def are_beside_images(matches: AnnotationMatches) -> bool:
    """Return True if each annotation file is in its image's directory."""
    return all(
        posixpath.dirname(candidates[0]) == posixpath.dirname(image)
        for image, candidates in matches.items()
    )
