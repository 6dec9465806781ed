"""The files of a decoded dataset's masks or boxes, with one reader class for each kind."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from netlathe.data.annotation_kind import AnnotationKind

TARGETS_FILENAME = "targets.bin"  # uint8 (images, height, width) of masks, or float32 (boxes, 6)
BOX_COUNTS_FILENAME = "box_counts.npy"  # (images,)
# A box is x1, y1, x2, y2 in input pixels, its class index, and 1 if it is to be ignored.
CLASS_COLUMN, IGNORED_COLUMN, BOX_COLUMN_COUNT = 4, 5, 6

TargetReader = Callable[[np.ndarray], np.ndarray]  # from indices in one split to their targets


class MaskFile:
    """The memory-mapped masks of all rows."""

    def __init__(self, directory: Path, image_shape: tuple[int, int]) -> None:
        masks = np.memmap(directory / TARGETS_FILENAME, np.uint8, "r")
        self._masks = masks.reshape(-1, *image_shape)

    def create_reader(self, rows: np.ndarray) -> TargetReader:
        """Return a reader of uint8 (images, height, width) for the split that has `rows`."""
        return lambda indices: self._masks[rows[indices]]


class BoxFile:
    """The memory-mapped boxes of all rows."""

    def __init__(self, directory: Path, image_shape: tuple[int, int]) -> None:
        self._counts = np.load(directory / BOX_COUNTS_FILENAME)
        values = np.zeros(0, np.float32)
        if self._counts.any():  # an empty file cannot be mapped
            values = np.memmap(directory / TARGETS_FILENAME, np.float32, "r")
        self._boxes = values.reshape(-1, BOX_COLUMN_COUNT)

    def create_reader(self, rows: np.ndarray) -> TargetReader:
        """Return a reader of float32 (images, boxes, 6), padded to the most boxes in `rows`."""
        counts = self._counts[rows]
        starts = self._counts.cumsum()[rows] - counts
        offsets = np.arange(max(counts.max(), 1))

        def read_boxes(indices: np.ndarray) -> np.ndarray:
            is_box = offsets < counts[indices, None]
            box_indices = starts[indices, None] + offsets
            boxes = np.zeros((*is_box.shape, BOX_COLUMN_COUNT), np.float32)
            boxes[..., CLASS_COLUMN] = -1
            boxes[is_box] = self._boxes[box_indices[is_box]]
            return boxes

        return read_boxes


# Labels and label sets have no file: they are in the dataset's index.
TARGET_FILE_CLASSES: dict[AnnotationKind, type[MaskFile | BoxFile]] = {
    AnnotationKind.MASK: MaskFile,
    AnnotationKind.BOXES: BoxFile,
}
