"""Measure the intensity range of a dataset's images of over 8 bits per sample."""

import math
import random
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from PIL import Image

from netlathe.data.preprocessing import Preprocessing
from netlathe.data.samples import SampleRecord
from netlathe.errors import InputError
from netlathe.image_conversion import get_intensities, preserve_bit_depth
from netlathe.image_io import IMAGE_FORMATS, IMAGE_READ_ERRORS, load_oriented_image

MAX_HEADER_COUNT = 4096  # files whose bit depth is read
MAX_IMAGE_COUNT = 256  # of those, images of over 8 bits that are decoded
# In multiples of the other values' span: the distance beyond which a value is an outlier.
MAX_OUTLIER_DISTANCE = 8
OUTLIER_QUANTILE = 0.02
# The source's range is reused if it covers this fraction of the dataset's, and the dataset's
# fills this fraction of it.
MIN_COVERAGE, MIN_UTILIZATION = 0.9, 0.125


def fit_intensity_range(
    preprocessing: Preprocessing, samples: Sequence[SampleRecord], max_pixels: int
) -> Preprocessing:
    """Return `preprocessing` with one intensity range for all images of over 8 bits in `samples`.

    A range that it already has is kept if it suits them, since the source was trained with it.
    """
    subset = random.Random(0).sample(samples, min(len(samples), MAX_HEADER_COUNT))
    extremes = list(islice(_read_extremes(subset, max_pixels), MAX_IMAGE_COUNT))
    if not extremes:
        return preprocessing
    low, high = _compute_robust_range(np.concatenate(extremes))
    if preprocessing.intensity_range:
        source_low, source_high = preprocessing.intensity_range
        overlap = min(high, source_high) - max(low, source_low)
        min_overlap = max(MIN_COVERAGE * (high - low), MIN_UTILIZATION * (source_high - source_low))
        if overlap >= min_overlap:
            return preprocessing
    return preprocessing.model_copy(update={"intensity_range": _round_to_bit_depth(low, high)})


def _read_extremes(samples: Sequence[SampleRecord], max_pixels: int) -> Iterator[np.ndarray]:
    """Yield the two lowest and two highest finite values of each image of over 8 bits."""
    for sample in samples:
        path = sample.path
        try:
            with Image.open(path, formats=IMAGE_FORMATS) as file:
                if file.width * file.height <= max_pixels:
                    preserve_bit_depth(file)
                if not file.mode.startswith(("I", "F")) and "low_bytes" not in file.info:
                    continue
            values = get_intensities(load_oriented_image(path, max_pixels)[0])
        except (*IMAGE_READ_ERRORS, Image.DecompressionBombError, InputError):
            continue  # decoding reports it
        assert values is not None
        distinct_values = np.unique(values[np.isfinite(values)]).astype(np.float64)
        if len(distinct_values):
            yield np.concatenate([distinct_values[:2], distinct_values[-2:]])


def _compute_robust_range(values: np.ndarray) -> tuple[float, float]:
    """Ignore a saturation or no-data value, then the few images that are on another scale."""
    inner_values = values[(values > values.min()) & (values < values.max())]
    if len(inner_values):
        values = _drop_outliers(values, inner_values.min(), inner_values.max())
    values = _drop_outliers(values, *np.quantile(values, [OUTLIER_QUANTILE, 1 - OUTLIER_QUANTILE]))
    return float(values.min()), float(values.max())


def _drop_outliers(values: np.ndarray, low: float, high: float) -> np.ndarray:
    margin = MAX_OUTLIER_DISTANCE * (high - low) or math.inf
    return values[(values >= low - margin) & (values <= high + margin)]


def _round_to_bit_depth(low: float, high: float) -> tuple[float, float]:
    """Return (0, 2**n - 1) if the range fills half of it: that is stable as a dataset grows."""
    full_scale = 2.0 ** max(math.ceil(math.log2(max(high, 0) + 1)), 1) - 1
    if low >= 0 and high - low >= full_scale / 2:
        return 0.0, full_scale
    return (low, high) if low < high else (min(low, 0.0), full_scale)
