"""Parse a dataset's manifests: tables with one row per image file."""

import posixpath
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from netlathe.data.file_names import LABEL_FILE_WORDS, OUTPUT_WORDS, extract_words
from netlathe.data.files import (
    IMAGE_SUFFIXES,
    JSON_LINES_SUFFIXES,
    DatasetFiles,
    escape_filename,
    get_directory_prefix,
    list_files,
)
from netlathe.data.formats.geometry import (
    check_no_geometry_columns,
    identify_geometry_format,
    make_table_error,
)
from netlathe.data.formats.path_resolver import ImagePathResolver
from netlathe.data.formats.table_columns import find_image_column, read_split_column
from netlathe.data.formats.table_samples import read_groups
from netlathe.data.formats.tables import (
    REPLACEMENT_CHARACTER,
    NotAManifestError,
    Table,
    TableLimitError,
    read_table,
)
from netlathe.data.groups import apply_group_by
from netlathe.data.name_lists import format_name_list
from netlathe.data.samples import DatasetOptions, SampleList
from netlathe.errors import InputError
from netlathe.report import LeftOut, SplitName
from netlathe.spec import Limits

# In an upload, this file names the one manifest or data.yaml to read.
POINTER_FILENAME = ".manifest"
MANIFEST_NAME_WORDS = LABEL_FILE_WORDS | {"metadata", "classes", "manifest"}


@dataclass(frozen=True)
class Manifest:
    """The rows of a table whose image exists, with each row's image file and split."""

    table: Table
    images: list[str]
    splits: list[SplitName | None]
    image_column: str
    split_column: str | None
    missing_images: list[LeftOut]


class ManifestSet:
    """The parsed tables of a dataset, or only its selected manifest."""

    def __init__(self, files: DatasetFiles, options: DatasetOptions) -> None:
        self.files = files
        self.options = options
        self.parsed: dict[str, Manifest] = {}
        self.parse_errors: dict[str, InputError] = {}
        # Tables of boxes or masks. They may provide groups, but never classes.
        self.geometry_errors: dict[str, InputError] = {}
        resolver = ImagePathResolver(files.images)
        for name in _list_candidate_tables(files):
            try:
                self.parsed[name] = self._parse_manifest(name, resolver)
            except InputError as error:
                self.parse_errors[name] = error
        if not options.label_column:
            for name in self.parsed:
                try:
                    self._check_table_has_no_geometry(name)
                except InputError as error:
                    self.geometry_errors[name] = error

    def infer_split(self, name: str) -> SplitName | None:
        """Return the split that the table's path names. A selected manifest has none."""
        return None if self.files.selected_manifest else self.files.infer_split(name)

    def has_manifest_name(self, name: str) -> bool:
        """Return True if the table's path names a split, labels or metadata."""
        words = extract_words(posixpath.basename(name))
        return bool(self.infer_split(name) or words & MANIFEST_NAME_WORDS)

    def check_no_geometry(self) -> None:
        """Raise InputError if any table has boxes or masks."""
        if self.geometry_errors:
            raise next(iter(self.geometry_errors.values()))

    def describe_unused_tables(self, used_names: Collection[str]) -> list[str]:
        """Return a note on the possible manifests other than `used_names`, if there are any."""
        names = [name for name in self.parsed if name not in used_names]
        for name, error in self.parse_errors.items():
            if self.has_manifest_name(name) or isinstance(error, TableLimitError):
                names.append(name)
        if not names:
            return []
        display_names = format_name_list([self.files.get_display_name(name) for name in names])
        return [
            f"Tables that were not used for labels: {display_names}. To take the labels from one, "
            "pass that file as the dataset."
        ]

    def assign_groups(self, sample_list: SampleList) -> SampleList:
        """Apply `group_by`: a column of the samples' manifest or of any table, or a pattern."""
        has_groups = any(sample.group for sample in sample_list.samples)
        if not has_groups and (groups := self._read_image_groups()):
            samples = [
                replace(sample, group=groups.get(sample.file)) for sample in sample_list.samples
            ]
            sample_list = replace(sample_list, samples=samples)
        column_names = {
            name for manifest in self.parsed.values() for name in manifest.table.columns
        }
        return apply_group_by(sample_list, self.options.group_by, sorted(column_names))

    def _read_image_groups(self) -> dict[str, str]:
        groups_by_image = {}
        for manifest in self.parsed.values():
            groups = read_groups([manifest.table], self.options.group_by)
            for image, group in zip(manifest.images, groups, strict=True):
                if group:
                    groups_by_image[image] = group
        return groups_by_image

    def _check_table_has_no_geometry(self, name: str) -> None:
        manifest = self.parsed[name]
        check_no_geometry_columns(manifest.table, manifest.image_column)
        is_json = name.lower().endswith(JSON_LINES_SUFFIXES)  # its cells drop nested values
        if is_json and (format_name := identify_geometry_format(self.files.read_text_head(name))):
            raise make_table_error(manifest.table.name, f"as {format_name}")

    def _parse_manifest(self, name: str, resolver: ImagePathResolver) -> Manifest:
        resolve_path = partial(resolver.resolve_path, directory=get_directory_prefix([name]))
        table = read_table(self.files, name, resolve_path)
        if (image_column := find_image_column(table, resolve_path)) is None:
            raise NotAManifestError(f"no row of {table.name} names an image: add a row per image")
        split_column, row_splits = read_split_column(table)
        table_split = self.infer_split(name)
        matched_rows = []
        images = []
        missing_images = []
        for row, text in enumerate(map(str, table.columns[image_column])):
            matches = resolve_path(text, split=row_splits[row] or table_split)
            if len(matches) > 1:
                # A column of class indices matches the numbered images of every class directory.
                error_type = NotAManifestError if text.isdigit() and not table_split else InputError
                raise error_type(
                    f"{table.format_location(row)}: {text!r} may be "
                    f"{escape_filename(matches[0])!r} or "
                    f"{escape_filename(matches[1])!r}: include each image's directory and extension"
                )
            if matches:
                matched_rows.append(row)
                images.append(matches[0])
            elif text.lower().endswith(IMAGE_SUFFIXES) or table.count_filled_cells(row) > 1:
                is_undecodable = REPLACEMENT_CHARACTER in text
                cause = "not UTF-8 text" if is_undecodable else "no such image in the dataset"
                reason = f"{table.format_location(row)}: {cause}"
                missing_images.append(LeftOut(file=text, reason=reason))
        splits = [row_splits[row] or table_split for row in matched_rows]
        return Manifest(
            table.select_rows(matched_rows),
            images,
            splits,
            image_column,
            split_column,
            missing_images,
        )


def _list_candidate_tables(files: DatasetFiles) -> list[str]:
    if files.selected_manifest:
        return [files.selected_manifest]
    return [
        name for name in files.tables if not extract_words(posixpath.basename(name)) & OUTPUT_WORDS
    ]


def list_manifest_images(manifest: Path, limits: Limits) -> list[str]:
    """Return the images that `manifest` names, as paths relative to its directory."""
    files = replace(list_files(manifest.parent, limits), selected_manifest=manifest.name)
    manifests = ManifestSet(files, DatasetOptions(limits))
    if error := manifests.parse_errors.get(manifest.name):
        raise error
    return sorted(set(manifests.parsed[manifest.name].images))
