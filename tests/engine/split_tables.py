import csv
from pathlib import Path

from netlathe.output.layout import SPLITS_CSV


def read_splits(decoded_dataset, dataset="dataset"):
    """Return the split of each file of one dataset, from a DecodedDataset's splits.csv."""
    path = Path(decoded_dataset.pixels.filename).with_name(SPLITS_CSV)
    with path.open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["dataset"] == dataset]
    return {row["file"]: row["split"] for row in rows}
