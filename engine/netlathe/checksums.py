"""Checksums of files: an exact one, and a sampled one that takes a bounded time at any size."""

import hashlib
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

LARGE_FILE_BYTES = 2**28  # from this size, a sampled checksum does not read the whole file
BLOCK_BYTES = 2**20
SAMPLED_BLOCK_COUNT = 64


class Checksum(NamedTuple):
    """Identifies a file's content."""

    size_bytes: int
    sha256: str


@dataclass(frozen=True)
class SampledChecksum:
    """Detects that a file was truncated or overwritten."""

    size: int
    crc32: int
    modified_ns: int | None  # of a large file: detects a write between the sampled blocks


def compute_checksum(path: Path) -> Checksum:
    """Return the size and SHA-256 of a whole file."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        return Checksum(os.fstat(file.fileno()).st_size, digest)


def compute_sampled_checksum(path: Path) -> SampledChecksum:
    """Return the CRC of a small file, or that of evenly spaced blocks of a large one."""
    stat = path.stat()
    is_large = stat.st_size >= LARGE_FILE_BYTES
    stride = stat.st_size // SAMPLED_BLOCK_COUNT if is_large else BLOCK_BYTES
    crc32 = 0
    with path.open("rb") as file:
        for offset in range(0, stat.st_size, stride):
            file.seek(offset)
            crc32 = zlib.crc32(file.read(BLOCK_BYTES), crc32)
    return SampledChecksum(stat.st_size, crc32, stat.st_mtime_ns if is_large else None)
