"""Resize an image's mask or boxes to the model's input, as the image itself is resized."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from netlathe.data.formats.mask_files import load_mask
from netlathe.data.samples import IGNORE_INDEX, Boxes, SampleList, SampleRecord
from netlathe.data.target_files import CLASS_COLUMN, IGNORED_COLUMN
from netlathe.errors import InputError

ASPECT_RATIO_TOLERANCE = 0.02
# For the EXIF orientations that swap width and height: whether x and y flip after a transposition.
_FLIPS_BY_ORIENTATION = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}

# Templates of the report's notes, formatted with a count and an example's name.
NO_AREA_NOTE = "{:,} boxes with no area in their image, such as one in {!r}, are left out."
CLIPPED_NOTE = "{:,} boxes, such as one in {!r}, reach past the image's edge and are clipped."
IGNORED_NOTE = (
    "{:,} boxes, such as one in {!r}, are marked difficult or as a crowd, and are ignored."
)
NO_OBJECT_NOTE = "{:,} images, such as {!r}, show no object, and are used as background."
SCALED_NOTE = "{:,} images, such as {!r}, were annotated at another size, which is scaled to fit."
ROTATED_NOTE = (
    "{:,} photos, such as {!r}, were annotated before their EXIF rotation, which is applied."
)
UPRIGHT_NOTE = (
    "{:,} photos with an EXIF rotation, such as {!r}, are assumed to be annotated upright."
)


class AnnotationMismatchError(Exception):
    """An annotation cannot be used with its image."""


@dataclass(frozen=True)
class EncodedAnnotation:
    """One image's mask or boxes at the model's input size."""

    array: np.ndarray  # uint8 (height, width), or float32 (boxes, 6)
    labels: tuple[str, ...]
    note_counts: Counter[str]  # by template


@dataclass
class AnnotationEncoder:
    """Encodes the annotations of a sample list, and accumulates the notes about them."""

    sample_list: SampleList
    input_size: tuple[int, int]  # width and height
    max_pixels: int
    note_counts: Counter[str] = field(default_factory=Counter)
    note_examples: dict[str, str] = field(default_factory=dict)

    def encode_annotation(
        self, sample: SampleRecord, image_size: tuple[int, int], orientation: int
    ) -> EncodedAnnotation:
        """Return a sample's annotation. `image_size` is after the EXIF `orientation` is applied."""
        note_counts: Counter[str] = Counter()
        if isinstance(sample.annotation, Boxes):
            array = self._encode_boxes(sample.annotation, image_size, orientation, note_counts)
            class_indices = array[array[:, IGNORED_COLUMN] == 0, CLASS_COLUMN].astype(int)
        else:
            array = self._encode_mask(sample, image_size, orientation, note_counts)
            class_indices = np.flatnonzero(np.bincount(array.ravel())[:IGNORE_INDEX])
            if not len(class_indices):
                raise AnnotationMismatchError("every pixel of its mask is ignored")
        labels = {self.sample_list.labels[index] for index in class_indices}
        return EncodedAnnotation(array, tuple(sorted(labels)), +note_counts)

    def _encode_mask(
        self,
        sample: SampleRecord,
        image_size: tuple[int, int],
        orientation: int,
        note_counts: Counter[str],
    ) -> np.ndarray:
        class_map = self.sample_list.mask_class_map
        assert class_map
        mask = load_mask(sample.root / str(sample.annotation), self.max_pixels)
        values = mask.values
        if flips := _find_rotation(values.shape[::-1], image_size, orientation, note_counts):
            values = values.T[:: -1 if flips[1] else 1, :: -1 if flips[0] else 1]
        # Pillow samples at each pixel's center, which is also the center of the image's filter.
        resized_mask = Image.fromarray(values).resize(self.input_size, Image.Resampling.NEAREST)
        values = np.asarray(resized_mask)
        if class_map.by_color and mask.palette is not None:
            values = mask.palette[values]
        codes, code_indices = np.unique(values, return_inverse=True)
        class_indices = [class_map.classes.get(code, IGNORE_INDEX) for code in codes.tolist()]
        return np.array(class_indices, np.uint8)[code_indices].reshape(values.shape)

    def _encode_boxes(
        self, boxes: Boxes, image_size: tuple[int, int], orientation: int, note_counts: Counter[str]
    ) -> np.ndarray:
        annotated_size = boxes.size if boxes.size and boxes.names else image_size
        flips = _find_rotation(annotated_size, image_size, orientation, note_counts)
        # (boxes, 2 corners, x and y), as fractions of the width and height
        coordinate_scale = np.array(1.0 if boxes.is_normalized else annotated_size)
        corners = boxes.rows[:, :4].reshape(-1, 2, 2) / coordinate_scale
        if flips:
            corners = np.sort(np.where(flips, 1 - corners[..., ::-1], corners[..., ::-1]), 1)
        clipped = corners.clip(0, 1)
        scaled = (clipped * self.input_size).astype(np.float32)
        has_area = ((clipped[:, 1] - clipped[:, 0]) * image_size).prod(1) > 0.99
        has_area &= (scaled[:, 1] > scaled[:, 0]).all(1)
        is_clipped = (abs(corners - clipped) * image_size > 0.5).any((1, 2))
        class_indices = [self.sample_list.class_indices[name] for name in boxes.names]
        rows = np.column_stack([scaled.reshape(-1, 4), class_indices, boxes.rows[:, 4]])[has_area]
        note_counts[NO_AREA_NOTE] = int((~has_area).sum())
        note_counts[CLIPPED_NOTE] = int(is_clipped[has_area].sum())
        note_counts[IGNORED_NOTE] = int(rows[:, IGNORED_COLUMN].sum())
        note_counts[NO_OBJECT_NOTE] = int(not len(rows))
        return rows.astype(np.float32)

    def record_notes(self, sample: SampleRecord, annotation: EncodedAnnotation) -> None:
        """Add an annotation's note counts. The first sample with a note is its example."""
        self.note_counts.update(annotation.note_counts)
        self.note_examples = dict.fromkeys(annotation.note_counts, sample.name) | self.note_examples

    def format_notes(self) -> list[str]:
        """Return the recorded notes. Raise InputError if most boxes are empty or clipped."""
        counts, examples = self.note_counts, self.note_examples
        annotations = (sample.annotation for sample in self.sample_list.samples)
        box_count = sum(len(boxes.names) for boxes in annotations if isinstance(boxes, Boxes))
        invalid_count = counts[NO_AREA_NOTE] + counts[CLIPPED_NOTE]
        if 2 * invalid_count > box_count:
            example = examples.get(NO_AREA_NOTE) or examples[CLIPPED_NOTE]
            raise InputError(
                f"{invalid_count:,} of {box_count:,} boxes, such as one in {example!r}, have no "
                "area or reach past the edge: give VOC's corners or COCO's x, y, width and height "
                "in pixels, or YOLO's center, width and height from 0 to 1"
            )
        return [template.format(count, examples[template]) for template, count in counts.items()]


