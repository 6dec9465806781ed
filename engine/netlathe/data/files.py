"""A dataset's files by type: what a source returns and a format reader takes."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO

from netlathe.archives import ExtractedArchive
from netlathe.data.directory_walk import walk_directory
from netlathe.data.file_names import find_split_in_path, parse_split_name
from netlathe.data.samples import FileRoot, check_image_count
from netlathe.errors import InputError
from netlathe.input_files import InputDirectory, open_binary
from netlathe.report import SplitName
from netlathe.spec import Limits

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff"),
    *(".webp", ".avif", ".gif", ".pgm", ".ppm"),
)
UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".heic", ".heif", ".dcm", ".jxl", ".jp2"),
    *(".dng", ".cr2", ".nef", ".svg"),
)
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", *JSON_LINES_SUFFIXES)
PARQUET_SUFFIX = ".parquet"
YAML_SUFFIXES = (".yaml", ".yml")
SIDECAR_SUFFIXES = (".xml", ".json", ".geojson", ".txt", ".names", ".labels", *YAML_SUFFIXES)
ARRAY_SUFFIXES = (".npy", ".npz", ".nii", ".nii.gz", ".nrrd", ".h5")
BINARY_SUFFIXES = (".xlsx", ".xls", ".ods", ".mat", *ARRAY_SUFFIXES)
_OPENED_SUFFIXES = (*IMAGE_SUFFIXES, *TABLE_SUFFIXES, PARQUET_SUFFIX, *SIDECAR_SUFFIXES)
PARQUET_MAGIC = b"PAR1"
MAX_SIDECAR_BYTES = 2**24
TEXT_HEAD_BYTES = 2**18

# Each parquet file of a subset, with the name of its split. With None, the file's name decides.
SubsetFiles = dict[str, str | None]


@dataclass(frozen=True)
class DatasetFiles:
    """POSIX paths relative to `root`, in a fixed order. Readers open no other file."""

    root: Path
    file_root: FileRoot  # every file is opened through it, never through `root`
    images: list[str] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    parquet: list[str] = field(default_factory=list)
    unsupported_images: list[str] = field(default_factory=list)
    sidecars: list[str] = field(default_factory=list)  # may hold boxes, class names or splits
    binary: list[str] = field(default_factory=list)  # may hold annotations, and are never opened
    # At most one of these is set, if the reference itself selects the files that define the data.
    selected_manifest: str | None = None
    selected_yaml: tuple[str, bytes] | None = None  # the name and content of a data.yaml
    selected_parquet: SubsetFiles | None = None

    @cached_property
    def common_prefix(self) -> str:
        """The directories that enclose all images and tables, such as an archive's top level."""
        return get_directory_prefix(self.images + self.tables)

    def get_display_name(self, name: str) -> str:
        """Return `name` as reports and errors show it."""
        return escape_filename(self._strip_prefix(name))

    def get_directory(self, name: str) -> str:
        """Return the directory of `name`, without the common prefix."""
        return posixpath.dirname(self._strip_prefix(name))

    def infer_split(self, path: str) -> SplitName | None:
        """Return the split that the components of `path` name, if any."""
        parts = self._strip_prefix(f"{path}/").split("/")
        return find_split_in_path(parts, use_aliases=self._has_train_name)

    def _strip_prefix(self, path: str) -> str:
        if path.startswith(self.common_prefix):
            return path.removeprefix(self.common_prefix)
        # An annotation file may be outside a part of the prefix, such as `images/`.
        return path.removeprefix(get_directory_prefix([path, self.common_prefix]))

    @cached_property
    def _has_train_name(self) -> bool:
        """`dev` and `eval` name splits only if another directory or file names `train`."""
        paths = set(map(self.get_directory, self.images))
        paths.update(map(self._strip_prefix, self.tables + self.sidecars))
        parts = (part for path in paths if "train" in path.lower() for part in path.split("/"))
        return any(parse_split_name(part) == "train" for part in parts)

    def filter_by_suffix(self, *suffixes: str) -> list[str]:
        """Return the sidecar files that end in one of the lowercase `suffixes`."""
        return [name for name in self.sidecars if name.lower().endswith(suffixes)]

    @contextmanager
    def open_file(self, name: str) -> Iterator[IO[bytes]]:
        """Open `name` as a binary stream. Raise InputError if it cannot be read."""
        try:
            with open_binary(self.file_root / name) as file:
                yield file
        except OSError as error:
            raise InputError(
                f"cannot read {self.get_display_name(name)} ({error.strerror}): "
                "check its permissions"
            ) from None

    def read_head(self, name: str, byte_count: int = 4096) -> bytes:
        """Return the first bytes of `name` for format detection, or none if it is unreadable."""
        with suppress(OSError), open_binary(self.file_root / name) as file:
            return file.read(byte_count)
        return b""

    def read_text_head(self, name: str) -> str:
        """Return the file's start for a search. Zero bytes are removed, so that UTF-16 matches."""
        with self.open_file(name) as file:
            return file.read(TEXT_HEAD_BYTES).replace(b"\0", b"").decode(errors="replace")

    def read_bytes(self, name: str, max_bytes: int = MAX_SIDECAR_BYTES) -> bytes:
        """Return the file's content. Raise InputError if it exceeds `max_bytes`."""
        with self.open_file(name) as file:
            if file.seek(0, os.SEEK_END) > max_bytes:
                raise InputError(
                    f"{self.get_display_name(name)} exceeds the limit of {max_bytes:,} bytes for "
                    "its file type: use a subset of it"
                )
            file.seek(0)
            return file.read()

    def read_text(self, name: str, max_bytes: int) -> str:
        """Return the file's content, decoded as UTF-8 with an optional byte order mark."""
        try:
            return self.read_bytes(name, max_bytes).decode("utf-8-sig")
        except UnicodeError:
            raise InputError(
                f"{self.get_display_name(name)} is not UTF-8 text: save it as UTF-8"
            ) from None


