"""A damaged cache entry is a miss, and storing the same key again replaces it."""

import os
import tarfile

import psutil
import pytest

from netlathe.cache import Cache
from tests.compatibility.generate_fixture import ARCHIVE

CONTENT = bytes(range(256)) * 16
LARGE_BYTES = 4 * 2**30  # of a sparse file


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def overwrite_byte(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 3)
        file.write(b"\xff")


def overwrite_byte_and_keep_mtime(path):
    stat = path.stat()
    overwrite_byte(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache", max_bytes=2 * LARGE_BYTES)


@pytest.fixture
def step_output(tmp_path):
    (tmp_path / "output/baseline").mkdir(parents=True)
    (tmp_path / "output/baseline/model.pt2").write_bytes(CONTENT)
    return tmp_path / "output"


@pytest.mark.parametrize("damage_file", [truncate_file, overwrite_byte_and_keep_mtime, os.unlink])
def test_damaged_entry_is_rebuilt_and_damages_no_output(cache, step_output, tmp_path, damage_file):
    cache.store_entry("key", step_output)
    assert cache.fetch_entry("key", tmp_path / "earlier")
    damage_file(cache.root / "entries/key/baseline/model.pt2")
    assert not cache.fetch_entry("key", tmp_path / "later") and not (tmp_path / "later").exists()
    cache.store_entry("key", step_output)
    assert cache.fetch_entry("key", tmp_path / "later")
    for directory in (step_output, tmp_path / "earlier", tmp_path / "later"):
        assert [path.name for path in directory.iterdir()] == ["baseline"]
        assert (directory / "baseline/model.pt2").read_bytes() == CONTENT


@pytest.mark.parametrize("damage_file", [truncate_file, overwrite_byte])
def test_large_file_is_verified_without_reading_or_copying_it(
    cache, step_output, tmp_path, damage_file
):
    pixels_path = step_output / "pixels.u8"
    pixels_path.touch()
    os.truncate(pixels_path, LARGE_BYTES)
    os.utime(pixels_path, (0, 0))
    cache.store_entry("key", step_output)
    initial_bytes = psutil.Process().io_counters().read_chars
    assert cache.fetch_entry("key", tmp_path / "hit")
    assert psutil.Process().io_counters().read_chars - initial_bytes < LARGE_BYTES / 32
    assert (tmp_path / "hit/pixels.u8").samefile(pixels_path)
    damage_file(pixels_path)  # through the step output's hard link
    assert not cache.fetch_entry("key", tmp_path / "miss")


def test_entries_of_release_0_1_0_are_never_used_and_are_evicted(step_output, tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    cache = Cache(tmp_path / "sqlite/home/cache/ada", max_bytes=2**30)
    first_entry, *other_entries = (cache.root / "entries").iterdir()
    assert other_entries and not cache.fetch_entry(first_entry.name, tmp_path / "fetched")
    cache.store_entry("key", step_output)
    assert [entry.name for entry in (cache.root / "entries").iterdir()] == ["key"]
