"""Identify a table's image, label and split columns."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

from netlathe.data.file_names import parse_split_name
from netlathe.data.files import IMAGE_SUFFIXES
from netlathe.data.formats.tables import (
    IMAGE_COLUMN_PATTERN,
    LABEL_COLUMN_PATTERNS,
    SAMPLE_ROW_COUNT,
    Cell,
    Table,
    normalize_column_name,
)
from netlathe.data.name_lists import format_name_list
from netlathe.data.samples import DatasetOptions
from netlathe.errors import InputError
from netlathe.report import SplitName

TRUE_VALUES = {"1", "true", "yes", "y", "x", "✓"}
FALSE_VALUES = {"0", "-1", "false", "no", "n", ""}
BOOLEAN_VALUES = TRUE_VALUES | FALSE_VALUES
_SPLIT_COLUMN_NAMES = ("split", "subset", "partition")
_POSSIBLE_SPLIT_COLUMN_PATTERN = re.compile(r".*split|(data)?set|usage|phase|stage|mode|k?fold")
_NON_LABEL_COLUMN_PATTERN = re.compile(r"(k?fold|id|index|unnamed|(image)?(width|height))\d*")


@dataclass(frozen=True)
class LabelColumns:
    """The columns of a table that contain its labels."""

    names: list[str]
    are_indicators: bool = False  # one 0/1 column per class
    is_certain: bool = True  # False if it was selected only as the last remaining column


def find_image_column(table: Table, resolve_path: Callable[[str], list[str]]) -> str | None:
    """Return the column that names the images, if any.

    If the images are numbered, a column of row numbers or class indices matches them too, so file
    extensions and the column's name take precedence over the number of matches.
    """

    def score_column(name: str) -> tuple[bool, bool, bool, bool, int]:
        texts = [cell for cell in table.columns[name][:SAMPLE_ROW_COUNT] if isinstance(cell, str)]
        matching_texts = {text for text in texts if resolve_path(text)}
        has_extension = any(text.lower().endswith(IMAGE_SUFFIXES) for text in matching_texts)
        name_match = IMAGE_COLUMN_PATTERN.fullmatch(normalize_column_name(name))
        has_specific_name = bool(name_match and any(name_match.groups()[:2]))  # not just `id`
        return (
            bool(matching_texts),
            has_extension,
            has_specific_name,
            bool(name_match),
            len(matching_texts),
        )

    best_column = max(table.columns, key=score_column)
    has_matches, *_ = score_column(best_column)
    return best_column if has_matches else None


def read_split_column(table: Table) -> tuple[str | None, list[SplitName | None]]:
    """Return the name of the split column, if there is one, and each row's split."""
    for name, cells in table.columns.items():
        key = normalize_column_name(name)
        if key in ("isvalid", "isval"):  # fastai's convention
            return name, [
                "val" if normalize_indicator(cell) in TRUE_VALUES else "train" for cell in cells
            ]
        has_split_name = key in _SPLIT_COLUMN_NAMES
        if not has_split_name and not _POSSIBLE_SPLIT_COLUMN_PATTERN.fullmatch(key):
            continue
        splits = {cell: parse_split_name(str(cell)) for cell in set(cells) if cell}
        # A column `stage` with `dev`, `test` and `prod` is not a split column.
        use_aliases = "train" in splits.values()
        named_splits = {parse_split_name(str(cell), use_aliases) for cell in splits} - {None}
        if not has_split_name and len(named_splits) < 2:
            continue
        for row, cell in enumerate(cells):
            if cell and not splits[cell]:
                raise InputError(
                    f"{table.format_location(row)}: {cell!r} in the column {name!r} is not a "
                    "split: write train, val or test, or rename the column"
                )
        return name, [splits.get(cell) for cell in cells]
    return None, [None] * len(table)


def normalize_indicator(cell: Cell) -> str:
    """Return the cell as `BOOLEAN_VALUES` spells it: 1 may be written as 1,00 or 1.0e+00."""
    return re.sub(r"(?<=[01])([.,]0+)?(e[+-]0+)?$", "", str(cell).lower())


def is_indicator_column(cells: list[Cell]) -> bool:
    """Return True if most cells are boolean, so that a typo is an error and drops no class."""
    counts = Counter(filter(None, cells))
    boolean_count = sum(
        count for cell, count in counts.items() if normalize_indicator(cell) in BOOLEAN_VALUES
    )
    return 2 * boolean_count > counts.total()


def list_label_candidates(
    table: Table, assigned_columns: Collection[str | None], options: DatasetOptions
) -> list[str]:
    """Return the columns other than `assigned_columns`, `group_by`, and IDs or image sizes."""
    group_column = table.find_column(options.group_by) if options.group_by else None
    return [
        name
        for name in table.columns
        if name not in (*assigned_columns, group_column)
        and not _NON_LABEL_COLUMN_PATTERN.fullmatch(normalize_column_name(name))
    ]


def find_label_columns(
    table: Table, candidates: list[str], options: DatasetOptions
) -> LabelColumns:
    """Return `options.label_column`, or else infer the label columns among `candidates`."""
    if options.label_column:
        return _find_requested_columns(table, options.label_column)
    indicator_columns = [name for name in candidates if is_indicator_column(table.columns[name])]
    for pattern in LABEL_COLUMN_PATTERNS:
        matches = [name for name in candidates if pattern.fullmatch(normalize_column_name(name))]
        if pattern is LABEL_COLUMN_PATTERNS[-1] and len(indicator_columns) > 1:
            matches = [name for name in matches if name not in indicator_columns]
        if len(matches) == 1:
            return LabelColumns(matches)
        if matches:
            raise _make_label_column_error(table, matches)
    if len(indicator_columns) > 1:
        return LabelColumns(indicator_columns, are_indicators=True)
    categorical_columns = [
        name for name in candidates if 1 < len(set(table.columns[name])) < len(table)
    ]
    remaining_columns = categorical_columns or candidates
    if len(remaining_columns) == 1:
        return LabelColumns(remaining_columns, is_certain=False)
    raise _make_label_column_error(table, remaining_columns)


def _find_requested_columns(table: Table, requested_names: tuple[str, ...]) -> LabelColumns:
    names = []
    for requested_name in requested_names:
        if (name := table.find_column(requested_name)) is None:
            raise InputError(
                f"label_column is {requested_name!r}, which {table.name} does not have: "
                f"its columns are {format_name_list(table.columns)}"
            )
        names.append(name)
    are_indicators = len(names) > 1 and any(
        is_indicator_column(table.columns[name]) for name in names
    )
    return LabelColumns(list(dict.fromkeys(names)), are_indicators)


def _make_label_column_error(table: Table, candidates: list[str]) -> InputError:
    if not candidates:
        return InputError(f"{table.name} has no label column: add one named label")
    return InputError(
        f"it is unclear which column of {table.name} holds the labels, among "
        f"{format_name_list(candidates)}: set label_column, or name it label"
    )
