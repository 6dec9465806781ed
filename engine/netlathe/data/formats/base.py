"""The protocol that every dataset format implements."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from netlathe.data.annotation_kind import AnnotationKind
from netlathe.data.digests import hash_file, hash_values
from netlathe.data.files import DatasetFiles, escape_filename
from netlathe.data.samples import DatasetOptions, SampleList, format_count_note
from netlathe.errors import InputError

MISSING_ANNOTATION_HINTS = {
    AnnotationKind.MASK: "masks: use a directory or archive with images/ and masks/ whose file "
    "names match, or with VOC's JPEGImages/ and SegmentationClass/",
    AnnotationKind.BOXES: "boxes: use a directory or archive of images with Pascal VOC XML, COCO "
    "JSON or YOLO text files",
}


@dataclass(frozen=True)
class FormatReader(ABC):
    """A reader of one format, bound to the files in which it detected that format."""

    files: DatasetFiles
    options: DatasetOptions

    @classmethod
    @abstractmethod
    def detect_format(cls, files: DatasetFiles, options: DatasetOptions) -> Self | None:
        """Return a reader if `files` appear to be in this format. `read_samples` validates them."""

    @abstractmethod
    def read_samples(self, scratch_directory: Path) -> SampleList:
        """Return the samples. Images without a file are written to `scratch_directory`."""

    def compute_digest(self) -> str:
        """Return the hash of every file that may be read, so that a cache hit parses none."""
        files = self.files
        names = files.images + files.sidecars + files.tables
        contents = hash_values((name, hash_file(files.file_root, name)) for name in names)
        return hash_values([contents, files.unsupported_images, files.selected_yaml])


def describe_unsupported_images(files: DatasetFiles) -> list[str]:
    """Return a note on the images whose file format has no decoder, if there are any."""
    names = [escape_filename(name) for name in files.unsupported_images]
    return format_count_note(
        names, "images", "are in an unsupported format: convert them to JPEG or PNG"
    )


def make_missing_annotations_error(kind: AnnotationKind) -> InputError:
    """Return the error for a task that requires masks or boxes, on a dataset that has none."""
    return InputError(
        f"the task is {kind.task}, but the dataset has no {MISSING_ANNOTATION_HINTS[kind]}"
    )
