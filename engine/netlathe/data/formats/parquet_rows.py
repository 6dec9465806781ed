"""Extract the images of parquet files, and convert their other columns to labels and splits."""

from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from netlathe.data.file_names import find_split_in_path, has_usable_splits, parse_split_name
from netlathe.data.files import SubsetFiles, escape_filename, get_directory_prefix
from netlathe.data.formats.geometry import check_no_geometry_columns
from netlathe.data.formats.parquet_schema import (
    check_no_geometry,
    find_image_column,
    open_parquet,
    read_class_names,
)
from netlathe.data.formats.table_columns import (
    LabelColumns,
    find_label_columns,
    list_label_candidates,
    read_split_column,
)
from netlathe.data.formats.table_labels import RowLabels, read_labels
from netlathe.data.formats.table_samples import (
    build_labeled_samples,
    concatenate_tables,
    read_groups,
)
from netlathe.data.formats.tables import Cell, Table, parse_cell
from netlathe.data.groups import apply_group_by
from netlathe.data.name_lists import format_name_list
from netlathe.data.samples import (
    DatasetOptions,
    FileRoot,
    SampleList,
    SampleRecord,
    check_image_count,
)
from netlathe.errors import InputError
from netlathe.report import SplitName

BATCH_SIZE = 64
_UNLABELED_VALUES = {"", "-1"}

_ClassNames = dict[str, list[str]]  # by the name of a ClassLabel column


def read_parquet_samples(
    root: FileRoot, subset_files: SubsetFiles, scratch_directory: Path, options: DatasetOptions
) -> SampleList:
    """Return the samples, whose images are written to `scratch_directory` without decoding."""
    prefix = get_directory_prefix(list(subset_files))
    file_splits = _resolve_file_splits(subset_files, prefix)
    extractor = _ImageExtractor(options.limits.unpacked_bytes)
    class_names: _ClassNames = {}
    tables = []
    samples: list[SampleRecord] = []
    for file_index, (name, file_split) in enumerate(file_splits.items()):
        # An upload is stored under its hash.
        display_name = (
            escape_filename(name.removeprefix(prefix)) if "." in name else "the parquet file"
        )
        if not options.label_column:
            check_no_geometry(root / name, display_name)
        with open_parquet(root / name) as file:
            check_image_count(len(samples) + file.metadata.num_rows, options.limits)
            directory = scratch_directory / str(file_index)
            table, image_names = extractor.extract_images(file, display_name, directory)
            class_names |= read_class_names(file.schema_arrow)
        if not options.label_column:
            check_no_geometry_columns(table)
        tables.append(table)
        _, row_splits = read_split_column(table)
        for row, image_name in enumerate(image_names):
            split = row_splits[row] or file_split or "train"
            samples.append(
                SampleRecord(scratch_directory, f"{file_index}/{row}", image_name, (), split)
            )
    groups = read_groups(tables, options.group_by)
    samples = [replace(sample, group=group) for sample, group in zip(samples, groups, strict=True)]

    splits = list(file_splits.values())
    train_table = tables[splits.index("train") if "train" in splits else 0]
    label_columns = _select_label_columns(train_table, class_names, options)
    table = concatenate_tables(tables, label_columns.names)
    if len(label_columns.names) == 1 and (column_name := label_columns.names[0]) in class_names:
        labels = _read_class_label_column(table, column_name, class_names[column_name])
    else:
        labels = read_labels(table, label_columns, options.annotation_kind)
    sample_list = build_labeled_samples(samples, labels, table, label_columns, options)
    if skipped_names := [escape_filename(name) for name in subset_files if name not in file_splits]:
        sample_list.notes.append(
            f"Files of no train, val or test split are not used: {format_name_list(skipped_names)}."
        )
    return apply_group_by(sample_list, options.group_by, list(train_table.columns))


