"""Inspect a parquet file's schema for its image column, class names, and boxes or masks."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pyarrow as pa
import pyarrow.parquet as pq

from netlathe.data.files import escape_filename
from netlathe.data.formats.geometry import (
    GEOMETRY_NAME,
    MASK_NAME,
    find_coordinate_columns,
    make_table_error,
)
from netlathe.data.formats.tables import normalize_column_name
from netlathe.data.name_lists import format_name_list
from netlathe.errors import InputError
from netlathe.input_files import FileSource

BUFFER_BYTES = 2**20
_IMAGE_COPY_NAME = re.compile("thumb|preview|original|resized")


@contextmanager
def open_parquet(path: FileSource) -> Iterator[pq.ParquetFile]:
    """Open a parquet file. Raise InputError if it is corrupt, also while it is being read."""
    try:
        # Buffered, so that a row group larger than memory is read a page at a time.
        with pq.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno:  # a disk error, not a corrupt file
            raise
        cause = str(error).replace(str(path), path.name).strip()
        raise InputError(
            f"cannot read {escape_filename(path.name)} as parquet ({cause}): copy it again"
        ) from None


def find_image_column(schema: pa.Schema) -> str | None:
    """Return the binary column named `image` or `img`, or else the first binary column."""
    names = [field.name for field in schema if _is_binary_type(field.type)]
    if not names:
        return None
    return next((name for name in names if name in ("image", "img")), names[0])


def count_images(path: FileSource) -> int:
    """Return the file's row count, or 0 if it has no image column."""
    with open_parquet(path) as file:
        return file.metadata.num_rows if find_image_column(file.schema_arrow) else 0


def read_class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the class names of each ClassLabel column, or column of ClassLabel lists."""
    class_names = {}
    for column_name in schema.names:
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column_name]
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            class_names[column_name] = [str(name) for name in feature["names"]]
    return class_names


def check_no_geometry(path: FileSource, display_name: str) -> None:
    """Raise InputError if the file's schema has boxes, or a mask for each image."""
    with open_parquet(path) as file:
        schema = file.schema_arrow
    excluded_names = {find_image_column(schema), *read_class_names(schema)}
    fields = [field for field in schema if field.name not in excluded_names]
    names = [field.name for field in fields if _is_geometry_field(field)]
    # A table may have 0/1 label columns with such names, so integers are checked by value later.
    non_integer_names = [field.name for field in fields if not pa.types.is_integer(field.type)]
    names += find_coordinate_columns(non_integer_names)
    if names:
        raise make_table_error(display_name, f"in the columns {format_name_list(names)}")


def _is_binary_type(data_type: pa.DataType) -> bool:
    if pa.types.is_struct(data_type) and data_type.get_field_index("bytes") >= 0:
        data_type = data_type.field("bytes").type
    return data_type in (pa.binary(), pa.large_binary())


def _is_geometry_field(field: pa.Field) -> bool:
    name = normalize_column_name(field.name)
    data_type = field.type
    list_depth = 0
    while hasattr(data_type, "value_type") and not pa.types.is_dictionary(data_type):
        data_type = data_type.value_type
        list_depth += 1
    if _is_binary_type(data_type):
        is_image = pa.types.is_struct(data_type) and not _IMAGE_COPY_NAME.search(name)
        return is_image or bool(MASK_NAME.fullmatch(name))
    if pa.types.is_struct(data_type):
        has_coordinates = find_coordinate_columns([child.name for child in data_type])
        return bool(has_coordinates) or any(map(_is_geometry_field, data_type))
    is_numeric = (
        pa.types.is_integer(data_type)
        or pa.types.is_floating(data_type)
        or pa.types.is_boolean(data_type)
    )
    if not list_depth or not is_numeric:
        return False
    if list_depth > 1 and MASK_NAME.fullmatch(name):
        return True
    return bool(GEOMETRY_NAME.fullmatch(name)) and (list_depth > 1 or name != "objects")
