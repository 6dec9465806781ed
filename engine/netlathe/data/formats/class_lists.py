"""Files such as `classes.txt`, which name the classes of masks or YOLO labels, one per line."""

import posixpath
import re
from dataclasses import dataclass, field

from netlathe.data.files import DatasetFiles
from netlathe.data.formats.annotations import normalize_class_name
from netlathe.data.formats.mask_files import encode_color
from netlathe.errors import InputError

MAX_CLASS_LIST_BYTES = 2**20
MAX_LINE_LENGTH = 200
_TEXT_FILENAME = re.compile(
    r"_?(classes|(class|label)?_?names|labels|label_?(map|colou?rs))\.txt|.*\.(names|labels)"
)
_TABLE_FILENAME = re.compile(r"_?(classes|class_?dict\w*|label_?map)\.csv")
_RGB = re.compile(r"[(\[]?\b(\d{1,3})[\s,;]+(\d{1,3})[\s,;]+(\d{1,3})\b(?![\s,;]*\d)[)\]]?")
_VALUE_THEN_NAME = re.compile(r"(?P<value>\d{1,9})[\s,:;=]+(?P<name>.+)")
_NAME_THEN_VALUE = re.compile(r"(?P<name>.+?) *[,:;=\t] *(?P<value>\d{1,9})")
_PUNCTUATION = ' \t,:;="'


@dataclass(frozen=True)
class MaskClassNames:
    """The class names of mask values. Empty if the dataset has no class list."""

    source_name: str = ""
    by_value: dict[int, str] = field(default_factory=dict)
    has_explicit_values: bool = False  # False if the values are only line indices
    value_by_color: dict[int, int] = field(default_factory=dict)


def read_class_list(files: DatasetFiles, include_tables: bool = False) -> tuple[str, list[str]]:
    """Return the class list's display name and lines, or empty ones. Each split may have a copy."""
    names = [name for name in files.sidecars if _TEXT_FILENAME.fullmatch(_get_basename(name))]
    names.sort(key=_get_basename)
    if include_tables:
        names += [name for name in files.tables if _TABLE_FILENAME.fullmatch(_get_basename(name))]
    if not names:
        return "", []
    first_name, *other_names = names
    display_name = files.get_display_name(first_name)
    lines = _read_lines(files, first_name)
    for name in other_names:
        if _get_basename(name) == _get_basename(first_name) and _read_lines(files, name) != lines:
            raise InputError(
                f"{display_name} and {files.get_display_name(name)} list different classes: "
                "make them identical"
            )
    return display_name, lines


def read_mask_class_names(files: DatasetFiles) -> MaskClassNames:
    """Parse lines such as `road`, `7 road`, `road,7` or `road:128,64,128::`, and a CSV header."""
    display_name, lines = read_class_list(files, include_tables=True)
    is_table = display_name.lower().endswith(".csv")
    lines, colors = _extract_colors(lines)
    has_header = is_table and not colors
    names = _parse_explicit_values(lines, has_header)
    has_explicit_values = bool(names)
    if not has_explicit_values:
        if has_header:
            return MaskClassNames()
        names = {index: line.strip(_PUNCTUATION) for index, line in enumerate(lines)}
    value_by_color = dict(zip(colors, names, strict=False))
    return MaskClassNames(display_name, names, has_explicit_values, value_by_color)


def _get_basename(name: str) -> str:
    return posixpath.basename(name).lower()


def _read_lines(files: DatasetFiles, name: str) -> list[str]:
    text = files.read_text(name, MAX_CLASS_LIST_BYTES)
    lines = (normalize_class_name(line[:MAX_LINE_LENGTH]) for line in text.splitlines())
    return [line for line in lines if line and not line.startswith(("# ", "__ignore__"))]


def _extract_colors(lines: list[str]) -> tuple[list[str], list[int]]:
    """Return the remaining text and the color code of each line with a color; or else `lines`."""
    texts = []
    colors = []
    for line in lines:
        if match := _RGB.search(line):
            text = line[: match.start()]
            if not re.search(r"[^\W\d]", text):  # the name follows the color
                text += line[match.end() :]
            texts.append(text.strip(_PUNCTUATION))
            colors.append(encode_color(*map(int, match.groups())))
    return (texts, colors) if colors else (lines, [])


def _parse_explicit_values(lines: list[str], has_header: bool) -> dict[int, str]:
    """Return the names by value if every line has both, otherwise none."""
    for pattern in (_VALUE_THEN_NAME, _NAME_THEN_VALUE):
        matches = list(map(pattern.fullmatch, lines))
        if any(matches) and all(matches[1:] if has_header else matches):
            return {
                int(match["value"]): match["name"].strip(_PUNCTUATION) for match in matches if match
            }
    return {}
