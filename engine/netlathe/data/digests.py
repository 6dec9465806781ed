"""The hashes that identify a dataset's content in the cache."""

import hashlib
from collections.abc import Iterable

from netlathe.data.samples import FileRoot
from netlathe.input_files import InputDirectory


def hash_values(values: Iterable[object]) -> str:
    """Return the SHA-256 of the representations of `values`."""
    digest = hashlib.sha256()
    for value in values:
        digest.update(ascii(value).encode())
    return digest.hexdigest()


def hash_file(root: FileRoot, name: str) -> str:
    """Return the hash of a user's file, or "" for a temporary copy, which its origin identifies."""
    if not isinstance(root, InputDirectory):
        return ""
    try:
        with root / name as file:
            return file.compute_digest()
    except OSError:  # decoding skips and reports the file
        return "unreadable"
