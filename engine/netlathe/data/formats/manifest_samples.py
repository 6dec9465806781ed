"""Convert the selected manifests' rows to samples."""

from dataclasses import replace

from netlathe.data.file_names import find_split_in_path, has_usable_splits, parse_split_name
from netlathe.data.formats.manifest_selection import ManifestSelection
from netlathe.data.formats.manifests import Manifest, ManifestSet
from netlathe.data.formats.table_labels import RowLabels, read_labels
from netlathe.data.formats.table_samples import (
    build_labeled_samples,
    concatenate_tables,
    read_groups,
)
from netlathe.data.samples import SampleList, SampleRecord, check_skipped_files, format_count_note
from netlathe.errors import InputError
from netlathe.report import SplitName


def read_manifest_samples(manifest_set: ManifestSet, selection: ManifestSelection) -> SampleList:
    """Return the samples that the manifests in `selection` list, in row order."""
    files = manifest_set.files
    options = manifest_set.options
    manifests = [manifest_set.parsed[name] for name in selection]
    images = [image for manifest in manifests for image in manifest.images]
    missing_images = [entry for manifest in manifests for entry in manifest.missing_images]
    hint = "pass a directory that contains both the manifest and all its images"
    row_count = len(images) + len(missing_images)
    check_skipped_files(missing_images, row_count, "listed images are missing", hint)

    tables = [manifest.table for manifest in manifests]
    column_names = dict.fromkeys(name for columns in selection.values() for name in columns.names)
    label_columns = replace(next(iter(selection.values())), names=list(column_names))
    table = concatenate_tables(tables, label_columns.names)
    labels = read_labels(table, label_columns, options.annotation_kind)
    splits = _resolve_row_splits(manifests, labels, files.common_prefix)
    groups = read_groups(tables, options.group_by)
    samples = [
        SampleRecord(files.file_root, image, files.get_display_name(image), (), split, group)
        for image, split, group in zip(images, splits, groups, strict=True)
    ]
    _check_no_overlap(manifests)
    sample_list = build_labeled_samples(samples, labels, table, label_columns, options)

    listed_images = set(images)
    unlisted_names = [
        files.get_display_name(image) for image in files.images if image not in listed_images
    ]
    notes = format_count_note(
        unlisted_names, "images", "are labeled in no manifest, and are not used"
    )
    notes += manifest_set.describe_unused_tables(used_names=selection)
    return replace(
        sample_list, notes=sample_list.notes + notes, left_out=missing_images + sample_list.left_out
    )


def _resolve_row_splits(
    manifests: list[Manifest], labels: RowLabels, common_prefix: str
) -> list[SplitName]:
    """Return each row's split: by a column, else by the table's name, else by the image's path."""
    explicit_splits = [split for manifest in manifests for split in manifest.splits]
    if any(explicit_splits):
        return [split or "train" for split in explicit_splits]
    paths = (
        image.removeprefix(common_prefix) for manifest in manifests for image in manifest.images
    )
    directories = [
        [part for part in path.split("/")[:-1] if part not in (row_labels or ())]
        for path, row_labels in zip(paths, labels.rows, strict=True)
    ]
    use_aliases = any(parse_split_name(part) == "train" for parts in directories for part in parts)
    splits = [find_split_in_path(parts, use_aliases) or "train" for parts in directories]
    return splits if has_usable_splits(set(splits)) else ["train"] * len(splits)


def _check_no_overlap(manifests: list[Manifest]) -> None:
    """Raise InputError if two tables label the same image in the same split."""
    table_by_row: dict[tuple[str, SplitName | None], str] = {}
    for manifest in manifests:
        name = manifest.table.name
        for row in zip(manifest.images, manifest.splits, strict=True):
            if (other_name := table_by_row.setdefault(row, name)) != name:
                raise InputError(
                    f"{other_name} and {name} label the same images: pass one of the two files as "
                    "the dataset, or remove the other"
                )
