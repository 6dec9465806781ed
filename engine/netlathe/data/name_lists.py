"""Format a list of names for an error message or a note."""

from collections.abc import Collection

MAX_LISTED_NAMES = 8


def format_name_list(names: Collection[str]) -> str:
    """Return the first `MAX_LISTED_NAMES` of `names`, quoted, with a count of the others."""
    text = ", ".join(repr(name) for name in list(names)[:MAX_LISTED_NAMES])
    omitted_count = len(names) - MAX_LISTED_NAMES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