def _resolve_file_splits(subset_files: SubsetFiles, prefix: str) -> dict[str, SplitName | None]:
    """Return the files to read, each with its split, if it has one."""
    splits: dict[str, SplitName | None] = {}
    for name, split_name in subset_files.items():
        if split_name:
            splits[name] = parse_split_name(split_name)
        else:
            splits[name] = find_split_in_path(name.removeprefix(prefix).split("/"))
    if None not in splits.values() and not has_usable_splits(set(splits.values())):
        return dict.fromkeys(splits)
    if "train" in splits.values():
        return {name: split for name, split in splits.items() if split}
    return splits


class _ImageExtractor:
    """Writes the images of parquet files to disk, within one size limit for all files."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._extracted_bytes = 0

    def extract_images(
        self, file: pq.ParquetFile, display_name: str, directory: Path
    ) -> tuple[Table, list[str]]:
        """Return the columns that may hold labels, and a name for each image."""
        schema = file.schema_arrow
        if (image_column := find_image_column(schema)) is None:
            raise InputError(
                f"{display_name} has no image column, only {format_name_list(schema.names)}: "
                "add one"
            )
        columns: dict[str, list[Cell]] = {
            field.name: [] for field in schema if _is_label_type(field.type)
        }
        image_names: list[str] = []
        directory.mkdir(parents=True)
        column_names = [image_column, *columns]
        for batch in file.iter_batches(BATCH_SIZE, columns=column_names, use_threads=False):
            self._extracted_bytes += batch.nbytes
            if self._extracted_bytes > self._max_bytes:
                raise InputError(
                    f"the parquet files unpack to more than the limit of {self._max_bytes:,} "
                    "bytes: use fewer or smaller images"
                )
            for value in batch[image_column].to_pylist():
                image = value if isinstance(value, dict) else {"bytes": value}
                row = len(image_names)
                # `path` is only a name, and is never opened. Decoding skips an empty image.
                (directory / str(row)).write_bytes(image["bytes"] or b"")
                image_names.append(str(image.get("path") or f"{display_name}, row {row + 1}"))
            for name, cells in columns.items():
                cells += map(parse_cell, batch[name].to_pylist())
        return Table(display_name, columns, range(1, len(image_names) + 1)), image_names


def _is_label_type(data_type: pa.DataType) -> bool:
    """Return True for scalars, and for lists of text or integers: not embeddings or boxes."""
    if pa.types.is_floating(data_type):
        return True
    data_type = getattr(data_type, "value_type", data_type)
    is_text = data_type in (pa.string(), pa.large_string())
    return is_text or pa.types.is_integer(data_type) or pa.types.is_boolean(data_type)


def _select_label_columns(
    table: Table, class_names: _ClassNames, options: DatasetOptions
) -> LabelColumns:
    split_column, _ = read_split_column(table)
    candidates = list_label_candidates(table, [split_column], options)
    class_label_columns = [name for name in candidates if name in class_names]
    return find_label_columns(table, class_label_columns or candidates, options)


def _read_class_label_column(table: Table, column_name: str, class_names: list[str]) -> RowLabels:
    labels_by_index = {}
    seen_names = set()
    for index, name in enumerate(class_names):
        # ImageNet has two classes named "crane".
        labels_by_index[str(index)] = f"{name} ({index})" if name in seen_names else name
        seen_names.add(name)
    rows: list[tuple[str, ...] | None] = []
    for cell in table.columns[column_name]:
        indices = {cell} if isinstance(cell, str) else set(cell)
        if unknown_indices := indices - labels_by_index.keys() - _UNLABELED_VALUES:
            raise InputError(
                f"{table.name}: the column {column_name!r} has the class {min(unknown_indices)}, "
                f"but only {len(labels_by_index)} names: export the file again"
            )
        if indices & _UNLABELED_VALUES:
            rows.append(None)
        else:
            rows.append(tuple(sorted(labels_by_index[index] for index in indices)))
    return RowLabels(rows, list(labels_by_index.values()))
