"""Read the user's files so that each has one content for a whole job.

A file is read in blocks. The first read of a block records its SHA-256, and every later read is
compared with it. A file's digest is the hash of those records, so it covers exactly the bytes that
are parsed or decoded, whether that happens before or after the digest is computed.
"""

import hashlib
import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, BinaryIO

from netlathe.confinement import AllowedRoots, open_allowed
from netlathe.errors import InputError

BLOCK_BYTES = 2**16
_DIGEST_BYTES = 32
_UNREAD_BLOCK = bytes(_DIGEST_BYTES)


class ZipMember(io.BytesIO):
    """A zip member in memory. It prints as a path does, since Pillow's errors quote it."""

    def __init__(self, content: bytes, relative_path: str) -> None:
        super().__init__(content)
        self._relative_path = relative_path
        self.name = relative_path.rpartition("/")[2]

    def __str__(self) -> str:
        return self._relative_path

    def __repr__(self) -> str:
        return repr(self._relative_path)


def make_changed_error(name: str) -> InputError:
    """Return the error for an input that was modified during a job."""
    return InputError(
        f"{name!r} was modified while the job was reading it: submit the job again when it "
        "is no longer being written"
    )


@dataclass(frozen=True, eq=False)
class InputDirectory:
    """A directory of the user's. `directory / name` returns an `InputFile`."""

    path: Path
    allowed_roots: AllowedRoots = None
    # By file name: its blocks' concatenated digests, or the errno with which it first failed.
    records: dict[str, bytearray | int] = field(default_factory=dict)

    def __truediv__(self, name: str) -> "InputFile":
        return InputFile(self, name)


class InputFile(io.BufferedIOBase, BinaryIO):
    """A seekable binary stream that raises InputError if a block differs from its first read.

    The file is opened on first use. One stream continues to read a file that is replaced by rename.
    """

    def __init__(self, directory: InputDirectory, name: str) -> None:
        self._directory = directory
        self._relative_path = name
        self._file: IO[bytes] | None = None
        self._block_digests = bytearray()
        self._size = self._position = 0
        self._block_index, self._block = -1, b""

    @property
    def name(self) -> str:
        """The last component of the path."""
        return self._relative_path.rpartition("/")[2]

    @property
    def mode(self) -> str:
        """The file mode, which is always binary and read-only."""
        return "rb"

    def __str__(self) -> str:
        return self._relative_path

    def __repr__(self) -> str:
        return repr(self._relative_path)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        """Release the file descriptor. A later read opens the file again."""
        if self._file:
            self._file.close()
            self._file = None

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._open_file()
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(f"cannot seek to offset {position}")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        offset = self._position - self._block_index * BLOCK_BYTES
        if size is not None and size >= 0 and 0 <= offset <= len(self._block) - size:
            self._position += size  # Pillow and zipfile make many small reads within one block
            return self._block[offset : offset + size]
        self._open_file()
        end = self._size if size is None or size < 0 else min(self._position + size, self._size)
        chunks = []
        while self._position < end:
            index, offset = divmod(self._position, BLOCK_BYTES)
            chunks.append(self._read_block(index)[offset : offset + end - self._position])
            self._position += len(chunks[-1])
        return b"".join(chunks)

    read1 = read

    def compute_digest(self) -> str:
        """Return the hash of the file's content, reading only the blocks not yet recorded."""
        self._open_file()
        for index in range(self._size // BLOCK_BYTES + 1):
            if self._block_digests.startswith(_UNREAD_BLOCK, index * _DIGEST_BYTES):
                self._read_block(index)
        return hashlib.sha256(self._block_digests).hexdigest()

    def _open_file(self) -> IO[bytes]:
        if self._file:
            return self._file
        records, name = self._directory.records, self._relative_path
        if isinstance(record := records.get(name), int):
            raise OSError(record, os.strerror(record))
        try:
            file = open_allowed(self._directory.path / name, self._directory.allowed_roots)
        except OSError as error:
            if record is not None:
                raise make_changed_error(name) from error
            records[name] = error.errno or 0
            raise OSError(error.errno, error.strerror) from error
        size = os.fstat(file.fileno()).st_size
        # The last block is always short, even if empty, so its digest fixes the file's size.
        record_bytes = (size // BLOCK_BYTES + 1) * _DIGEST_BYTES
        if record is None:
            record = records[name] = bytearray(record_bytes)
        if len(record) != record_bytes:
            file.close()
            raise make_changed_error(name)
        self._file = file
        self._size = size
        self._block_digests = record
        if size % BLOCK_BYTES == 0:  # `read` never reaches an empty last block
            self._read_block(size // BLOCK_BYTES)
        return file

    def _read_block(self, index: int) -> bytes:
        if index != self._block_index:
            file = self._open_file()
            start = index * BLOCK_BYTES
            expected_bytes = min(BLOCK_BYTES, self._size - start)
            file.seek(start)
            block = file.read(expected_bytes)
            digest = hashlib.sha256(block).digest()
            span = slice(index * _DIGEST_BYTES, (index + 1) * _DIGEST_BYTES)
            is_unchanged = self._block_digests[span] in (digest, _UNREAD_BLOCK)
            if len(block) < expected_bytes or not is_unchanged:
                raise make_changed_error(self._relative_path)
            self._block_digests[span] = digest
            self._block_index, self._block = index, block
        return self._block


# A file that the engine wrote, a zip member, or a user's file.
FileSource = Path | ZipMember | InputFile


def open_binary(source: FileSource) -> IO[bytes]:
    """Return `source` as a binary stream."""
    return source.open("rb") if isinstance(source, Path) else source
