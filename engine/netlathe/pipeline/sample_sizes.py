"""How many images a statistic is estimated on, from the network's measured speed.

A job records each `sample_images` that it chose, so that it can be repeated on any machine.
"""

import time

from netlathe.data.decoded_dataset import DatasetSplit
from netlathe.graph.network import Network
from netlathe.plan import MAX_SAMPLE_IMAGES, MIN_SAMPLE_IMAGES
from netlathe.training.forward_pass import run_inference


def measure_seconds_per_image(network: Network, split: DatasetSplit) -> float:
    """Return the time of a forward pass on the split's device."""
    images, times = (
        split.get_images(split.sample_balanced_indices(split.inference_batch_size // 4 + 2, 0)),
        [],
    )
    for _ in range(2):  # the first call selects kernels
        start_time = time.perf_counter()
        run_inference(network, images)[0].cpu()
        times.append(time.perf_counter() - start_time)
    return min(times) / len(images)


def choose_sample_images(allowance_seconds: float, seconds_per_image: float) -> int:
    """Return the sample size for statistics that take about two thirds of `allowance_seconds`."""
    # All the statistics of one step together cost about eight forward passes of the sample.
    count = int(allowance_seconds / (12 * seconds_per_image))
    return min(max(count // MIN_SAMPLE_IMAGES, 1) * MIN_SAMPLE_IMAGES, MAX_SAMPLE_IMAGES)


def scale_sample(sample_images: int, max_count: int) -> int:
    """Return the size of a sample that has `max_count` images when `sample_images` is largest."""
    return max(max_count * sample_images // MAX_SAMPLE_IMAGES, MIN_SAMPLE_IMAGES)


def count_head_images(sample_images: int, class_count: int) -> int:
    """Return the number of training images that a new head is fitted on."""
    return scale_sample(sample_images, max(2048, 10 * class_count))
