"""Parse each row's labels, from 0/1 indicator columns or from cells with one or more labels."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass

from netlathe.data.annotation_kind import AnnotationKind
from netlathe.data.formats.table_columns import (
    BOOLEAN_VALUES,
    FALSE_VALUES,
    TRUE_VALUES,
    LabelColumns,
    normalize_indicator,
)
from netlathe.data.formats.tables import (
    REPLACEMENT_CHARACTER,
    Cell,
    Table,
    normalize_column_name,
    parse_cell,
)
from netlathe.data.name_lists import format_name_list
from netlathe.errors import InputError

_LIST_ELEMENT = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,'"][^,'"]*)""")
_INTEGER = re.compile(r"-?[0-9]{1,18}")


@dataclass(frozen=True)
class RowLabels:
    """The labels of each row of a table."""

    rows: list[tuple[str, ...] | None]  # None is an unlabeled row; () is a row of no class
    declared_labels: list[str] | None = None  # all labels, if the table defines their order
    notes: tuple[str, ...] = ()


def read_labels(
    table: Table, columns: LabelColumns, requested_kind: AnnotationKind | None
) -> RowLabels:
    """Return the labels in `columns`. `requested_kind` decides cells that may be lists."""
    if columns.are_indicators:
        return _read_indicator_columns(table, columns.names)
    label_maps = [_parse_label_column(table, name, requested_kind) for name in columns.names]
    is_multilabel = (
        requested_kind is AnnotationKind.LABEL_SET
        or len(label_maps) > 1
        or any(len(labels) > 1 for labels in label_maps[0].values())
    )
    rows: list[tuple[str, ...] | None] = []
    for cells in zip(*(table.columns[name] for name in columns.names), strict=True):
        row_labels: set[str] = set()
        for label_map, cell in zip(label_maps, cells, strict=True):
            row_labels.update(label_map[cell])
        # Among single labels, an empty cell means that the image is unlabeled.
        rows.append(tuple(sorted(row_labels)) if is_multilabel or cells[0] != "" else None)
    all_labels = {
        label for label_map in label_maps for labels in label_map.values() for label in labels
    }
    check_label_spelling(table.name, all_labels)
    return RowLabels(rows)


def sort_labels(labels: set[str]) -> list[str]:
    """Return `labels` sorted, numerically if all are integers, so that output 2 is class 2."""
    sorted_labels = sorted(labels)
    if all(map(_INTEGER.fullmatch, labels)):
        sorted_labels.sort(key=int)
    return sorted_labels


def check_label_spelling(source_name: str, labels: set[str]) -> None:
    """Raise InputError if a label is not UTF-8, or two differ only in case or a final period."""
    labels_by_key: dict[str, str] = {}
    for label in sorted(labels):
        if REPLACEMENT_CHARACTER in label:
            raise InputError(
                f"{source_name} is not UTF-8 text, as {label!r} shows: save it as UTF-8"
            )
        key = unicodedata.normalize("NFKC", label).casefold().removesuffix(".")
        # An uppercase and a lowercase letter may be different classes.
        if len(label) > 1 and labels_by_key.setdefault(key, label) != label:
            raise InputError(
                f"{source_name} has the labels {labels_by_key[key]!r} and {label!r}: "
                "spell them identically if they are one class, or else rename one"
            )


def _read_indicator_columns(table: Table, column_names: list[str]) -> RowLabels:
    rows: list[tuple[str, ...]] = [()] * len(table)
    incomplete_columns = []
    for name in sorted(column_names):
        cells = table.columns[name]
        indicators = {cell: normalize_indicator(cell) for cell in dict.fromkeys(cells)}
        for cell, indicator in indicators.items():
            # In a column that also has 0, some datasets use -1 for "uncertain".
            is_uncertain = indicator == "-1" and "0" in indicators.values()
            if indicator not in BOOLEAN_VALUES or is_uncertain:
                raise InputError(
                    f"{table.name}: {cell!r} in the column {name!r} is not 0 or 1: correct it, "
                    "or list the label columns in label_column"
                )
        if "" in indicators and len(FALSE_VALUES.intersection(indicators.values())) > 1:
            incomplete_columns.append(name)
        for row, cell in enumerate(cells):
            if indicators[cell] in TRUE_VALUES:
                rows[row] += (name,)
    check_label_spelling(table.name, set(column_names))
    note = f"Empty cells are read as 0 in the columns {format_name_list(incomplete_columns)}."
    return RowLabels(list(rows), column_names, (note,) if incomplete_columns else ())


