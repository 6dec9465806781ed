"""Time and memory to load 10,000 and 100,000 images, and one pass over them under a memory limit.

    python -m benchmarks.dataset_loading [--formats directories,manifest,parquet]

Loading is all that a job's first step does with its data: list, hash, decode, split and write the
cache. Each size is loaded in a separate process, the smaller one before and after the larger.
The images are 8 px PNG files decoded to 64 px, so that the per-file cost dominates. Linux only.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import psutil
import torch

from netlathe.data.decoded_dataset import DecodedDataset
from netlathe.data.decoding import decode_dataset
from netlathe.data.preprocessing import Preprocessing
from netlathe.data.resolution import find_dataset
from netlathe.spec import Limits
from support.synthetic_datasets import (
    MANIFEST_GROUP_COLUMN,
    NOISE_DATASET_PATHS,
    write_noise_dataset,
)

SMALL_COUNT = 10_000
LARGE_COUNT = 100_000
CLASS_COUNT = 10
PREPROCESSING = Preprocessing().replace_image_size(64)
MAX_NEW_BYTES = 2**28  # that the process may allocate during the pass


class LoadResult(NamedTuple):
    """The measurements of one load."""

    seconds: float
    peak_growth_bytes: int
    cache_bytes: int
    exceeds_memory_limit: bool


def measure_loading(path: Path, format_name: str) -> LoadResult:
    PREPROCESSING.build_transform()  # imports timm outside the timed part
    process = psutil.Process()
    group_by = MANIFEST_GROUP_COLUMN if format_name == "manifest" else None
    with TemporaryDirectory(dir=path.parents[1]) as scratch_directory:
        decoded_directory = Path(scratch_directory, "data")
        initial_bytes = process.memory_info().rss
        start_time = time.perf_counter()
        dataset = find_dataset(str(path), Limits(), group_by=group_by)
        sample_list = dataset.read(Path(scratch_directory))
        decode_dataset(sample_list, PREPROCESSING, 0, Limits(), decoded_directory, lambda _: None)
        seconds = time.perf_counter() - start_time
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        max_bytes = process.memory_info().data + MAX_NEW_BYTES
        cache_bytes, exceeds_limit = read_under_memory_limit(decoded_directory, max_bytes)
        return LoadResult(seconds, peak_bytes - initial_bytes, cache_bytes, exceeds_limit)


def read_under_memory_limit(decoded_directory: Path, max_bytes: int) -> tuple[int, bool]:
    """Read every training image in random order, with RLIMIT_DATA set to `max_bytes`.

    Return the size of the cached pixels, and whether allocating that size fails.
    """
    resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
    dataset = DecodedDataset(decoded_directory, torch.device("cpu"))
    split = dataset.get_split("train")
    assert sum(map(len, split.iterate_batches(torch.randperm(len(split))))) == len(split)
    try:
        np.empty(dataset.pixels.nbytes, np.uint8)
    except MemoryError:
        return dataset.pixels.nbytes, True
    return dataset.pixels.nbytes, False


def print_results(format_name: str, first: LoadResult, large: LoadResult, last: LoadResult):
    """`first` and `last` are the two loads of the smaller dataset."""
    small_seconds = fmean([first.seconds, last.seconds])
    small_mb, large_mb = first.peak_growth_bytes / 1e6, large.peak_growth_bytes / 1e6
    outcome = "did not fit" if large.exceeds_memory_limit else "fitted"
    print(
        f"{format_name:11} {small_seconds:5.2f} s, {small_mb:3.0f} MB for {SMALL_COUNT:,}; "
        f"{large.seconds:5.1f} s, {large_mb:3.0f} MB for {LARGE_COUNT:,}: "
        f"{large.seconds / small_seconds:4.1f}x. Read {large.cache_bytes / 1e6:,.0f} MB of cache, "
        f"which {outcome} in {MAX_NEW_BYTES / 1e6:.0f} MB.",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", default=",".join(NOISE_DATASET_PATHS))
    format_names = parser.parse_args().formats.split(",")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["timm.data", "netlathe.data.formats.parquet_rows"])
    with (
        TemporaryDirectory() as scratch_directory,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        for image_count in (SMALL_COUNT, LARGE_COUNT):
            write_noise_dataset(Path(scratch_directory, str(image_count)), image_count, CLASS_COUNT)
        for format_name in format_names:
            results = []
            for image_count in (SMALL_COUNT, LARGE_COUNT, SMALL_COUNT):
                path = Path(scratch_directory, str(image_count), NOISE_DATASET_PATHS[format_name])
                results.append(pool.submit(measure_loading, path, format_name).result())
            print_results(format_name, *results)


if __name__ == "__main__":
    main()