def list_files(
    root: Path,
    limits: Limits,
    unpacked: ExtractedArchive | None = None,
    included: Sequence[Path] = (),
) -> DatasetFiles:
    """Return the files that `walk_directory` yields for `root`, grouped by type."""
    files = DatasetFiles(root, unpacked or InputDirectory(root, limits.allowed_roots))
    names_by_suffixes = {
        IMAGE_SUFFIXES: files.images,
        TABLE_SUFFIXES: files.tables,
        (PARQUET_SUFFIX,): files.parquet,
        UNSUPPORTED_IMAGE_SUFFIXES: files.unsupported_images,
        SIDECAR_SUFFIXES: files.sidecars,
        BINARY_SUFFIXES: files.binary,
    }
    for names in walk_directory(root, limits.allowed_roots, unpacked, included, _OPENED_SUFFIXES):
        for suffixes, matching_names in names_by_suffixes.items():
            matching_names += [name for name in names if name.lower().endswith(suffixes)]
        check_image_count(len(files.images), limits)
    return files


def is_manifest(path: Path) -> bool:
    """Return True if `path` is a CSV, TSV or JSON Lines file."""
    return path.suffix.lower() in TABLE_SUFFIXES and path.is_file()


def is_data_yaml(path: Path) -> bool:
    """Return True if `path` is a YAML file."""
    return path.suffix.lower() in YAML_SUFFIXES and path.is_file()


def escape_filename(name: str) -> str:
    """Return `name` with its non-UTF-8 bytes escaped, so that different names stay distinct."""
    return os.fsencode(name).decode(errors="backslashreplace")


def get_directory_prefix(paths: list[str]) -> str:
    """Return the directories that all `paths` start with, including the final slash."""
    common = posixpath.commonprefix(paths)
    return common[: common.rfind("/") + 1]
