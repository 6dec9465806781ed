"""Walk a user's directory. Reading a dataset and uploading one apply the same exclusions."""

import os
from collections.abc import Iterator, Sequence
from itertools import filterfalse
from pathlib import Path

from netlathe.archives import ExtractedArchive
from netlathe.confinement import AllowedRoots, check_allowed, walk_allowed
from netlathe.output.discovery import find_output_entries, is_result_directory
from netlathe.output.manifest import MANIFEST_FILENAME

_HIDDEN_PREFIXES = (".", "~$")  # the second marks Microsoft Office's lock files
_METADATA_DIRECTORIES = ("__MACOSX", "@eaDir")  # written by macOS and by Synology


def walk_directory(
    root: Path,
    allowed_roots: AllowedRoots = None,
    unpacked: ExtractedArchive | None = None,
    included: Sequence[Path] = (),
    checked_suffixes: tuple[str, ...] = (),
) -> Iterator[list[str]]:
    """Yield each directory's files, as sorted paths relative to `root`.

    Hidden files and netlathe's own output are skipped. Symbolic links are followed, and each
    directory is visited once. The members that `unpacked` left in its zip are listed too.
    If `included` has any directories, only those and their ancestors are visited.
    Raise InputError if a link with one of `checked_suffixes` resolves outside `allowed_roots`.
    """
    for directory, subdirectories, filenames in walk_allowed(root, allowed_roots):
        if allowed_roots is not None:
            _check_links(directory, filenames, checked_suffixes, allowed_roots)
        prefix = "".join(f"{part}/" for part in directory.relative_to(root).parts)
        zipped_names = set(unpacked.deferred_members.get(prefix[:-1], ())) if unpacked else set()
        output_names = find_output_entries(directory, {*filenames, *zipped_names, *subdirectories})
        # `is_result_directory` cannot see the user's images that are still in a zip.
        if prefix and zipped_names <= output_names and is_result_directory(directory):
            subdirectories.clear()
            continue
        subdirectories[:] = sorted(filterfalse(_is_hidden, set(subdirectories) - output_names))
        if included and not any(map(directory.is_relative_to, included)):
            subdirectories[:] = [
                name
                for name in subdirectories
                if any(path.is_relative_to(directory / name) for path in included)
            ]
        visible_names = filterfalse(_is_hidden, {*filenames, *zipped_names} - output_names)
        yield [prefix + name for name in sorted(visible_names)]


def list_regular_files(root: Path) -> list[str]:
    """Return the regular files that `walk_directory` yields, sorted by path component."""
    names = (name for directory_files in walk_directory(root) for name in directory_files)
    # Constructing a `Path` would take longer than the system call.
    regular_names = [name for name in names if os.path.isfile(f"{root}/{name}")]  # noqa: PTH113
    return sorted(regular_names, key=lambda name: name.split("/"))


def _check_links(
    directory: Path, filenames: list[str], suffixes: tuple[str, ...], allowed_roots: AllowedRoots
) -> None:
    """Raise InputError before any reader can skip a link to an outside file as unreadable."""
    for name in filenames:
        is_listed = name.lower().endswith(suffixes) and not _is_hidden(name)
        if (is_listed or name == MANIFEST_FILENAME) and (directory / name).is_symlink():
            check_allowed(directory / name, allowed_roots)


def _is_hidden(name: str) -> bool:
    return name.startswith(_HIDDEN_PREFIXES) or name in _METADATA_DIRECTORIES
