"""Load a mask as an integer array, and accumulate a histogram of a dataset's mask values."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from netlathe.errors import InputError
from netlathe.image_io import load_oriented_image
from netlathe.input_files import FileSource

COLOR_OFFSET = 2**30  # added to 0xRRGGBB, to distinguish a color code from a gray level
MAX_DISTINCT_VALUES = 2**16
JPEG_NOISE_LEVELS = 16


def encode_color(red: Any, green: Any, blue: Any) -> Any:
    """Return the color code of scalar or array channels. The code of a gray is its level."""
    is_colored = (red != green) | (green != blue)
    return red + is_colored * (COLOR_OFFSET + red * 0xFFFF + green * 256 + blue)


def format_mask_value(code: int) -> str:
    """Return a color code as `#rrggbb`, and any other value as a number."""
    return f"#{code - COLOR_OFFSET:06x}" if code >= COLOR_OFFSET else str(code)


@dataclass(frozen=True)
class Mask:
    """A decoded mask file, before its values are mapped to classes."""

    values: np.ndarray  # int32 (height, width): gray levels, color codes or palette indices
    palette: np.ndarray | None  # the color code of each palette index
    is_jpeg: bool


def load_mask(path: FileSource, max_pixels: int) -> Mask:
    """Return the mask at `path`, with its EXIF orientation applied."""
    image, _, file_format = load_oriented_image(path, max_pixels)
    palette = None
    if image.mode == "P":
        stored_channels = image.getpalette() or []
        channels = np.zeros(256 * 3, np.int32)
        channels[: len(stored_channels)] = stored_channels
        palette = encode_color(*channels.reshape(-1, 3).T)
    if image.mode in ("P", "L") or image.mode.startswith(("I", "F")):
        values = np.asarray(image)
    else:
        values = _encode_rgba_image(image.convert("RGBA"))
    if image.mode == "F" and not (np.isfinite(values).all() and (values % 1 == 0).all()):
        raise ValueError("it has non-integer values, which are not class indices")
    return Mask(values.astype(np.int32, copy=False), palette, file_format in ("JPEG", "MPO"))


def _encode_rgba_image(image: Image.Image) -> np.ndarray:
    """Return color codes, 0 where transparent; or the alpha channel if the color is uniform."""
    red, green, blue, alpha = map(np.asarray, image.split())
    if np.array_equal(red, green) and np.array_equal(green, blue):
        codes = red
    else:
        codes = encode_color(*(channel.astype(np.int32) for channel in (red, green, blue)))
    if alpha.min() < 255 and codes.min() == codes.max():
        return alpha
    return codes * (alpha > 0) if alpha.any() else codes


def count_values(values: np.ndarray) -> dict[int, int]:
    """Return the count of each value, by run lengths: a mask has far fewer runs than pixels."""
    flat = values.ravel()
    run_starts = np.flatnonzero(np.r_[len(flat) > 0, flat[1:] != flat[:-1]])
    unique_values, inverse = np.unique(flat[run_starts], return_inverse=True)
    counts = np.bincount(inverse, np.diff(run_starts, append=len(flat))).astype(int)
    return dict(zip(unique_values.tolist(), counts.tolist(), strict=True))


def select_interior_pixels(mask: Mask) -> np.ndarray:
    """Return the values that equal their right and lower neighbors, which excludes edges."""
    tolerance = JPEG_NOISE_LEVELS if mask.is_jpeg else 0
    center = mask.values[:-1, :-1]
    right = mask.values[:-1, 1:]
    below = mask.values[1:, :-1]
    return center[(abs(center - right) <= tolerance) & (abs(center - below) <= tolerance)]


@dataclass
class MaskValueStats:
    """The occurrences of one value in a dataset's masks."""

    first_file: str
    pixel_count: int = 0
    interior_pixel_count: int = 0


@dataclass
class MaskHistogram:
    """The statistics of a dataset's masks, from which their classes are inferred."""

    # By pixel value, and by its color code if the value is a palette index.
    stats: dict[tuple[int, int | None], MaskValueStats] = field(default_factory=dict)
    first_jpeg_file: str | None = None
    # Of the masks whose values are 1 to N without gaps, the number for each N.
    consecutive_counts: Counter[int] = field(default_factory=Counter)
    # The number of masks by (contains 1, contains 255).
    foreground_counts: Counter[tuple[bool, bool]] = field(default_factory=Counter)

    @property
    def mask_count(self) -> int:
        """The number of masks that have been counted."""
        return self.foreground_counts.total()

    @property
    def requires_colors(self) -> bool:
        """True if palette indices cannot be classes, as when an optimizer rewrote each palette."""
        palette_entries = [(value, color) for value, color in self.stats if color is not None]
        direct_values = [value for value, color in self.stats if color is None]
        has_conflicting_palettes = len(dict(palette_entries)) < len(palette_entries)
        if has_conflicting_palettes or max(direct_values, default=0) >= COLOR_OFFSET:
            return True
        colors = sorted(color for _, color in palette_entries)
        return colors == [0, 255] or bool(direct_values and max(colors, default=0) < COLOR_OFFSET)

    def add_mask(self, mask: Mask, display_name: str) -> None:
        """Count the values of `mask`."""
        counts = count_values(mask.values)
        interior_counts = count_values(select_interior_pixels(mask))
        for value, count in counts.items():
            color = None if mask.palette is None else int(mask.palette[value])
            stats = self.stats.setdefault((value, color), MaskValueStats(display_name))
            stats.pixel_count += count
            stats.interior_pixel_count += interior_counts.get(value, 0)
        if len(self.stats) > MAX_DISTINCT_VALUES:
            raise InputError(
                f"the masks up to {display_name!r} have over {MAX_DISTINCT_VALUES:,} values or "
                "colors, as photos do: use one value per class, and save them as PNG"
            )
        if mask.is_jpeg and not self.first_jpeg_file:
            self.first_jpeg_file = display_name
        self.foreground_counts[1 in counts, 255 in counts] += 1
        if len(counts.keys() - {0}) == max(counts):
            self.consecutive_counts[max(counts)] += 1

    def aggregate_stats(self, by_color: bool) -> dict[int, MaskValueStats]:
        """Return the statistics by ascending value; palette entries by color if `by_color`."""
        totals: dict[int, MaskValueStats] = {}
        for (value, color), stats in self.stats.items():
            code = color if by_color and color is not None else value
            total = totals.setdefault(code, MaskValueStats(stats.first_file))
            total.pixel_count += stats.pixel_count
            total.interior_pixel_count += stats.interior_pixel_count
        return dict(sorted(totals.items()))
