"""Resolve the paths in `data.yaml` to the dataset's images. No path is opened as written."""

import posixpath
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PureWindowsPath

from netlathe.data.file_names import SPLIT_WORDS
from netlathe.data.files import DatasetFiles, get_directory_prefix
from netlathe.data.formats.annotation_matching import normalize_stem
from netlathe.data.formats.data_yaml import DataYaml
from netlathe.data.formats.path_resolver import MAX_PATH_LENGTH, ImagePathResolver
from netlathe.data.samples import check_skipped_files
from netlathe.errors import InputError
from netlathe.report import LeftOut, SplitName

MAX_LIST_BYTES = 2**28
# Ultralytics requires `val`, so files repeat `train` there. Many repeat `val` under `test`.
_REPEATED_SPLITS: list[tuple[SplitName, SplitName]] = [
    ("test", "val"),
    ("test", "train"),
    ("val", "train"),
]


@dataclass
class YamlSplits:
    """The splits that `data.yaml` defines. Empty if the dataset has no such file."""

    by_image: dict[str, list[SplitName]] = field(default_factory=dict)
    defined: set[SplitName] = field(default_factory=set)
    left_out: list[LeftOut] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        """True if the file has both keys that Ultralytics requires, so nothing is inferred."""
        return {"train", "val"} <= self.defined

    def get_splits(self, image: str, inferred: list[SplitName]) -> list[SplitName]:
        """Return the splits of `image`, given those that directory names or lists suggest."""
        if image in self.by_image:
            return self.by_image[image]
        return (
            [] if self.is_complete else [split for split in inferred if split not in self.defined]
        )


def resolve_splits(files: DatasetFiles, configs: list[DataYaml]) -> YamlSplits:
    """Return the splits that `configs` define. Raise InputError if they conflict."""
    result = YamlSplits()
    if not any(config.split_paths for config in configs):
        return result
    resolver = _SplitPathResolver(files)
    for config in configs:
        by_image = defaultdict(list)
        for split, images in _resolve_config(resolver, config, result).items():
            for image in sorted(images):
                by_image[image].append(split)
        for image, splits in by_image.items():
            if result.by_image.setdefault(image, splits) != splits:
                raise InputError(
                    f"{config.display_name} and another YAML file put "
                    f"{files.get_display_name(image)!r} in different splits: pass one of the "
                    "files as the dataset"
                )
        result.defined.update(config.split_paths)
    return result


def check_unambiguous(files: DatasetFiles, list_name: str, line: str, matches: list[str]) -> None:
    """Raise InputError if a line of the image list `list_name` matches several images."""
    if len(matches) > 1:
        first_name, second_name = map(files.get_display_name, matches[:2])
        raise InputError(
            f"{files.get_display_name(list_name)}: {line!r} may be {first_name!r} or "
            f"{second_name!r}: include each image's directory and extension"
        )


def _resolve_config(
    resolver: "_SplitPathResolver", config: DataYaml, result: YamlSplits
) -> dict[SplitName, set[str]]:
    """Return each split's images, and add to the notes and missing images of `result`."""
    images: dict[SplitName, set[str]] = {split: set() for split in config.split_paths}
    unresolved = []
    for split, paths in config.split_paths.items():
        for path in paths:
            matches = resolver.list_images(config, split, path, result.left_out)
            images[split].update(matches)
            if not matches:
                unresolved.append((split, path))
    for split, path in unresolved:
        message = f"`{split}` in {config.display_name} is {path!r:.200}, which names no image"
        # Roboflow writes `../valid/images` and `../test/images` for empty splits too.
        is_optional = split == "test" or (split == "val" and path == "../valid/images")
        if not is_optional or resolver.has_other_labels(set().union(*images.values())):
            base = f" (`path` is {config.base_path!r:.200})" if config.base_path else ""
            raise InputError(f"{message} in the dataset{base}: correct or remove that entry")
        result.notes.append(f"{message}.")
    for split, other in _REPEATED_SPLITS:
        if images.get(split) and images[split] == images.get(other):
            del images[split]
            result.notes.append(
                f"`{split}` in {config.display_name} repeats `{other}`, and is ignored."
            )
    return images


def _normalize_path(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()


class _SplitPathResolver:
    """Matches a directory or list file against the dataset's files."""

    def __init__(self, files: DatasetFiles) -> None:
        self._files = files
        self._image_resolver = ImagePathResolver(files.images)
        self._images = sorted(files.images)
        self._lists = set(files.filter_by_suffix(".txt"))
        directories = {"."}
        for directory in set(map(posixpath.dirname, files.images)):
            while directory:
                directories.add(directory)
                directory = posixpath.dirname(directory)
        self._names = directories | self._lists
        # A file that was written on Windows or macOS may differ in case or in Unicode form.
        self._normalized_names = {_normalize_path(name): name for name in sorted(self._names)}

    def list_images(
        self, config: DataYaml, split: SplitName, path: str, left_out: list[LeftOut]
    ) -> list[str]:
        """Return the images of a directory or list. Add a list's missing images to `left_out`."""
        for candidate in _generate_candidates(config, path):
            name = candidate if candidate in self._names else None
            name = name or self._normalized_names.get(_normalize_path(candidate))
            if name in self._lists:
                return self._read_list(name, split, left_out)
            if name == ".":
                return self._images
            if name:  # "0" follows "/" in ASCII
                start, end = (bisect_left(self._images, name + bound) for bound in "/0")
                return self._images[start:end]
        return []

    def has_other_labels(self, images: set[str]) -> bool:
        """Return True if an image that is not in `images` has a label file."""
        label_stems = set(map(normalize_stem, self._lists))
        return any(
            normalize_stem(image) in label_stems for image in self._images if image not in images
        )

    def _read_list(self, name: str, split: SplitName, left_out: list[LeftOut]) -> list[str]:
        images = []
        missing = []
        lines = map(str.strip, self._files.read_text(name, MAX_LIST_BYTES).splitlines())
        for line in filter(None, lines):
            matches = self._image_resolver.resolve_path(line, get_directory_prefix([name]), split)
            check_unambiguous(self._files, name, line, matches)
            images += matches
            if not matches:
                reason = f"{self._files.get_display_name(name)}: no such image in the dataset"
                missing.append(LeftOut(file=line, reason=reason))
        hint = "pass a directory that contains both the list and all its images"
        check_skipped_files(missing, len(images) + len(missing), "listed images are missing", hint)
        left_out += missing
        return images


def _generate_candidates(config: DataYaml, path: str) -> Iterator[str]:
    """Yield what `path` may mean within the dataset: as written, then each shorter suffix.

    The suffixes cover a path from another machine and Roboflow's `../train/images`.
    """
    # A missing `valid/images` must not become `images`.
    parent_name = posixpath.basename(posixpath.dirname(posixpath.normpath(path)))
    min_part_count = 2 if parent_name.lower() in SPLIT_WORDS else 1
    if not PureWindowsPath(path).anchor:
        path = posixpath.join(config.base_path, path)
    if len(path) > MAX_PATH_LENGTH:
        return
    yield posixpath.normpath(posixpath.join(config.directory, path))
    parts = posixpath.normpath(path).split("/")
    ancestors = config.directory.split("/")
    for start in range(len(parts) - min_part_count + 1):
        for depth in range(len(ancestors), -1, -1):
            yield posixpath.join(*ancestors[:depth], *parts[start:])
