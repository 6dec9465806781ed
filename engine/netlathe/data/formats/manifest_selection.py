"""Select the manifests that label a dataset, and the label columns of each."""

import posixpath
from dataclasses import replace

from netlathe.data.file_names import LABEL_FILE_WORDS, extract_words
from netlathe.data.formats.manifests import ManifestSet
from netlathe.data.formats.table_columns import (
    LabelColumns,
    find_label_columns,
    is_indicator_column,
    list_label_candidates,
)
from netlathe.data.formats.tables import NotAManifestError, TableLimitError
from netlathe.errors import InputError

ManifestSelection = dict[str, LabelColumns]  # by the manifest's file name


def select_manifests(manifests: ManifestSet, has_class_directories: bool) -> ManifestSelection:
    """Return the manifests to use, or none to use the class directories.

    To override class directories, a table needs both a manifest's name and unambiguous label
    columns, unless its name marks it as labels.
    """
    selection = _select_parsed_manifests(manifests, has_class_directories)
    if not selection:
        for error in manifests.parse_errors.values():
            if isinstance(error, TableLimitError):
                raise error
        if not has_class_directories:
            manifests.check_no_geometry()
    return selection


def _select_parsed_manifests(
    manifests: ManifestSet, has_class_directories: bool
) -> ManifestSelection:
    prefers_directories = has_class_directories and not manifests.options.label_column
    names = _list_candidate_manifests(manifests, prefers_directories)
    candidates, errors = _find_train_label_columns(manifests, names)
    label_columns = next((columns for columns in candidates if columns.is_certain), None)
    if not label_columns:
        if prefers_directories and not any(_is_label_file(manifests, name) for name in names):
            return {}
        if not names and manifests.geometry_errors:
            return {}
        if errors or not candidates:
            errors += sorted(
                manifests.parse_errors.values(),
                key=lambda error: isinstance(error, NotAManifestError),
            )
            if errors:
                raise errors[0]
            return {}
        label_columns = candidates[0]
    selection = {
        name: columns
        for name in names
        if (columns := _adapt_label_columns(manifests, name, label_columns))
    }
    if has_class_directories and not _has_majority_coverage(manifests, list(selection)):
        return {}
    return selection


def _list_candidate_manifests(manifests: ManifestSet, requires_manifest_name: bool) -> list[str]:
    """Return the tables that may provide labels. Raise the first parse error among them."""
    names = [name for name in manifests.parsed if name not in manifests.geometry_errors]
    for name, error in manifests.parse_errors.items():
        if not isinstance(error, NotAManifestError):
            names.append(name)
    if any(manifests.infer_split(name) == "train" for name in names):
        names = list(filter(manifests.infer_split, names))
    elif requires_manifest_name or any(map(manifests.has_manifest_name, names)):
        names = list(filter(manifests.has_manifest_name, names))
    for name in names:
        if name in manifests.parse_errors:
            raise manifests.parse_errors[name]
    return names


def _find_train_label_columns(
    manifests: ManifestSet, names: list[str]
) -> tuple[list[LabelColumns], list[InputError]]:
    """Return the label columns of each table with train rows, and the errors of the others."""
    candidates = []
    errors = []
    for name in names:
        if manifests.infer_split(name) not in ("train", None):
            continue
        table = manifests.parsed[name].table
        column_names = _list_unassigned_columns(manifests, name)
        try:
            candidates.append(find_label_columns(table, column_names, manifests.options))
        except InputError as error:
            errors.append(error)
    return candidates, errors


def _list_unassigned_columns(manifests: ManifestSet, name: str) -> list[str]:
    manifest = manifests.parsed[name]
    assigned_columns = (manifest.image_column, manifest.split_column)
    return list_label_candidates(manifest.table, assigned_columns, manifests.options)


def _adapt_label_columns(
    manifests: ManifestSet, name: str, label_columns: LabelColumns
) -> LabelColumns | None:
    """Return `label_columns` for one split's table, which may lack a class or have extra ones."""
    table = manifests.parsed[name].table
    matched_columns = set(map(table.find_column, label_columns.names))
    if not any(matched_columns):
        return None
    if not label_columns.are_indicators or manifests.options.label_column:
        return label_columns
    extra_columns = [
        column
        for column in _list_unassigned_columns(manifests, name)
        if column not in matched_columns and is_indicator_column(table.columns[column])
    ]
    return replace(label_columns, names=label_columns.names + extra_columns)


def _is_label_file(manifests: ManifestSet, name: str) -> bool:
    has_label_name = extract_words(posixpath.basename(name)) & LABEL_FILE_WORDS
    return bool(has_label_name) and _has_majority_coverage(manifests, [name])


def _has_majority_coverage(manifests: ManifestSet, names: list[str]) -> bool:
    """Return True if the tables label most images in their directories, including train images."""
    files = manifests.files
    labeled_images = {image for name in names for image in manifests.parsed[name].images}
    directories = set(map(posixpath.dirname, labeled_images))
    image_count = sum(posixpath.dirname(image) in directories for image in files.images)
    splits = set(map(files.infer_split, directories))
    return 2 * len(labeled_images) > image_count and not splits <= {"val", "test"}
