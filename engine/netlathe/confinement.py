"""Confine the files that a job reads to the roots that a server allows."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from netlathe.errors import InputError

AllowedRoots = Sequence[Path] | None  # resolved paths; None allows any path
_DIRECTORY_ACCESS = getattr(os, "O_PATH", os.O_RDONLY)  # O_PATH needs no read permission


def is_allowed(path: Path, allowed_roots: AllowedRoots) -> bool:
    """Return True if `path` is inside `allowed_roots` after its symbolic links are resolved."""
    return allowed_roots is None or _is_inside(Path(os.path.realpath(path)), allowed_roots)


def check_allowed(path: Path, allowed_roots: AllowedRoots) -> None:
    """Raise InputError unless `path` is inside `allowed_roots`."""
    if not is_allowed(path, allowed_roots):
        raise _make_escape_error(path)


def walk_allowed(
    root: Path, allowed_roots: AllowedRoots
) -> Iterator[tuple[Path, list[str], list[str]]]:
    """As `os.walk`, but follow symbolic links, and visit each directory once."""

    def raise_error(error: OSError) -> None:
        raise InputError(f"cannot read a directory ({error}): check its permissions")

    check_allowed(root, allowed_roots)
    visited = set()
    for name, subdirectories, filenames in os.walk(root, onerror=raise_error, followlinks=True):
        directory = Path(name)
        check_allowed(directory, allowed_roots)
        if (resolved := directory.resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(resolved)
        yield directory, subdirectories, filenames


def check_tree_allowed(path: Path, allowed_roots: AllowedRoots) -> None:
    """Raise InputError if `path`, or any file below it that is not hidden, is not allowed."""
    check_allowed(path, allowed_roots)
    if allowed_roots is None or not path.is_dir():
        return
    for directory, subdirectories, filenames in walk_allowed(path, allowed_roots):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        for name in filenames:
            if not name.startswith("."):
                check_allowed(directory / name, allowed_roots)


def _is_inside(resolved: Path, allowed_roots: Sequence[Path]) -> bool:
    return any(resolved.parts[: len(root.parts)] == root.parts for root in allowed_roots)


def _make_escape_error(path: Path) -> InputError:
    # The link's target and the roots are the operator's, and are not disclosed.
    return InputError(
        f"{str(path)!r} resolves to a path outside the server's NETLATHE_DATA_ROOTS: replace the "
        "symbolic link with a copy, or upload the files"
    )


def open_allowed(path: Path, allowed_roots: AllowedRoots) -> IO[bytes]:
    """Open `path` for reading. The check holds even if a link changes concurrently."""
    if allowed_roots is None:
        return path.open("rb")
    resolved = Path(os.path.realpath(path))
    if not _is_inside(resolved, allowed_roots):
        raise _make_escape_error(path)
    # O_NOFOLLOW on each component fails if one became a symbolic link after the check above.
    parent = os.open(resolved.anchor, _DIRECTORY_ACCESS)
    try:
        for name in resolved.parts[1:-1]:
            child = os.open(name, _DIRECTORY_ACCESS | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            os.close(parent)
            parent = child
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # opening a FIFO would block
        return open(resolved.name, "rb", opener=lambda name, _: os.open(name, flags, dir_fd=parent))
    finally:
        os.close(parent)
