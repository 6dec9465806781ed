"""Write an output file that belongs to no result: a batch summary or a cost table.

A hidden file beside it holds its SHA-256, by which a later run detects the user's changes.
"""

from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from netlathe.checksums import compute_checksum
from netlathe.output.conflicts import OutputConflictError
from netlathe.output.directory import create_output_directory
from netlathe.output.manifest import get_checksum_filename

FormatCheck = Callable[[Path], bool]


def check_output_file(path: Path, has_format: FormatCheck) -> None:
    """Raise `OutputConflictError` unless `path` is new, empty, or an unmodified earlier output.

    `has_format` tells whether an existing file is of the kind that will be written.
    """
    if not path.exists() or _is_stream(path):
        return
    if path.is_file():
        checksum_path = _get_checksum_path(path)
        is_modified = (
            checksum_path.is_file()
            and checksum_path.read_bytes() != compute_checksum(path).sha256.encode()
        )
        if path.stat().st_size == 0 or (has_format(path) and not is_modified):
            return
    raise OutputConflictError(
        f"the output would replace {path}, which this command did not write or which has "
        "changed since. Move it, or give a new file."
    )


def write_output_file(path: Path, content: bytes, has_format: FormatCheck) -> None:
    """Check `path` as `check_output_file` does, and replace it atomically."""
    if _is_stream(path):
        path.write_bytes(content)
        return
    check_output_file(path, has_format)
    path = path.resolve()
    create_output_directory(path.parent)
    checksum_path = _get_checksum_path(path)
    with TemporaryDirectory(dir=path.parent, prefix=".netlathe-") as staging:
        staged_path = Path(staging, path.name)
        staged_path.write_bytes(content)
        checksum_path.unlink(missing_ok=True)
        staged_path.replace(path)
    checksum_path.write_bytes(sha256(content).hexdigest().encode())


def _is_stream(path: Path) -> bool:
    """Return True for a path such as /dev/stdout."""
    return path.is_char_device() or path.is_fifo()


def _get_checksum_path(path: Path) -> Path:
    path = path.resolve()
    return path.with_name(get_checksum_filename(path.name))
