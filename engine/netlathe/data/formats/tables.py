"""Parse CSV, TSV and JSON Lines tables, including spreadsheet exports."""

import csv
import os
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from io import TextIOWrapper
from itertools import islice
from typing import TextIO

from pydantic_core import from_json

from netlathe.data.files import IMAGE_SUFFIXES, JSON_LINES_SUFFIXES, DatasetFiles
from netlathe.errors import InputError

Cell = str | tuple[str, ...]
_NumberedRow = tuple[int, list[Cell]]  # the line number, and the cells
_ImagePredicate = Callable[[str], object]  # truthy if the text names one of the dataset's images

MAX_TABLE_BYTES = 2**29
MAX_CELL_COUNT = 2**28
SAMPLE_ROW_COUNT = 200  # the first rows, from which the delimiter and column roles are inferred
HEADER_SEARCH_ROW_COUNT = 20
REPLACEMENT_CHARACTER = "\ufffd"  # replaces bytes that are not UTF-8
IMAGE_COLUMN_PATTERN = re.compile(
    r"(?=.)(image|img|photo|picture)?s?(file|path)?s?(name|path|id)?s?"
)
LABEL_COLUMN_PATTERNS = [  # in order of precedence
    re.compile(r"labels?|finelabel"),
    re.compile(r"(class|category|label)(names?)?|classes|categories|tags?|targets?"),
    re.compile(r".*(label|class|category)(e?s|ids?|index|idx)?|species|breed|diagnosis|dx|genres?"),
]
_MISSING_VALUES = {"NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"}


class NotAManifestError(InputError):
    """The table does not name the dataset's images."""


class TableLimitError(InputError):
    """The table is too large to read. No other labels may be used instead."""


def normalize_column_name(name: str) -> str:
    """Return the form in which column names are compared: `File name` equals `file_name`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def parse_cell(value: object) -> Cell:
    """Return a scalar as stripped text, and a list or a {label: 0 or 1} mapping as a tuple."""
    if isinstance(value, dict):
        return tuple(str(parse_cell(name)) for name, indicator in value.items() if indicator == 1)
    if isinstance(value, list):
        return tuple(text for text in map(parse_cell, value) if text and isinstance(text, str))
    text = "" if value is None else unicodedata.normalize("NFC", str(value)).strip(" \t\r\n\0\xa0")
    if text.endswith(".0") and text[:-2].lstrip("-").isdigit():  # pandas writes integers as floats
        text = text[:-2]
    return "" if text in _MISSING_VALUES else sys.intern(text)


@dataclass(frozen=True)
class Table:
    """Cells by column name, with each row's line number in the file."""

    name: str
    columns: dict[str, list[Cell]]
    line_numbers: Sequence[int]

    def __len__(self) -> int:
        return len(self.line_numbers)

    def format_location(self, row: int) -> str:
        """Return the file name and line number of `row`, for an error message."""
        return f"{self.name}, line {self.line_numbers[row]}"

    def find_column(self, name: str) -> str | None:
        """Return the column name that equals `name`, exactly or else after normalization."""
        if name in self.columns:
            return name
        key = normalize_column_name(name)
        return next((other for other in self.columns if normalize_column_name(other) == key), None)

    def count_filled_cells(self, row: int) -> int:
        """Return the number of non-empty cells in `row`."""
        return sum(bool(cells[row]) for cells in self.columns.values())

    def select_rows(self, rows: list[int]) -> "Table":
        """Return a table with only `rows`."""
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return Table(self.name, columns, [self.line_numbers[row] for row in rows])


def read_table(files: DatasetFiles, filename: str, is_image: _ImagePredicate) -> Table:
    """Return the table. Raise NotAManifestError early if its first rows name no image."""
    name = files.get_display_name(filename)
    with files.open_file(filename) as binary_file:
        if binary_file.seek(0, os.SEEK_END) > MAX_TABLE_BYTES:
            raise TableLimitError(
                f"{name} exceeds the manifest limit of {MAX_TABLE_BYTES:,} bytes: keep only its "
                "image, label and split columns, or remove it from the dataset"
            )
        with TextIOWrapper(binary_file, encoding="utf-8-sig", errors="replace") as file:
            if filename.lower().endswith(JSON_LINES_SUFFIXES):
                return _parse_json_lines(file, name, is_image)
            return _parse_delimited_text(file, name, is_image)


def _check_names_images(rows: list[list[Cell]], name: str, is_image: _ImagePredicate) -> None:
    texts = [cell for row in rows for cell in row if isinstance(cell, str)]
    if any(map(is_image, texts)):
        return
    if any(REPLACEMENT_CHARACTER in text for text in texts):
        is_utf16_manifest = any(is_image(text.replace("\0", "")) for text in texts)
        error_type = InputError if is_utf16_manifest else NotAManifestError
        raise error_type(f"{name} is not UTF-8 text: save it as UTF-8")
    if len(rows) < 2:
        raise NotAManifestError(f"{name} has no rows: add a row per image")
    raise NotAManifestError(
        f"no column of {name} names an image in the dataset (a row is {str(rows[-1])[:200]}): "
        "list each image's file name, and pass a directory that contains both the manifest and "
        "the images"
    )


