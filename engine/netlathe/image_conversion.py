"""Convert an image of any mode and bit depth to 8-bit RGB.

This module is inlined into the standalone `predict.py`, so it imports only NumPy and Pillow.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

TIFF_SAMPLE_FORMAT = 339  # a tag; its value 1 means unsigned
# For each of Pillow's 16-bit color raw modes, the one that decodes the other byte of a sample.
OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
LOW_BYTE_RAW_MODES = {"LA;16B": "RGBA"} | {
    f"{bands};16{order}": f"{bands};16{opposite}"
    for bands in ("RGB", "RGBA", "RGBX", "R", "G", "B", "A")
    for order, opposite in OPPOSITE_BYTE_ORDER.items()
}


def preserve_bit_depth(file: Any) -> None:
    """Store in `file.info` what Pillow discards when it loads a file of over 8 bits per sample.

    Of 16-bit color it decodes the high bytes; the opposite byte order gives the low bytes.
    It decodes unsigned 32-bit integers as signed.
    """
    if file.format not in ("PNG", "TIFF") or not file.tile:
        return
    is_png = file.format == "PNG"
    raw_modes = [args if is_png else args[0] for *_, args in file.tile]
    if file.mode == "I" and not is_png:
        file.info["is_uint32"] = file.tag_v2.get(TIFF_SAMPLE_FORMAT, (1,)) == (1,)
    if raw_modes[0] not in LOW_BYTE_RAW_MODES:
        return
    copy: Any = Image.open(file.fp)
    low_modes = [LOW_BYTE_RAW_MODES[mode] for mode in raw_modes]
    copy.tile = [
        tile._replace(args=mode if is_png else (mode, *tile.args[1:]))
        for tile, mode in zip(file.tile, low_modes, strict=True)
    ]
    channels = [1, 1, 1] if raw_modes[0] == "LA;16B" else [0, 1, 2]
    file.info["low_bytes"] = np.asarray(ImageOps.exif_transpose(copy))[..., channels]


def get_intensities(image: Image.Image) -> np.ndarray | None:
    """Return the (height, width, channels) values of an image of over 8 bits, else None."""
    if "low_bytes" in image.info:
        return np.asarray(image)[..., :3].astype(np.uint16) << 8 | image.info["low_bytes"]
    if not image.mode.startswith(("I", "F")):
        return None
    values = np.asarray(image)[..., None]
    return values.view(np.uint32) if image.info.get("is_uint32") else values


def convert_to_rgb(
    image: Image.Image, intensity_range: Sequence[float] | None = None
) -> Image.Image:
    """Return 8-bit RGB, with transparency on white.

    In an image of over 8 bits, `intensity_range` is mapped to 0..255 and NaN to 0. Its default is
    0..65535 for integers, and 0..1 or 0..255 for floats.
    """
    if (values := get_intensities(image)) is not None:
        default_high = 65535
        if image.mode == "F":
            default_high = 255 if (values >= 2).any() else 1
        low, high = intensity_range or (0, default_high)
        scaled = (values.astype(np.float64).clip(low, high) - low) * (255 / (high - low))
        pixels = np.rint(np.nan_to_num(scaled)).astype(np.uint8)
        if (transparent_value := image.info.get("transparency")) is not None:
            pixels[(values == transparent_value).all(2)] = 255
        if image.mode == "RGBA":
            pixels = np.dstack([pixels, np.asarray(image)[..., 3]])
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")
