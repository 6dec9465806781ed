"""Resolve a path in a manifest or annotation file to one of the dataset's images."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property

from netlathe.data.file_names import find_split_in_path
from netlathe.data.files import IMAGE_SUFFIXES, escape_filename
from netlathe.report import SplitName

MAX_PATH_LENGTH = 1000
MAX_MATCH_COUNT = 100

_ImageIndex = dict[str, list[str]]  # images by normalized path, without the extension


class ImagePathResolver:
    """Matches paths against a list of images. It never accesses the file system."""

    def __init__(self, images: list[str]) -> None:
        self._images = images
        self._exact_paths = set(images)

    @cached_property
    def _by_full_path(self) -> _ImageIndex:
        index = defaultdict(list)
        for image in self._images:
            key, _ = _normalize_image_path(escape_filename(image))
            index[key].append(image)
        return index

    @cached_property
    def _by_path_tail(self) -> _ImageIndex:
        index: _ImageIndex = defaultdict(list)
        for key, images in self._by_full_path.items():
            while key:
                index[key] += images
                key = key.partition("/")[2]
        return index

    def resolve_path(self, text: str, directory: str, split: SplitName | None = None) -> list[str]:
        """Return the images that `text`, in a file in `directory`, may denote.

        More than one means that it is ambiguous. `directory` is empty or ends in a slash.
        """
        if not 0 < len(text) <= MAX_PATH_LENGTH:
            return []
        path = posixpath.normpath(text.replace("\\", "/"))
        joined_path = posixpath.normpath(posixpath.join(directory, path))
        if joined_path in self._exact_paths:
            return [joined_path]
        matches = (
            _look_up_images(joined_path, self._by_full_path)
            or _look_up_images(path, self._by_path_tail)
            or self._resolve_relocated_path(path, directory)
        )
        tiebreakers: list[Callable[[str], object]] = [
            lambda image: image.startswith(directory),
            lambda image: split and find_split_in_path(image.split("/")[:-1]) == split,
            lambda image: f"/{path}." in f"/{image}.",
        ]
        for is_preferred in tiebreakers:
            if 1 < len(matches) <= MAX_MATCH_COUNT:
                matches = list(filter(is_preferred, matches)) or matches
        return matches

    def _resolve_relocated_path(self, path: str, directory: str) -> list[str]:
        """Match the tail of another machine's path, relative to `directory` or an ancestor."""
        ancestors = directory.split("/")[:-1]
        while path := path.partition("/")[2]:
            for depth in range(len(ancestors), -1, -1):
                candidate = "/".join([*ancestors[:depth], path])
                if matches := _look_up_images(candidate, self._by_full_path):
                    return matches
        return []


def _look_up_images(path: str, index: _ImageIndex) -> list[str]:
    key, extension = _normalize_image_path(path)
    images = index.get(key, [])[: MAX_MATCH_COUNT + 1]
    return [image for image in images if image.casefold().endswith(extension)]


def _normalize_image_path(path: str) -> tuple[str, str]:
    """Return the case-folded path without its image extension, and that extension."""
    path = unicodedata.normalize("NFC", path).casefold()
    extension = path[path.rfind(".") :] if path.endswith(IMAGE_SUFFIXES) else ""
    directory, slash, stem = path.removesuffix(extension).rpartition("/")
    if stem.isdigit():  # spreadsheets drop an ID's leading zeros
        stem = stem.lstrip("0") or "0"
    return directory + slash + stem, extension
