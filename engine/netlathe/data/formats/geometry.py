"""Recognize boxes, polygons and masks in a table's columns, or in JSON or XML text."""

import re
from collections.abc import Collection
from itertools import islice

from netlathe.data.files import IMAGE_SUFFIXES
from netlathe.data.formats.table_columns import is_indicator_column
from netlathe.data.formats.tables import SAMPLE_ROW_COUNT, Cell, Table, normalize_column_name
from netlathe.data.name_lists import format_name_list
from netlathe.errors import InputError

# The patterns match names after `normalize_column_name`.
GEOMETRY_NAME = re.compile(
    r".*(bbox|boundingbox|polygon|segmentation|mask|keypoint|encodedpixels).*"
    r"|(gt|true)?box(es|2d)?|rle|objects?|annotations?|points|coordinates|predictionstring"
)
MASK_NAME = re.compile(r".*(mask|seg|label|annot|groundtruth|target|trimap).*|gt.*")
_COORDINATE_PREFIX = re.compile(r"^(b?box|boundingbox)")
_COORDINATE_SETS = (
    {"xmin", "ymin", "xmax", "ymax"},
    {"minx", "miny", "maxx", "maxy"},
    {"x1", "y1", "x2", "y2"},
    {"x0", "y0", "x1", "y1"},
    {"xtl", "ytl", "xbr", "ybr"},
    {"left", "top", "right", "bottom"},
    *(
        {*position, *size}
        for size in (("width", "height"), ("w", "h"))
        for position in (
            *(("x", "y"), ("x1", "y1"), ("xmin", "ymin"), ("left", "top")),
            *(("cx", "cy"), ("xc", "yc"), ("xcenter", "ycenter"), ("centerx", "centery")),
        )
    ),
)
_NUMBER = re.compile(r"-?\d+([.,]\d+)?(e-?\d+)?")
_NUMBER_LIST = re.compile(r"\d([\s,;\[\]()]{1,9}-?\d[\d.]{0,24}){3}")
# JSON keys match with doubled quotes too, as in a CSV cell. The first match names the format.
_GEOMETRY_FORMATS = {
    "CVAT XML": r"<(box|polygon|polyline|mask|points|ellipse)\s[^>]{0,200}\b(xtl|points|rle|cx)=",
    "Label Studio annotations": r'"(rectangle|polygon|brush|keypoint|ellipse)labels"+\s*:',
    "LabelMe JSON": r'"shape_type"\s*:|"shapes"\s*:\s*\[\s*\{',
    "VGG Image Annotator regions": r"shape_attributes\b",
    "JSON records": r'"(\w{0,20}bbox\w{0,20}|boxe?s?|box_?2d|bounding_?\w{0,20}|polygons?|rle'
    r'|segmentation|keypoints)"+\s*:\s*[\[{]\s*[\[{"\d.-]'
    r'|"(points|exterior|coordinates)"+\s*:\s*\[\s*[\[{]|"(x_?min|xtl)"+\s*:\s*[\[\d]'
    r'|"(y|top)"+\s*:[\s\d.]+,\s*"+(left"+\s*:[\s\d.]+,\s*"+)?(w|h|width|height)"',
    "XML elements": r"<(bndbox|bbox|box|polygon|robndbox)[\s>]",
}
_GEOMETRY_PATTERNS = {
    name: re.compile(pattern, re.IGNORECASE) for name, pattern in _GEOMETRY_FORMATS.items()
}


def identify_geometry_format(text: str) -> str | None:
    """Return the name of the format in which `text` has boxes or masks, if it has any."""
    return next((name for name, regex in _GEOMETRY_PATTERNS.items() if regex.search(text)), None)


def make_unsupported_error(description: str, hint: str) -> InputError:
    """Return the error for boxes or masks in a format that has no reader."""
    return InputError(
        f"{description}, a format that netlathe does not read yet: export the dataset as COCO "
        f"JSON, Pascal VOC or YOLO for boxes, or as mask images. To classify the images, {hint}"
    )


def make_table_error(table_name: str, location: str) -> InputError:
    """Return the error for a table that has boxes or masks at `location`."""
    description = f"{table_name} has boxes or masks {location}"
    return make_unsupported_error(description, "set label_column to a column of classes")


def check_no_geometry_columns(table: Table, image_column: str | None = None) -> None:
    """Raise InputError if a column other than `image_column` has boxes or masks."""
    if column_names := _find_geometry_columns(table, image_column):
        raise make_table_error(table.name, f"in the columns {format_name_list(column_names)}")


def find_coordinate_columns(column_names: Collection[str]) -> list[str]:
    """Return the four of `column_names` that name a box's coordinates, or none."""
    by_key = {
        _COORDINATE_PREFIX.sub("", normalize_column_name(name)): name for name in column_names
    }
    for keys in _COORDINATE_SETS:
        if keys <= by_key.keys():
            return [name for key, name in by_key.items() if key in keys]
    return []


def _find_geometry_columns(table: Table, image_column: str | None) -> list[str]:
    """Use both names and values: a multi-label table may have 0/1 columns `mask` and `box`."""
    samples = {
        name: list(islice(filter(None, cells), SAMPLE_ROW_COUNT))
        for name, cells in table.columns.items()
        if name != image_column
    }
    numeric = [name for name, cells in samples.items() if _contains_coordinates(cells)]
    coordinates = find_coordinate_columns(samples)
    if set(coordinates) & set(numeric):
        return coordinates
    unnamed = [name for name in numeric if re.fullmatch(r"column \d+", name)]
    if len(unnamed) >= 4:
        return unnamed
    return [
        name
        for name, cells in samples.items()
        if _contains_geometry(normalize_column_name(name), cells)
    ]


def _contains_coordinates(cells: list[Cell]) -> bool:
    is_numeric = all(isinstance(cell, str) and _NUMBER.fullmatch(cell) for cell in cells)
    return bool(cells) and is_numeric and not is_indicator_column(cells)


def _contains_geometry(name: str, cells: list[Cell]) -> bool:
    texts = [cell if isinstance(cell, str) else " ".join(cell) for cell in cells]
    mask_suffixes = (*IMAGE_SUFFIXES, ".npy")
    if MASK_NAME.fullmatch(name) and any(text.lower().endswith(mask_suffixes) for text in texts):
        return True
    if any(identify_geometry_format(text[:1000]) for text in texts if '"' in text):
        return True
    return bool(GEOMETRY_NAME.fullmatch(name)) and any(
        _NUMBER_LIST.search(text[:200]) for text in texts
    )