def _find_rotation(
    annotated_size: tuple[float, ...],
    image_size: tuple[int, int],
    orientation: int,
    note_counts: Counter[str],
) -> tuple[bool, bool] | None:
    """Return the flips of a 90-degree rotation, if the annotation predates the EXIF orientation."""
    image_width, image_height = image_size

    def matches_aspect_ratio(width: float, height: float) -> bool:
        # A resized length is rounded to whole pixels.
        tolerance = max(ASPECT_RATIO_TOLERANCE, 1 / min(*annotated_size, *image_size))
        return abs(width * image_height / (height * image_width) - 1) <= tolerance

    width, height = annotated_size
    note_counts[SCALED_NOTE] = int(sorted(annotated_size) != sorted(image_size))
    is_transposed = (width - height) * (image_width - image_height) < 0
    if (
        orientation in _FLIPS_BY_ORIENTATION
        and is_transposed
        and matches_aspect_ratio(height, width)
    ):
        note_counts[ROTATED_NOTE] = 1
        return _FLIPS_BY_ORIENTATION[orientation]
    if not matches_aspect_ratio(width, height):
        raise AnnotationMismatchError(
            f"it is {image_width} x {image_height} px, but annotated as {width:g} x {height:g}"
        )
    note_counts[UPRIGHT_NOTE] = int(orientation in range(2, 9))
    return None
