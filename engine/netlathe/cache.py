"""Directories kept between jobs under a key, with least-recently-used eviction.

An entry holds its files and a metadata directory: their checksums, which every hit is checked
against, and one empty file per job that used the entry.
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from netlathe.checksums import (
    LARGE_FILE_BYTES,
    SampledChecksum,
    compute_checksum,
    compute_sampled_checksum,
)
from netlathe.fsync import fsync_tree
from netlathe.version import __version__

# Increment this when the same inputs give another entry within one engine version.
CACHE_FORMAT = 3
METADATA_DIRECTORY = ".entry"
CHECKSUMS_FILE = f"{METADATA_DIRECTORY}/checksums.json"
REFERENCES_DIRECTORY = f"{METADATA_DIRECTORY}/jobs"
_CHECKSUMS_ADAPTER = TypeAdapter(dict[str, SampledChecksum])


def compute_cache_key(*parts: object) -> str:
    """Return the hash of all that a result depends on, and of the engine's version."""
    return hashlib.sha256(json.dumps([__version__, CACHE_FORMAT, *parts]).encode()).hexdigest()[:32]


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of a file."""
    return compute_checksum(path).sha256


def hardlink_tree(source: Path, target: Path, exclude: str = "", min_link_bytes: int = 0) -> None:
    """Hard-link the immutable files of `source` into `target`, or copy them where that fails.

    Files smaller than `min_link_bytes` are copied, and names that match `exclude` are skipped.
    """

    def link_or_copy(file: str, destination: str) -> None:
        if Path(file).stat().st_size < min_link_bytes:
            shutil.copyfile(file, destination)
            return
        try:
            os.link(file, destination)
        except OSError:
            shutil.copyfile(file, destination)

    ignore = shutil.ignore_patterns(exclude)
    shutil.copytree(source, target, ignore=ignore, copy_function=link_or_copy, dirs_exist_ok=True)


@dataclass(frozen=True)
class Cache:
    """One owner's cache on one host.

    Small files are copied in and out, so that damage to an entry cannot reach a stored result
    through a shared inode. Entries are added and removed by renaming, so none is ever partial.
    """

    root: Path
    max_bytes: int
    job_id: str | None = None  # recorded in every entry that this instance stores or fetches

    def fetch_entry(self, key: str, output_directory: Path) -> bool:
        """Copy an entry's files and return True. A corrupt entry is removed, and is a miss."""
        entry = self.root / "entries" / key
        with self._create_lock():
            if not entry.is_dir():
                return False
            if not _is_intact(entry):
                self._remove_entry(entry)
                return False
            self._mark_used(entry)
            hardlink_tree(entry, output_directory, METADATA_DIRECTORY, LARGE_FILE_BYTES)
        return True

    def store_entry(
        self, key: str, directory: Path, exclude: str = "", *, replace: bool = False
    ) -> None:
        """Copy a directory into the cache. An existing entry is kept unless `replace` is true."""
        entry = self.root / "entries" / key
        scratch_directory = self.root / "scratch"
        available_bytes = self.max_bytes - _compute_tree_bytes(directory)
        if exclude:
            available_bytes += _compute_tree_bytes(directory / exclude)
        if available_bytes < 0:
            return
        with self._create_lock():
            if replace and entry.exists():
                self._remove_entry(entry)
            if not entry.exists():
                self._evict_entries(available_bytes)
                shutil.rmtree(scratch_directory, ignore_errors=True)
                hardlink_tree(directory, scratch_directory, exclude, LARGE_FILE_BYTES)
                checksums = _compute_checksums(scratch_directory)
                (scratch_directory / REFERENCES_DIRECTORY).mkdir(parents=True)
                (scratch_directory / CHECKSUMS_FILE).write_bytes(
                    _CHECKSUMS_ADAPTER.dump_json(checksums)
                )
                fsync_tree(scratch_directory)
                entry.parent.mkdir(exist_ok=True)
                scratch_directory.rename(entry)
            self._mark_used(entry)

    def remove_unreferenced(
        self, select_live_jobs: Callable[[Collection[str]], Collection[str]], timeout_seconds: float
    ) -> None:
        """Remove the entries that no live job has used. Raise TimeoutError if the cache is busy."""
        with self._create_lock(timeout_seconds):
            shutil.rmtree(self.root / "scratch", ignore_errors=True)  # of a killed step
            job_ids = {
                entry: {reference.name for reference in (entry / REFERENCES_DIRECTORY).glob("*")}
                for entry in self._list_entries()
            }
            live_job_ids = select_live_jobs(set().union(*job_ids.values()))
            for entry, entry_job_ids in job_ids.items():
                if entry_job_ids.isdisjoint(live_job_ids):
                    self._remove_entry(entry)
                    continue
                for job_id in entry_job_ids.difference(live_job_ids):
                    (entry / REFERENCES_DIRECTORY / job_id).unlink()

    def _evict_entries(self, available_bytes: int) -> None:
        """Keep the most recently used entries that fit, and none of an earlier format."""
        for entry in sorted(self._list_entries(), key=lambda path: -path.stat().st_mtime_ns):
            checksums = _read_checksums(entry)
            available_bytes -= sum(file.size for file in (checksums or {}).values())
            if checksums is None or available_bytes < 0:
                self._remove_entry(entry)

    def _list_entries(self) -> list[Path]:
        return [path for path in self.root.glob("entries/*") if path.is_dir()]

    def _remove_entry(self, entry: Path) -> None:
        scratch_directory = self.root / "scratch"
        shutil.rmtree(scratch_directory, ignore_errors=True)
        shutil.rmtree(entry.rename(scratch_directory))

    def _mark_used(self, entry: Path) -> None:
        if self.job_id:
            (entry / REFERENCES_DIRECTORY).mkdir(parents=True, exist_ok=True)
            (entry / REFERENCES_DIRECTORY / self.job_id).touch()
        os.utime(entry, ns=(time.time_ns(),) * 2)  # the file system's clock is coarser

    def _create_lock(self, timeout_seconds: float = -1) -> FileLock:
        self.root.mkdir(parents=True, exist_ok=True)
        return FileLock(self.root / "lock", timeout_seconds)


def _is_intact(entry: Path) -> bool:
    try:
        return _read_checksums(entry) == _compute_checksums(entry)
    except OSError:  # an unreadable file or block
        return False


def _read_checksums(entry: Path) -> dict[str, SampledChecksum] | None:
    try:
        return _CHECKSUMS_ADAPTER.validate_json((entry / CHECKSUMS_FILE).read_bytes())
    except (OSError, ValidationError):
        return None


def _compute_checksums(entry: Path) -> dict[str, SampledChecksum]:
    return {
        path.relative_to(entry).as_posix(): compute_sampled_checksum(path)
        for path in entry.rglob("*")
        if not path.is_relative_to(entry / METADATA_DIRECTORY) and path.is_file()
    }


def _compute_tree_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
