"""Parsing and formatting of job fields as text, for CLI options and form inputs.

A field is identified by its dotted path in the job, such as `budget.minutes`.
"""

from collections.abc import Callable, Mapping
from typing import Any

from netlathe_service.errors import BadField

DEFAULT_DISTURB_LABEL_RATE = 0.1
CLASS_MINIMUM_FIELDS = ("goal.min_recall", "goal.min_precision")
_LIST_FIELDS = ("operations", "fence", "compare_with", "preprocessing.mean", "preprocessing.std")


def get_option_name(path: str) -> str:
    """Return the CLI option of a field: `--max-params` for `goal.max_params`."""
    return f"--{path.rpartition('.')[2].replace('_', '-')}"


def _parse_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _parse_image_size(text: str) -> int | list[int]:
    parts = [
        part.strip() for part in text.lower().replace("\N{MULTIPLICATION SIGN}", "x").split("x")
    ]
    if len(parts) > 2 or not all(part.isdecimal() for part in parts):
        raise ValueError(
            f"{text!r} is not a size: give pixels, as 64, or height by width, as 48x96"
        )
    return int(parts[0]) if len(parts) == 1 else list(map(int, parts))


def _parse_class_minimums(text: str) -> dict[str, str]:
    """Parse one `LABEL=FRACTION` per line, since a label may contain a comma."""
    minimums = {}
    for line in filter(str.strip, text.splitlines()):
        label, _, fraction = line.rpartition("=")
        if not label:
            raise ValueError(f"{line!r} is not LABEL=FRACTION: give both, as crack=0.95")
        minimums[label.strip()] = fraction.strip()
    return minimums


def _parse_disturb_label(text: str) -> Any:
    return {"on": DEFAULT_DISTURB_LABEL_RATE, "off": 0}.get(text, text)


def _parse_augmentation(text: str) -> Any:
    return {"auto": "auto", "none": []}.get(text, _parse_list(text))


_PARSERS: dict[str, Callable[[str], Any]] = {
    "image_size": _parse_image_size,
    "training.disturb_label": _parse_disturb_label,
    "training.augmentation": _parse_augmentation,
    **dict.fromkeys(CLASS_MINIMUM_FIELDS, _parse_class_minimums),
    **dict.fromkeys(_LIST_FIELDS, _parse_list),
}


def parse_field(path: str, raw_value: Any) -> Any:
    """Return a field's value. Text that pydantic can parse by itself is left unchanged."""
    if path not in _PARSERS or not isinstance(raw_value, str):
        return raw_value
    try:
        return _PARSERS[path](raw_value)
    except ValueError as error:
        raise BadField(path, str(error)) from None


def format_field(path: str, value: Any) -> str:
    """Return the text that `parse_field` converts to `value`."""
    if isinstance(value, Mapping):
        return "\n".join(f"{label}={fraction}" for label, fraction in value.items())
    if isinstance(value, list | tuple):
        return ("x" if path == "image_size" else ",").join(map(str, value)) or "none"
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def unflatten_fields(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return raw values, keyed by dotted path, as parsed nested job fields. None is omitted."""
    job: dict[str, Any] = {}
    for path, value in values.items():
        if value is None:
            continue
        section_name, _, name = path.rpartition(".")
        section = job.setdefault(section_name, {}) if section_name else job
        section[name] = parse_field(path, value)
    return job
