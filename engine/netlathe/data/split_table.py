"""Write and read `splits.csv`: the split of each image that a job uses."""

import csv
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from netlathe.data.files import escape_filename
from netlathe.data.samples import SampleRecord
from netlathe.report import SplitName

COLUMN_NAMES = ("file", "dataset", "split")
DIGEST_PREFIX_BYTES = 6


class ImageId(NamedTuple):
    """The first two columns of `splits.csv`."""

    file: str
    dataset: str  # the job field that gave the image


SplitTable = list[tuple[ImageId, SplitName]]


def make_image_ids(
    samples: Sequence[SampleRecord], digests: Mapping[int, bytes], dataset_row_count: int
) -> dict[int, ImageId]:
    """Return the id of each row in `digests`. Rows from `dataset_row_count` on are the holdout's.

    A name that several rows have, as is possible in parquet files, ends with the pixels' hash.
    """
    ids = {}
    for row in digests:
        dataset = "dataset" if row < dataset_row_count else "holdout_dataset"
        ids[row] = ImageId(_format_file_cell(samples[row]), dataset)
    id_counts = Counter(ids.values())
    for row, (file, dataset) in ids.items():
        if id_counts[ids[row]] > 1:
            ids[row] = ImageId(f"{file}#{digests[row][:DIGEST_PREFIX_BYTES].hex()}", dataset)
    return ids


def write_split_table(
    path: Path, image_ids: Mapping[int, ImageId], rows_by_split: Mapping[SplitName, list[int]]
) -> None:
    """Write one line for each row of each split."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMN_NAMES)
        for split, rows in rows_by_split.items():
            writer.writerows([*image_ids[row], split] for row in rows)


def read_split_table(path: Path) -> SplitTable:
    """Return the lines of a `splits.csv`. Raise ValueError or csv.Error if it is malformed."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        _header, *lines = csv.reader(file)
    table = [(ImageId(name, dataset), split) for name, dataset, split in lines]
    return TypeAdapter(SplitTable).validate_python(table)


def _format_file_cell(sample: SampleRecord) -> str:
    # `name` lacks the wrapper directories of a file. For a row of a table or a named dataset,
    # `file` is only a temporary copy.
    path = escape_filename(sample.file)
    cell = (
        path if f"/{path}".endswith(f"/{sample.name}") and not path.startswith("/") else sample.name
    )
    # A spreadsheet evaluates a cell that starts with one of these. The path stays equivalent.
    return f"./{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
