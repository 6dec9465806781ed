"""Infer the class of each value or color in a dataset's masks.

A *code* is a stored gray level, palette index or color code. It maps to a *value*, which is the
number that a class list names, and each value that is not ignored maps to a class.
"""

from dataclasses import replace

from netlathe.data.formats.class_lists import MaskClassNames
from netlathe.data.formats.mask_files import (
    COLOR_OFFSET,
    MaskHistogram,
    MaskValueStats,
    encode_color,
    format_mask_value,
)
from netlathe.data.name_lists import format_name_list
from netlathe.data.samples import IGNORE_INDEX, MaskClassMap, exceeds_error_limit
from netlathe.errors import InputError

BACKGROUND = "background"
MIN_INSTANCE_COUNT = 20  # in some mask, for consecutive values to count as instance IDs
VOID_NAMES = {"void", "ignore", "ignored", "unlabeled", "unlabelled", "border", "boundary"}
VOC_NAMES = (
    *(BACKGROUND, "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair"),
    *("cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)
_BLUR_HINT = "save them as PNG with one value per class, and resize them by nearest neighbor"

_StatsByCode = dict[int, MaskValueStats]


def compute_voc_color(value: int) -> tuple[int, ...]:
    """Return the RGB color of `value` in Pascal VOC's palette, which interleaves its bits."""
    return tuple(
        sum(((value >> (3 * bit + channel)) & 1) << (7 - bit) for bit in range(3))
        for channel in range(3)
    )


_VOC_VALUE_BY_COLOR = {
    encode_color(*compute_voc_color(value)): value for value in (*range(len(VOC_NAMES)), 255)
}


def infer_mask_classes(
    histogram: MaskHistogram,
    class_names: MaskClassNames,
    ignore_index: int | None,
    is_voc_layout: bool,
) -> tuple[MaskClassMap, list[str], list[str]]:
    """Return the class map, the labels in class order, and notes for the report."""
    colors = histogram.aggregate_stats(by_color=True).keys()
    are_colors_named = colors <= class_names.value_by_color.keys()
    by_color = are_colors_named or histogram.requires_colors
    stats = histogram.aggregate_stats(by_color)
    is_colored = are_colors_named or max(stats) >= COLOR_OFFSET
    binary = None
    if not is_colored:
        binary = _find_binary_threshold(histogram, stats, class_names, ignore_index)

    notes: list[str] = []
    if binary:
        threshold, notes = binary
        if len(class_names.by_value) > 2:
            class_names = MaskClassNames()
        foreground = 255 if 255 in class_names.by_value else 1
        value_by_code = {code: foreground if code >= threshold else 0 for code in stats}
    elif histogram.first_jpeg_file:
        raise InputError(
            f"JPEG has blurred the classes of masks such as {histogram.first_jpeg_file!r}: "
            f"{_BLUR_HINT}"
        )
    elif is_colored:
        value_by_code, class_names = _map_colors_to_values(stats, class_names)
    else:
        value_by_code = {code: code for code in stats}
        if not stats.keys() - {255, ignore_index} <= class_names.by_value.keys():
            _check_not_blurred(stats)
    value_by_code = {
        code: value
        for code, value in value_by_code.items()
        if code >= 0 and ignore_index != (value if is_colored else code)
    }

    present_values = sorted(set(value_by_code.values()))
    is_255_void = class_names.by_value.get(255, "void").lower() in VOID_NAMES
    ignores_255 = ignore_index is None and not binary and is_255_void
    class_values = [value for value in present_values if not (ignores_255 and value == 255)]
    has_voc_palette = colors <= _VOC_VALUE_BY_COLOR.keys() and max(colors) >= COLOR_OFFSET
    if is_voc_layout and has_voc_palette and not class_names.by_value:
        # A custom dataset with VOC's layout and palette numbers its few classes from 0.
        count = len(class_values)
        is_custom = class_values == list(range(count)) and count < len(VOC_NAMES)
        if not is_custom:
            class_names = MaskClassNames("VOC", dict(enumerate(VOC_NAMES)))
    example_files = {value: stats[code].first_file for code, value in value_by_code.items()}
    label_by_value = _assign_labels(class_values, present_values, class_names, example_files)
    if not binary and ignore_index is not None:
        label_by_value.pop(ignore_index, None)

    labels = list(dict.fromkeys(label_by_value.values()))
    index_by_label = {label: index for index, label in enumerate(labels)}
    classes = dict.fromkeys(stats, IGNORE_INDEX)
    for code, value in value_by_code.items():
        if value in label_by_value:
            classes[code] = index_by_label[label_by_value[value]]
    _check_class_count(labels, classes)
    if ignored_values := [
        format_mask_value(code) for code in stats if classes[code] == IGNORE_INDEX
    ]:
        notes.append(f"Pixels that are {', '.join(ignored_values[:5])} in the masks are ignored.")
    if class_names.source_name:
        notes.append(f"The class names are from {class_names.source_name}.")
    return MaskClassMap(by_color, classes), labels, notes


def _find_binary_threshold(
    histogram: MaskHistogram,
    stats: _StatsByCode,
    class_names: MaskClassNames,
    ignore_index: int | None,
) -> tuple[int, list[str]] | None:
    """Return the lowest foreground code and notes, if the masks have only two classes."""
    if stats.keys() - {ignore_index} == {0, 255}:
        return 255, []
    if ignore_index is not None or len(class_names.by_value) > 2:
        return None
    if _is_blurred_binary(stats, is_jpeg=bool(histogram.first_jpeg_file)):
        return 128, ["The masks are blurred, by JPEG or by resizing: 128 and up is foreground."]

    # Instance IDs are consecutive from 1 in each image, whereas an image lacks some classes.
    consecutive_counts = histogram.consecutive_counts
    gap_count = histogram.mask_count - consecutive_counts.total()
    are_consecutive = not exceeds_error_limit(gap_count, histogram.mask_count)
    max_id = max(consecutive_counts, default=0)
    if are_consecutive and len(consecutive_counts) > 2 and max_id >= MIN_INSTANCE_COUNT:
        return 1, [f"The masks have up to {max_id:,} instance IDs each, which are all foreground."]

    only_255_count = histogram.foreground_counts[False, True]
    is_mixed = stats.keys() == {0, 1, 255} and not histogram.foreground_counts[True, True]
    if is_mixed and exceeds_error_limit(only_255_count, histogram.mask_count):
        raise InputError(
            f"masks such as {stats[1].first_file!r} are 0/1, and {only_255_count:,} such as "
            f"{stats[255].first_file!r} are 0/255: use one convention, or set ignore_index to 255 "
            "if that is not a class"
        )
    return None


def _is_blurred_binary(stats: _StatsByCode, is_jpeg: bool) -> bool:
    """Return True for 0/255 masks whose intermediate levels occur only along edges."""
    low, high = (48, 207) if is_jpeg else (1, 254)
    intermediate = [entry for code, entry in stats.items() if low <= code <= high]
    interior_count = sum(entry.interior_pixel_count for entry in intermediate)
    is_edge_only = 4 * interior_count <= sum(entry.pixel_count for entry in intermediate)
    has_gradient = is_jpeg or (len(intermediate) > 1 and any(128 <= code < 255 for code in stats))
    return is_edge_only and has_gradient and 224 <= max(stats) <= 255


def _map_colors_to_values(
    stats: _StatsByCode, class_names: MaskClassNames
) -> tuple[dict[int, int], MaskClassNames]:
    """Return each color's value, and the names of those values."""
    named_colors = class_names.value_by_color
    if stats.keys() <= named_colors.keys():
        value_by_code = {code: named_colors[code] for code in stats}
        return value_by_code, replace(class_names, has_explicit_values=True)
    _check_not_blurred(stats)
    if not named_colors and stats.keys() <= _VOC_VALUE_BY_COLOR.keys():
        return {code: _VOC_VALUE_BY_COLOR[code] for code in stats}, class_names
    value_by_code = {code: index for index, code in enumerate(stats)}
    if not named_colors and len(stats) == 2 and 0 in stats and len(class_names.by_value) <= 2:
        return value_by_code, class_names
    if class_names.by_value:
        unnamed_code = next(code for code in reversed(stats) if code not in named_colors)
        raise InputError(
            f"the mask {stats[unnamed_code].first_file!r} has the color "
            f"{format_mask_value(unnamed_code)}, which has no class in {class_names.source_name}: "
            "write each of its lines as name:red,green,blue"
        )
    names = {value: _format_color_name(code) for code, value in value_by_code.items()}
    if 0 in stats:
        names[0] = BACKGROUND
    return value_by_code, MaskClassNames("", names, has_explicit_values=True)


def _format_color_name(code: int) -> str:
    """Return `#rrggbb`, for a gray level too."""
    return format_mask_value(code if code >= COLOR_OFFSET else COLOR_OFFSET + code * 0x010101)


def _check_not_blurred(stats: _StatsByCode) -> None:
    edge_codes = [
        code for code, entry in stats.items() if 10 * entry.interior_pixel_count < entry.pixel_count
    ]
    edge_pixel_count = sum(stats[code].pixel_count for code in edge_codes)
    are_rare = 2 * edge_pixel_count < sum(entry.pixel_count for entry in stats.values())
    if are_rare and len(edge_codes) > max(len(stats) / 2, 2):
        code = edge_codes[0]
        raise InputError(
            f"the masks are blurred: {len(edge_codes):,} of their {len(stats):,} values, such as "
            f"{format_mask_value(code)} in {stats[code].first_file!r}, occur only along edges: "
            f"{_BLUR_HINT}"
        )


def _assign_labels(
    class_values: list[int],
    present_values: list[int],
    class_names: MaskClassNames,
    example_files: dict[int, str],
) -> dict[int, str]:
    """Return the label of each class's value. `present_values` includes an ignored 255."""
    names = dict(sorted(class_names.by_value.items()))
    if not names:
        if len(class_values) == 2 and class_values[0] == 0:
            return {0: BACKGROUND, class_values[1]: "foreground"}
        return {value: str(value) if value else BACKGROUND for value in class_values}
    if 255 not in class_values:
        names.pop(255, None)
    if names.keys() >= set(class_values):
        return names
    if class_names.has_explicit_values:
        if names.keys() >= set(class_values) - {0}:
            return {0: BACKGROUND} | names
    else:
        lines = list(names.values())
        has_extra_zero = class_values[0] == 0 and class_values[-1] == len(lines)
        if has_extra_zero and BACKGROUND not in lines[0].lower():
            return dict(enumerate([BACKGROUND, *lines]))
        for values in (class_values, present_values):  # such as 1, 2 and 3; or 0, 128 and 255
            if len(values) == len(lines):
                return dict(zip(values, lines, strict=True))
    unnamed_value = next(value for value in reversed(class_values) if value not in names)
    raise InputError(
        f"the mask {example_files[unnamed_value]!r} has the value {unnamed_value}, which is none "
        f"of the {len(names)} classes in {class_names.source_name}: add a line for it, or set "
        f"ignore_index to {unnamed_value}"
    )


def _check_class_count(labels: list[str], classes: dict[int, int]) -> None:
    if len(labels) > IGNORE_INDEX:
        raise InputError(
            f"the masks have {len(labels):,} classes, above the limit of {IGNORE_INDEX}: if they "
            "are instance masks, use one value for all objects of a class"
        )
    if len(set(classes.values()) - {IGNORE_INDEX}) < 2:
        raise InputError(
            "the masks contain only "
            f"{format_name_list([format_mask_value(code) for code in classes])}, of "
            "which fewer than two are classes: check the masks, and ignore_index"
        )