def _build_table(name: str, header: list[str], rows: Iterable[_NumberedRow]) -> Table:
    columns: list[list[Cell]] = [[] for _ in header]
    line_numbers = []
    for line_number, row in rows:
        if any(row[len(header) :]):
            raise InputError(
                f"{name}, line {line_number}, has more cells than the {len(header)} columns: "
                "quote any cell that contains the delimiter"
            )
        for column, cell in zip(columns, row + [""] * len(header), strict=False):
            column.append(cell)
        line_numbers.append(line_number)
        if len(line_numbers) * len(header) > MAX_CELL_COUNT:
            raise TableLimitError(
                f"{name} exceeds the limit of {MAX_CELL_COUNT:,} cells: use fewer rows or columns"
            )
    column_names = [text or f"column {number}" for number, text in enumerate(header, 1)]
    if duplicates := [text for text, count in Counter(column_names).items() if count > 1]:
        raise InputError(f"{name} has two columns named {duplicates[0]!r}: rename or remove one")
    return Table(name, dict(zip(column_names, columns, strict=True)), line_numbers)


def _parse_json_lines(file: TextIO, name: str, is_image: _ImagePredicate) -> Table:
    first_records = islice(_iterate_json_records(file, name), SAMPLE_ROW_COUNT)
    first_rows = [list(map(parse_cell, record.values())) for _, record in first_records]
    _check_names_images(first_rows, name, is_image)
    keys = dict.fromkeys(key for _, record in _iterate_json_records(file, name) for key in record)
    rows = (
        (line_number, [parse_cell(record.get(key)) for key in keys])
        for line_number, record in _iterate_json_records(file, name)
    )
    return _build_table(name, [str(parse_cell(key)) for key in keys], rows)


def _iterate_json_records(file: TextIO, name: str) -> Iterator[tuple[int, dict[str, object]]]:
    file.seek(0)
    for line_number, line in enumerate(file, 1):
        record = None
        with suppress(ValueError):
            record = from_json(line.strip() or "{}")
        if not isinstance(record, dict):
            error_type = InputError if line_number > 1 else NotAManifestError
            raise error_type(
                f"{name}, line {line_number}, is not a JSON object ({line[:60]!r}): "
                "write one complete object per line, in UTF-8"
            )
        if record:
            yield line_number, record


def _parse_delimited_text(file: TextIO, name: str, is_image: _ImagePredicate) -> Table:
    delimiter = max("\t,;", key=partial(_score_delimiter, file, name))
    first_rows = _read_first_rows(file, name, delimiter)
    _check_names_images(first_rows, name, is_image)
    start, header = _find_header([list(map(str, row)) for row in first_rows], is_image)
    body = islice(_iterate_csv_rows(file, name, delimiter, strict=True), start, None)
    return _build_table(name, header, ((number, row) for number, row in body if row != header))


def _iterate_csv_rows(
    file: TextIO, name: str, delimiter: str, strict: bool = False
) -> Iterator[_NumberedRow]:
    """Yield the non-empty rows. A syntax error raises InputError only if `strict`."""
    file.seek(0)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line_number = 1
    try:
        for row in reader:
            if any(cells := list(map(parse_cell, row))):
                yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(f"{name}, line {line_number}: {error}: check its quotes") from None


def _read_first_rows(file: TextIO, name: str, delimiter: str) -> list[list[Cell]]:
    return [row for _, row in islice(_iterate_csv_rows(file, name, delimiter), SAMPLE_ROW_COUNT)]


def _score_delimiter(file: TextIO, name: str, delimiter: str) -> int:
    """Return the number of rows with the most common cell count.

    A separator within the label cells scores lower, because it does not split the header.
    """
    cell_counts = Counter(len(row) for row in _read_first_rows(file, name, delimiter))
    return max((count for length, count in cell_counts.items() if length > 1), default=0)


def _find_header(rows: list[list[str]], is_image: _ImagePredicate) -> tuple[int, list[str]]:
    """Return the index of the first data row, and the header, which is blank if there is none.

    Title rows may precede the header.
    """
    known_patterns = [IMAGE_COLUMN_PATTERN, *LABEL_COLUMN_PATTERNS[:2]]

    def count_known_names(index: int) -> int:
        names = map(normalize_column_name, rows[index])
        return sum(any(pattern.fullmatch(name) for pattern in known_patterns) for name in names)

    def count_cells(index: int) -> int:
        return sum(map(bool, rows[index]))

    filename_rows = [
        index
        for index, row in enumerate(rows)
        if any(text.lower().endswith(IMAGE_SUFFIXES) for text in row)
    ]
    if filename_rows:
        first_data_row = filename_rows[0]
        search_end = first_data_row
    else:
        first_data_row = next(index for index, row in enumerate(rows) if any(map(is_image, row)))
        search_end = len(rows)
    if candidates := range(min(search_end, HEADER_SEARCH_ROW_COUNT)):
        best = max(candidates, key=lambda index: (count_known_names(index), count_cells(index)))
        is_full_width = count_cells(best) >= count_cells(max(first_data_row - 1, best)) - 1
        if count_known_names(best) and is_full_width:
            return best + 1, rows[best]
    if first_data_row and count_cells(first_data_row - 1) > 1:
        return first_data_row, rows[first_data_row - 1]
    return first_data_row, [""] * max(map(len, rows[first_data_row:]))
