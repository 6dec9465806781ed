"""The base of the formats that add a mask or boxes to each image file."""

import sys
import unicodedata
from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, NamedTuple

from netlathe.data.annotation_kind import AnnotationKind
from netlathe.data.files import DatasetFiles
from netlathe.data.formats.base import FormatReader, describe_unsupported_images
from netlathe.data.formats.data_yaml import find_data_yamls
from netlathe.data.formats.data_yaml_splits import YamlSplits, resolve_splits
from netlathe.data.formats.manifests import ManifestSet
from netlathe.data.formats.split_lists import resolve_image_splits
from netlathe.data.samples import Boxes, SampleList, SampleRecord, format_count_note
from netlathe.errors import InputError
from netlathe.report import LeftOut, SplitName

DETECTION_SAMPLE_SIZE = 20  # the number of files that are opened to detect a format


class AnnotatedImage(NamedTuple):
    """An image file with its annotation."""

    image: str
    annotation: str | Boxes  # the mask's file, or the boxes
    split: SplitName | None = None  # if the annotation file defines it


@dataclass(frozen=True, kw_only=True)
class AnnotationReader(FormatReader):
    """A reader of masks or boxes. Its fields let `select_reader` compare competing formats."""

    annotation_kind: ClassVar[AnnotationKind]
    description: ClassVar[str]  # completes "The labels are ..."
    annotation_noun: ClassVar[str] = "annotation"

    annotated_images: Collection[str]
    mask_files: Collection[str] = ()  # the image files that are masks
    annotation_files: Collection[str] = ()  # the sidecar files that this reader parses
    is_beside_images: bool = False  # each annotation file is in its image's directory
    error: InputError | None = None  # of an unreadable file, whose images are unknown

    def read_samples(self, scratch_directory: Path) -> SampleList:
        if self.options.label_column:
            raise InputError(
                f"label_column is set, but the labels are {self.description}: unset it"
            )
        sample_list = self._read_annotations()
        sample_list.notes.insert(0, f"The labels are {self.description}.")
        sample_list.notes.extend(describe_unsupported_images(self.files))
        images = list(dict.fromkeys(sample.file for sample in sample_list.samples))
        tables = self.files.tables if self.options.group_by else []
        manifests = ManifestSet(replace(self.files, images=images, tables=tables), self.options)
        return manifests.assign_groups(sample_list)

    @abstractmethod
    def _read_annotations(self) -> SampleList:
        """Parse the annotation files, and return the samples without their groups."""

    def _filter_samples(
        self, samples: list[SampleRecord], labels: list[str]
    ) -> tuple[list[SampleRecord], list[str]]:
        """Return the usable samples, and notes on the others. By default, all are usable."""
        return samples, []

    def _build_sample_list(
        self,
        annotated_images: list[AnnotatedImage],
        labels: list[str],
        skipped_files: list[LeftOut],
        yaml_splits: YamlSplits | None = None,
    ) -> SampleList:
        """Return one sample for each annotated image and each split that it is in."""
        files = self.files
        yaml_splits = yaml_splits or resolve_splits(files, find_data_yamls(files))
        explicit_splits = [(entry.image, entry.split) for entry in annotated_images]
        splits_by_entry, split_notes = resolve_image_splits(
            files, self.annotation_kind, explicit_splits, yaml_splits
        )
        samples = []
        for (image, annotation, _), splits in zip(annotated_images, splits_by_entry, strict=True):
            name = files.get_display_name(image)
            for split in splits:
                samples.append(
                    SampleRecord(files.file_root, image, name, (), split, annotation=annotation)
                )
        samples, filter_notes = self._filter_samples(samples, labels)
        notes = self._describe_unannotated_images(annotated_images, skipped_files)
        notes += filter_notes + split_notes + yaml_splits.notes
        skipped_files = skipped_files + yaml_splits.left_out
        return SampleList(samples, notes, skipped_files, labels, self.annotation_kind.task)

    def _describe_unannotated_images(
        self, annotated_images: list[AnnotatedImage], skipped_files: list[LeftOut]
    ) -> list[str]:
        used_files = {entry.image for entry in annotated_images}.union(self.mask_files)
        skipped_names = {entry.file for entry in skipped_files}
        unused_files = (image for image in self.files.images if image not in used_files)
        unused_names = map(self.files.get_display_name, unused_files)
        names = [name for name in unused_names if name not in skipped_names]
        return format_count_note(
            names, "images", f"have no {self.annotation_noun}, and are not used"
        )


def sample_evenly(names: Sequence[str]) -> Sequence[str]:
    """Return about `DETECTION_SAMPLE_SIZE` of `names`, evenly spaced."""
    return names[:: max(len(names) // DETECTION_SAMPLE_SIZE, 1)]


def get_unique_match(files: DatasetFiles, image: str, candidates: list[str]) -> str:
    """Return the annotation file of `image`. Raise InputError if several match it."""
    if len(candidates) > 1:
        first_name, second_name = map(files.get_display_name, candidates[:2])
        raise InputError(
            f"{first_name!r} and {second_name!r} both annotate "
            f"{files.get_display_name(image)!r}: keep one set of annotations"
        )
    return candidates[0]


def normalize_class_name(text: str) -> str:
    """Return `text` stripped, in NFC, and interned, because many boxes repeat it."""
    return sys.intern(unicodedata.normalize("NFC", text).strip())
