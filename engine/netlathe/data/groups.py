"""Apply `group_by`, so that the images of one part or patient stay in one split."""

import re
import time
from dataclasses import replace
from difflib import get_close_matches

from netlathe.data.samples import SampleList, format_count_note
from netlathe.errors import InputError

MATCH_BATCH_SIZE = 200
# The CPU time limit of a pattern: about 100 times what an ordinary one takes.
BASE_TIMEOUT_SECONDS, TIMEOUT_SECONDS_PER_NAME = 2, 2e-4
MAX_PATTERN_LENGTH = 200


def apply_group_by(
    sample_list: SampleList, group_by: str | None, column_names: list[str]
) -> SampleList:
    """Return `sample_list` with each sample's group, and notes about the groups.

    The samples already have their groups if `group_by` is one of the tables' `column_names`.
    """
    if not group_by or not sample_list.samples:
        return sample_list
    samples = sample_list.samples
    if not any(sample.group for sample in samples):
        _check_is_pattern(group_by, column_names)
        names = [sample.name for sample in samples]
        if "/" not in group_by:
            names = [name.rpartition("/")[2] for name in names]
        groups = _extract_groups(group_by, names)
        if not any(groups):
            raise InputError(
                f"the group_by pattern {group_by!r} matches no file name, such as {names[0]!r}: "
                "correct it"
            )
        samples = [replace(s, group=group) for s, group in zip(samples, groups, strict=True)]
    ungrouped_names = [sample.name for sample in samples if not sample.group]
    group_count = len({sample.group for sample in samples if sample.group})
    notes = [f"The images are in {group_count:,} groups, each kept in one split."]
    notes += format_count_note(ungrouped_names, "images", "are in no group")
    return replace(sample_list, samples=samples, notes=sample_list.notes + notes)


def _check_is_pattern(group_by: str, column_names: list[str]) -> None:
    """A `group_by` with no regular expression syntax was meant as a column name."""
    if re.fullmatch(r"[\w -]+", group_by):
        closest_names = ", ".join(map(repr, get_close_matches(group_by, column_names, cutoff=0)))
        suggestion = f" (the nearest are {closest_names})" if closest_names else ""
        raise InputError(
            f"group_by={group_by!r} names no column with values{suggestion}: give a manifest's "
            "column, or a pattern such as ^([^_]+)_ that captures the group from a file name"
        )


def _extract_groups(pattern: str, names: list[str]) -> list[str | None]:
    """Match with Arrow's RE2, in linear time: Python's `re` can backtrack exponentially."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if len(pattern) > MAX_PATTERN_LENGTH:
        raise InputError(
            f"the group_by pattern is over {MAX_PATTERN_LENGTH} characters: shorten it"
        )
    # The outer capture group is the result if `pattern` has none.
    full_pattern = f"^(?s:.*?)({pattern})(?s:.*)$"
    try:
        pc.match_substring_regex([""], pattern)
        pc.match_substring_regex([""], full_pattern)
    except pa.ArrowInvalid as error:
        raise InputError(
            f"group_by={pattern!r} is neither a column nor a valid pattern ({error}): correct it"
        ) from None
    replacement = r"\2"
    try:
        pc.replace_substring_regex([""], full_pattern, replacement)
    except pa.ArrowInvalid:
        replacement = r"\1"
    groups: list[str] = []
    start_time = time.thread_time()
    for start in range(0, len(names), MATCH_BATCH_SIZE):
        batch = pa.array(names[start : start + MATCH_BATCH_SIZE])
        captures = pc.replace_substring_regex(batch, full_pattern, replacement)
        is_match = pc.match_substring_regex(batch, full_pattern)
        groups += pc.if_else(is_match, captures, "").to_pylist()
        timeout_seconds = BASE_TIMEOUT_SECONDS + TIMEOUT_SECONDS_PER_NAME * len(groups)
        if time.thread_time() - start_time > timeout_seconds:
            raise InputError(f"the group_by pattern {pattern!r} is too slow: simplify it")
    return [group or None for group in groups]
