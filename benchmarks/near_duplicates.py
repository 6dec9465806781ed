"""Cluster each dataset's near-duplicates, and print the cluster sizes and the CPU time.

python benchmarks/near_duplicates.py DATASET...
"""

import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from netlathe.data.near_duplicates import cluster_near_duplicates
from netlathe.data.pixel_files import PixelWriter
from netlathe.data.preprocessing import Preprocessing
from netlathe.data.resolution import find_dataset
from netlathe.spec import Limits


def measure_clusters(reference: str, directory: Path) -> str:
    sample_list = find_dataset(reference, Limits()).read(directory)
    image_count = len(sample_list.samples)
    preprocessing = Preprocessing().replace_image_size(64)
    writer = PixelWriter(directory, image_count, preprocessing, Limits(), lambda _: None)
    preprocessing.build_transform()  # imports timm outside the timed part
    start_time = time.process_time()
    sample_list = writer.append_samples(sample_list)
    decoded_time = time.process_time()
    cluster_ids = cluster_near_duplicates(sample_list, writer.fingerprints).ids
    search_seconds = time.process_time() - decoded_time
    counts_by_size = dict(sorted(Counter(Counter(cluster_ids).values()).items()))
    return (
        f"{reference}: {image_count:,} images, decoded in {decoded_time - start_time:.1f} s, "
        f"clustered in {search_seconds:.2f} s; clusters by size: {counts_by_size}"
    )


if __name__ == "__main__":
    for dataset_reference in sys.argv[1:]:
        with TemporaryDirectory() as scratch_directory:
            print(measure_clusters(dataset_reference, Path(scratch_directory)))
