"""Image files with image-level labels, from class directories or from manifests."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from netlathe.data.digests import hash_file, hash_values
from netlathe.data.files import DatasetFiles, escape_filename
from netlathe.data.formats.base import (
    FormatReader,
    describe_unsupported_images,
    make_missing_annotations_error,
)
from netlathe.data.formats.data_yaml import find_data_yamls
from netlathe.data.formats.data_yaml_classes import apply_yaml_splits, read_yaml_directories
from netlathe.data.formats.data_yaml_splits import resolve_splits
from netlathe.data.formats.image_folder import read_class_directories
from netlathe.data.formats.manifest_samples import read_manifest_samples
from netlathe.data.formats.manifest_selection import select_manifests
from netlathe.data.formats.manifests import ManifestSet
from netlathe.data.formats.unsupported import check_no_unsupported_labels
from netlathe.data.samples import DatasetOptions, SampleList
from netlathe.errors import InputError


@dataclass(frozen=True, kw_only=True)
class ClassificationReader(FormatReader):
    """The default reader. A dataset may have both class directories and manifests."""

    manifests: ManifestSet
    notes: Sequence[str] = ()  # on other formats that the dataset has

    @classmethod
    def detect_format(cls, files: DatasetFiles, options: DatasetOptions) -> Self:
        """Return a reader for any image files. No format follows it, so a mismatch is an error."""
        manifests = ManifestSet(files, options)
        if options.spatial_kind:
            manifests.check_no_geometry()
            raise make_missing_annotations_error(options.spatial_kind)
        if not files.images:
            raise _make_no_images_error(files)
        return cls(files, options, manifests=manifests)

    def read_samples(self, scratch_directory: Path) -> SampleList:
        return self._sample_list

    def compute_digest(self) -> str:
        """Return the hash of the parsed samples, so that a manifest's formatting has no effect."""
        sample_list = self._sample_list
        samples = (
            (
                sample.name,
                hash_file(sample.root, sample.file),
                sample.labels,
                sample.split,
                sample.group,
            )
            for sample in sample_list.samples
        )
        return hash_values(
            [hash_values(samples), sample_list.labels, sample_list.notes, sample_list.left_out]
        )

    @cached_property
    def _sample_list(self) -> SampleList:
        sample_list = self._read_labeled_images()
        sample_list.notes.extend(describe_unsupported_images(self.files))
        sample_list = self.manifests.assign_groups(sample_list)
        sample_list.notes.extend(self.notes)
        return sample_list

    def _read_labeled_images(self) -> SampleList:
        files = self.files
        directory_result = self._read_directories()
        directory_samples = directory_result if isinstance(directory_result, SampleList) else None
        directory_labels = directory_samples.labels if directory_samples else []
        has_classes = len(directory_labels) > 1
        if self.options.task is None:
            self.manifests.check_no_geometry()

        if selection := select_manifests(self.manifests, has_classes):
            manifest_samples = read_manifest_samples(self.manifests, selection)
            if not files.selected_manifest and (configs := find_data_yamls(files)):
                return apply_yaml_splits(manifest_samples, resolve_splits(files, configs))
            if not (directory_samples and has_classes):
                return manifest_samples
            if not _is_partial_duplicate(manifest_samples, directory_samples):
                return manifest_samples
            return self._add_unused_table_notes(directory_samples)

        if not files.selected_manifest:
            if self.options.task is None:
                check_no_unsupported_labels(files, directory_labels)
            if configs := find_data_yamls(files):
                directory_result = read_yaml_directories(
                    directory_samples or SampleList([]), files, configs, self.options
                )
        if isinstance(directory_result, InputError):
            raise directory_result
        if self.options.label_column:
            raise InputError("label_column is set, but no manifest labels these images: unset it")
        return self._add_unused_table_notes(directory_result)

    def _read_directories(self) -> SampleList | InputError:
        """Return the class directories' samples, or the error to raise if no manifest applies."""
        if manifest := self.files.selected_manifest:
            return InputError(f"{manifest} has no labels: add a label column")
        try:
            return read_class_directories(self.files)
        except InputError as error:
            return error

    def _add_unused_table_notes(self, directory_samples: SampleList) -> SampleList:
        notes = directory_samples.notes + self.manifests.describe_unused_tables(used_names=())
        return SampleList(directory_samples.samples, notes)


def _is_partial_duplicate(manifest_samples: SampleList, directory_samples: SampleList) -> bool:
    """Return True if the manifest repeats the class directories of only some of the splits."""
    manifest_splits = {sample.split for sample in manifest_samples.samples}
    if not manifest_splits < {sample.split for sample in directory_samples.samples}:
        return False
    labels_by_file = {sample.file: sample.labels for sample in directory_samples.samples}
    return all(
        labels_by_file.get(sample.file) == sample.labels for sample in manifest_samples.samples
    )


def _make_no_images_error(files: DatasetFiles) -> InputError:
    detail = ""
    if files.unsupported_images:
        detail = (
            f", and {escape_filename(files.unsupported_images[0])!r} is in an unsupported format"
        )
    return InputError(
        f"the dataset holds no images{detail}: use JPEG, PNG, BMP, TIFF or WebP files in one "
        "directory per class, or with a manifest, and unpack any nested archives"
    )
