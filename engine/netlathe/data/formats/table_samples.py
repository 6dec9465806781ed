"""Convert labeled rows, of manifests or of parquet files, to a sample list."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from netlathe.data.annotation_kind import AnnotationKind
from netlathe.data.formats.table_columns import LabelColumns
from netlathe.data.formats.table_labels import RowLabels, sort_labels
from netlathe.data.formats.tables import Cell, Table
from netlathe.data.name_lists import format_name_list
from netlathe.data.samples import (
    DatasetOptions,
    SampleList,
    SampleRecord,
    exceeds_error_limit,
    format_count_note,
)
from netlathe.errors import InputError
from netlathe.report import LeftOut


def concatenate_tables(tables: Sequence[Table], column_names: Sequence[str]) -> Table:
    """Return `column_names` of all `tables`, with empty cells where a table lacks a column."""
    columns: dict[str, list[Cell]] = {name: [] for name in column_names}
    for table in tables:
        for name, cells in columns.items():
            cells += table.columns.get(table.find_column(name) or "", [""] * len(table))
    table_name = tables[0].name
    if len(tables) > 1:
        table_name += f" (with {len(tables) - 1} more)"
    line_numbers = [number for table in tables for number in table.line_numbers]
    return Table(table_name, columns, line_numbers)


def read_groups(tables: Sequence[Table], group_by: str | None) -> list[str | None]:
    """Return each row's value in the column `group_by`, or None where it has none."""
    if not group_by:
        return [None] * sum(map(len, tables))
    cells = concatenate_tables(tables, [group_by]).columns[group_by]
    return [str(cell).casefold() if cell else None for cell in cells]


def build_labeled_samples(
    samples: list[SampleRecord],
    labels: RowLabels,
    table: Table,
    columns: LabelColumns,
    options: DatasetOptions,
) -> SampleList:
    """Return `samples`, one per row of `table`, with `labels`. Unlabeled rows are dropped."""
    noun = "columns" if len(columns.names) > 1 else "column"
    notes = [f"The labels are from the {noun} {format_name_list(columns.names)} of {table.name}."]
    notes += labels.notes
    rows = list(zip(samples, labels.rows, strict=True))
    # Competition datasets have empty cells or -1 in place of a split's labels.
    labeled_splits = {"train"} | {
        sample.split for sample, row_labels in rows if row_labels and row_labels != ("-1",)
    }
    for split in sorted({sample.split for sample in samples} - labeled_splits):
        notes.append(f"The {split} split has no labels, and is not used.")

    labeled_samples = []
    unlabeled_files = []
    for sample, row_labels in rows:
        if sample.split not in labeled_splits:
            continue
        if row_labels is None:
            unlabeled_files.append(LeftOut(file=sample.name, reason="no label"))
        else:
            labeled_samples.append(replace(sample, labels=row_labels))
    notes += format_count_note(
        [entry.file for entry in unlabeled_files],
        "images",
        "have no label and are not used. If they show none of the classes, set task to multilabel",
    )
    if labeled_samples and _has_train_samples(samples) and not _has_train_samples(labeled_samples):
        raise InputError(f"{table.name} has no labeled image in a train split: add some")

    # A table may have one row per label. If only a few images have several, those are mistakes,
    # which remain separate samples and are later dropped as conflicting duplicates.
    merged_samples = _merge_repeated_images(labeled_samples)
    multilabel_count = sum(len(sample.labels) > 1 for sample in merged_samples)
    is_multilabel = exceeds_error_limit(multilabel_count, len(merged_samples))
    if is_multilabel or options.annotation_kind is AnnotationKind.LABEL_SET:
        labeled_samples = merged_samples
    used_labels = sort_labels({label for sample in labeled_samples for label in sample.labels})
    return SampleList(
        labeled_samples, notes, unlabeled_files, labels.declared_labels or used_labels
    )


def _has_train_samples(samples: list[SampleRecord]) -> bool:
    return any(sample.split == "train" for sample in samples)


def _merge_repeated_images(samples: list[SampleRecord]) -> list[SampleRecord]:
    """Return one sample per image and split, with the union of its rows' labels."""
    samples_by_image: dict[tuple[str, str], list[SampleRecord]] = defaultdict(list)
    for sample in samples:
        samples_by_image[sample.file, sample.split].append(sample)
    merged_samples = []
    for repeats in samples_by_image.values():
        merged = repeats[0]
        if len(repeats) > 1:
            labels = {label for sample in repeats for label in sample.labels}
            merged = replace(merged, labels=tuple(sorted(labels)))
        merged_samples.append(merged)
    return merged_samples
