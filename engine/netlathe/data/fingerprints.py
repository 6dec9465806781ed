"""Image fingerprints, which depend on neither the file name nor the job's preprocessing."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter1d

from netlathe.image_conversion import convert_to_rgb, get_intensities

THUMBNAIL_SIZE = 24
MARGIN_FRACTION = 0.125  # cropped from each edge, where shots of one object differ most
DETAIL_SIZE, LAYOUT_SIZE = 12, 6
DETAIL_LENGTH, LAYOUT_LENGTH = DETAIL_SIZE**2, LAYOUT_SIZE**2
LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "AVIF")
_IDENTITY = np.eye(THUMBNAIL_SIZE, dtype=np.float32)
_FINE_BLUR, _COARSE_BLUR, _CONTRAST_BLUR = (
    gaussian_filter1d(_IDENTITY, sigma, axis=0) for sigma in (0.5, 1.5, 3)
)


@dataclass(frozen=True)
class Fingerprint:
    """The identity of one image's pixels, and a thumbnail for similarity search."""

    digest: bytes
    thumbnail: np.ndarray  # float32 (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    size: tuple[int, int]
    is_lossless: bool


class Fingerprints:
    """The fingerprints of a dataset by row. An unreadable image has no entry in `digests`."""

    def __init__(self, row_count: int) -> None:
        self.digests: dict[int, bytes] = {}
        self.details = np.zeros((row_count, DETAIL_LENGTH), np.int8)
        self.layouts = np.zeros((row_count, LAYOUT_LENGTH), np.int8)
        self.sizes = np.zeros((row_count, 2), np.int64)
        self.is_lossless = np.zeros(row_count, bool)

    def add_batch(self, batch: dict[int, Fingerprint]) -> None:
        """Store the fingerprints of the rows in `batch`."""
        if not batch:
            return
        rows, values = list(batch), batch.values()
        self.digests.update((row, value.digest) for row, value in batch.items())
        self.details[rows], self.layouts[rows] = compute_descriptors([v.thumbnail for v in values])
        self.sizes[rows] = [value.size for value in values]
        self.is_lossless[rows] = [value.is_lossless for value in values]


def compute_fingerprint(image: Image.Image, file_format: str | None) -> Fingerprint:
    """Fingerprint an oriented image in its original mode, without scaling its intensities."""
    intensities = get_intensities(image)
    if intensities is None:
        if image.mode != "RGB" or image.has_transparency_data:
            image = convert_to_rgb(image)
        content, gray = image.tobytes(), image.convert("L")
    else:
        finite = np.nan_to_num(intensities.astype(np.float32), posinf=0, neginf=0)
        content, gray = intensities.tobytes(), Image.fromarray(finite.mean(2))
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update(content)
    left, top = (MARGIN_FRACTION * length for length in image.size)
    box = (left, top, image.width - left, image.height - top)
    thumbnail = gray.resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BILINEAR, box, reducing_gap=4)
    is_lossless = file_format not in LOSSY_FORMATS
    return Fingerprint(digest.digest(), np.asarray(thumbnail, np.float32), image.size, is_lossless)


def compute_descriptors(thumbnails: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return int8 detail and layout descriptors, to be compared by cosine similarity.

    The layout is the thumbnail at 6 x 6. The detail is its band-pass response at 12 x 12, divided
    by the local contrast, which cancels exposure. Row and column means are subtracted first,
    because different images share borders, horizons and stripes.
    """
    pixels = np.stack(thumbnails).astype(np.float64)
    pixels -= pixels.mean((1, 2), keepdims=True)
    pixels = (pixels / (pixels.std((1, 2), keepdims=True) + 1e-30)).astype(np.float32)
    residual = pixels - pixels.mean(1, keepdims=True)
    residual -= residual.mean(2, keepdims=True)
    band = _FINE_BLUR @ residual @ _FINE_BLUR.T - _COARSE_BLUR @ residual @ _COARSE_BLUR.T
    energy = _CONTRAST_BLUR @ band**2 @ _CONTRAST_BLUR.T
    mean_energy = energy.mean((1, 2), keepdims=True)
    # Below this energy the band holds only rounding errors.
    detail = band / np.sqrt(energy + 0.1 * mean_energy + 1e-12) * (mean_energy > 1e-8)
    return _pool_and_quantize(detail, DETAIL_SIZE), _pool_and_quantize(pixels, LAYOUT_SIZE)


def _pool_and_quantize(maps: np.ndarray, output_size: int) -> np.ndarray:
    pooling = np.eye(output_size, dtype=np.float32).repeat(THUMBNAIL_SIZE // output_size, 1)
    vectors = (pooling @ maps @ pooling.T).reshape(len(maps), -1)
    vectors -= vectors.mean(1, keepdims=True)
    return np.rint(127 * vectors / (abs(vectors).max(1, keepdims=True) + 1e-12)).astype(np.int8)