def _parse_label_column(
    table: Table, column_name: str, requested_kind: AnnotationKind | None
) -> dict[Cell, tuple[str, ...]]:
    """Return the labels of each distinct cell in the column."""
    cells = dict.fromkeys(table.columns[column_name])
    texts = [cell for cell in cells if cell and isinstance(cell, str)]
    label_map: dict[Cell, tuple[str, ...]] = {
        cell: cell for cell in cells if isinstance(cell, tuple)
    }
    if all(text[0] + text[-1] in ("[]", "()", "{}") for text in texts):  # as pandas writes lists
        label_map |= {text: _parse_list_literal(text) for text in texts}
    elif not label_map and (
        separator := _detect_separator(table, column_name, texts, requested_kind)
    ):
        label_map |= {text: _split_labels(text, separator) for text in texts}
    else:
        label_map |= {text: (text,) for text in texts}
    if _are_multi_hot_vectors(list(label_map.values())):
        label_map = {
            cell: tuple(str(index) for index, value in enumerate(vector) if value == "1")
            for cell, vector in label_map.items()
        }
    return label_map | {"": ()}


def _are_multi_hot_vectors(lists: list[tuple[str, ...]]) -> bool:
    lengths = set(map(len, lists))
    if len(lengths) != 1 or max(lengths) < 2:
        return False
    return all(set(values) <= {"0", "1"} for values in lists)


def _split_labels(text: str, separator: str) -> tuple[str, ...]:
    parts = text.split(separator.strip() or None)  # a space matches any whitespace
    return tuple(filter(None, (str(parse_cell(part)) for part in parts)))


def _parse_list_literal(text: str) -> tuple[str, ...]:
    content = text[1:-1]
    if re.fullmatch(r"[\d\s.]*", content):  # as NumPy prints an array
        return tuple(number.removesuffix(".") for number in _split_labels(content, " "))
    elements = ("".join(groups) for groups in _LIST_ELEMENT.findall(content))
    return tuple(filter(None, (str(parse_cell(element)) for element in elements)))


def _detect_separator(
    table: Table, column_name: str, texts: list[str], requested_kind: AnnotationKind | None
) -> str | None:
    """Return the separator between a cell's labels, or None if each cell is one label.

    `sea sunset` is two labels and `red fox` is one, by whether the parts also occur separately.
    """
    for separator in "|;, ":
        split_texts = [_split_labels(text, separator) for text in texts]
        compounds = [parts for parts in split_texts if len(parts) > 1]
        if not compounds:
            continue
        part_counts = Counter(part for parts in split_texts for part in set(parts))
        standalone_parts = {parts[0] for parts in split_texts if len(parts) == 1}
        overlapping_count = sum(any(part_counts[part] > 1 for part in parts) for parts in compounds)
        decomposable_count = sum(set(parts) <= standalone_parts for parts in compounds)
        is_mostly_overlapping = 2 * overlapping_count > len(compounds)
        if separator == " ":
            is_tag_column = is_mostly_overlapping and normalize_column_name(column_name) == "tags"
            is_certain = 2 * decomposable_count > len(compounds) or is_tag_column
            is_possible = len(texts) > len(part_counts) or 10 * decomposable_count > len(compounds)
        else:
            has_varying_length = len(set(map(len, split_texts))) > 1
            is_certain = is_mostly_overlapping and (separator != "," or has_varying_length)
            is_possible = is_mostly_overlapping or separator != ","
        if is_certain or all(map(_INTEGER.fullmatch, part_counts)):
            return separator
        if requested_kind is AnnotationKind.LABEL_SET and (is_possible or is_mostly_overlapping):
            return separator
        if is_possible and requested_kind is None:
            raise InputError(
                f"{table.name}: {separator.join(compounds[0])!r} in the column {column_name!r} may "
                "be one label or several: set task to classification or multilabel"
            )
    return None
