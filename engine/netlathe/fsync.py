"""Flush files to disk. Until then, a power failure may leave a file with a name but no content."""

import os
from pathlib import Path


def fsync_tree(path: Path, root: Path | None = None) -> None:
    """Call fsync on a file or directory tree, and on the directories from `root` down to it."""
    descendants = path.rglob("*") if path.is_dir() else ()
    ancestors = [parent for parent in path.parents if root and parent.is_relative_to(root)]
    for entry in (*descendants, path, *ancestors):
        if os.name == "nt" and entry.is_dir():  # Windows cannot open a directory
            continue
        descriptor = os.open(entry, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
