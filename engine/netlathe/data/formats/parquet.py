"""Parquet files with embedded images, as Hugging Face's `datasets` writes them.

pyarrow is slow to import, so the modules that use it are imported only for parquet files.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from netlathe.data.digests import hash_file, hash_values
from netlathe.data.file_names import parse_split_name
from netlathe.data.files import DatasetFiles, SubsetFiles, get_directory_prefix
from netlathe.data.formats.base import MISSING_ANNOTATION_HINTS, FormatReader
from netlathe.data.formats.dataset_card import CARD_FILENAME, MAX_CARD_BYTES, select_subset
from netlathe.data.name_lists import format_name_list
from netlathe.data.samples import DatasetOptions, SampleList
from netlathe.errors import InputError

DEFAULT_SUBSETS = ("", "data", "default")


@dataclass(frozen=True, kw_only=True)
class ParquetReader(FormatReader):
    """Reads one subset of a dataset of parquet files."""

    subset_files: SubsetFiles

    @classmethod
    def detect_format(cls, files: DatasetFiles, options: DatasetOptions) -> Self | None:
        subset_files = files.selected_parquet or _find_subset_files(files)
        if not subset_files:
            return None
        check_parquet_task(options)
        return cls(files, options, subset_files=subset_files)

    def read_samples(self, scratch_directory: Path) -> SampleList:
        from netlathe.data.formats.parquet_rows import read_parquet_samples

        root = self.files.file_root
        return read_parquet_samples(root, self.subset_files, scratch_directory, self.options)

    def compute_digest(self) -> str:
        """Return the hash of the subset's files and splits."""
        return hash_values(
            (name, split, hash_file(self.files.file_root, name))
            for name, split in self.subset_files.items()
        )


def check_parquet_task(options: DatasetOptions) -> None:
    """Raise InputError if the task requires masks or boxes, which this format does not provide."""
    if kind := options.spatial_kind:
        raise InputError(
            f"the task is {kind.task}, but netlathe does not read boxes or masks from parquet "
            f"files yet, and so finds no {MISSING_ANNOTATION_HINTS[kind]}"
        )


def select_default_subset(names: Sequence[str], hint: str) -> list[str]:
    """Return the files of the only or the default subset, where each directory is a subset."""
    prefix = get_directory_prefix(list(names))
    subsets = defaultdict(list)
    for name in names:
        directories = name.removeprefix(prefix).split("/")[:-1]
        has_split_directory = any(map(parse_split_name, directories))
        subsets["/".join(directories[:-1] if has_split_directory else directories)].append(name)
    if len(subsets) == 1:
        return list(names)
    # The directory of a split with an unknown name, such as `extra`, counts as another subset.
    for default_name in DEFAULT_SUBSETS:
        if default_name in subsets:
            return subsets[default_name]
    raise InputError(f"the dataset has the subsets {format_name_list(sorted(subsets))}: {hint}")


def _find_subset_files(files: DatasetFiles) -> SubsetFiles:
    """Return the parquet files to read, or none if the dataset consists of image files."""
    if not files.parquet:
        return {}
    from netlathe.data.formats.parquet_schema import count_images

    image_counts = {}
    errors = []
    for name in files.parquet:
        try:
            image_counts[name] = count_images(files.file_root / name)
        except InputError as error:
            errors.append(error)
    # A parquet dataset may include a README's figures, and an image dataset a table of embeddings.
    is_parquet = sum(image_counts.values()) > len(files.images)
    if errors and (is_parquet or not files.images):
        raise errors[0]
    if not is_parquet:
        return {}
    names = [name for name, count in image_counts.items() if count]
    hint = "pass a directory with the files of only one"
    card_subset = _select_card_subset(files, names, hint)
    return card_subset or dict.fromkeys(select_default_subset(names, hint))


def _select_card_subset(files: DatasetFiles, names: list[str], hint: str) -> SubsetFiles:
    """Apply the dataset card nearest above the parquet files, as in a downloaded repository."""
    parts = get_directory_prefix(names).split("/")[:-1]
    for depth in range(len(parts), -1, -1):
        prefix = "".join(f"{part}/" for part in parts[:depth])
        if files.read_head(prefix + CARD_FILENAME, 1):
            card = files.read_bytes(prefix + CARD_FILENAME, MAX_CARD_BYTES)
            relative_names = [name.removeprefix(prefix) for name in names]
            subset_files = select_subset(card, relative_names, None, hint) or {}
            return {prefix + name: split for name, split in subset_files.items()}
    return {}
