"""Load an image file within the pixel limit, with its EXIF orientation applied."""

import struct

from PIL import ExifTags, Image, ImageOps

from netlathe.errors import InputError
from netlathe.image_conversion import convert_to_rgb, preserve_bit_depth
from netlathe.input_files import FileSource

# Pillow raises any of these for a corrupt file.
IMAGE_READ_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error)
# Pillow detects formats by content, and for EPS it would run Ghostscript on the file.
_ALLOWED_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "GIF", "TIFF", "WEBP", "AVIF")
# `Image.open` raises KeyError for a format without a plugin, such as AVIF before Pillow 11.2.
IMAGE_FORMATS = tuple(
    name for name in _ALLOWED_FORMATS if name in Image.registered_extensions().values()
)


def load_rgb_image(
    path: FileSource, max_pixels: int, intensity_range: tuple[float, float] | None = None
) -> Image.Image:
    """Return the oriented image in 8-bit RGB, with transparency on white."""
    return convert_to_rgb(load_oriented_image(path, max_pixels)[0], intensity_range)


def describe_read_error(error: Exception, path: FileSource, display_name: str) -> str:
    """Return the reason for leaving a file out, with `display_name` in place of its path."""
    return f"unreadable: {str(error).replace(str(path), display_name)}"


def load_oriented_image(path: FileSource, max_pixels: int) -> tuple[Image.Image, int, str | None]:
    """Return the oriented image in its original mode, its EXIF orientation and its file format."""
    size_error = InputError(
        f"the image {path.name!r} exceeds the limit of {max_pixels:,} pixels: scale it down"
    )
    try:
        file = Image.open(path, formats=IMAGE_FORMATS)
    except Image.DecompressionBombError as error:
        raise size_error from error
    with file:
        if file.width * file.height > max_pixels:
            raise size_error
        preserve_bit_depth(file)
        orientation = file.getexif().get(ExifTags.Base.Orientation, 1)
        return ImageOps.exif_transpose(file), orientation, file.format
