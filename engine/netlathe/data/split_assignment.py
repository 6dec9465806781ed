"""Assign groups of images to splits by their hashes, so that added images move none out of train.

Each key has a position in [0, 1). Test takes the lowest positions and validation the highest.
Neither interval widens as a dataset grows, and an added group can take over, but never confer,
the status of being a class's lowest or highest. docs/splits.md states the exact guarantee.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from netlathe.data.annotation_kind import AnnotationKind
from netlathe.data.samples import SampleList
from netlathe.report import SplitName

HELD_OUT_FRACTION, MAX_HELD_OUT_COUNT = 0.15, 10_000
MAX_VAL_FRACTION, TARGET_VAL_COUNT = 0.225, 450
MIN_REMAINDER_FRACTION = 0.25
# Where an image has several labels, a guarantee for each of more labels would inflate the splits.
MAX_STRATIFIED_LABEL_COUNT = 16
# Past this fraction of near-duplicates, too few groups have all their keys in a held-out interval.
MAX_REDUNDANT_FRACTION = 0.4


@dataclass(frozen=True, slots=True)
class Group:
    """Rows that stay in one split."""

    rows: list[int]
    keys: tuple[bytes, ...]  # what each member is hashed by; the first represents the group


def compute_fractions(image_count: int) -> dict[SplitName, float]:
    """Return the expected fractions to hold out from train. Neither increases with the count."""
    test_fraction = min(HELD_OUT_FRACTION, MAX_HELD_OUT_COUNT / image_count)
    val_fraction = max(test_fraction, min(MAX_VAL_FRACTION, TARGET_VAL_COUNT / image_count))
    return {"test": test_fraction, "val": val_fraction}


def compute_position(key: bytes, seed: int) -> float:
    """Return the hash of `key` and `seed` as a number in [0, 1)."""
    return int.from_bytes(hashlib.sha256(b"%d:%b" % (seed, key)).digest()[:6]) / 2**48


def assign_groups(
    groups: Sequence[Group],
    sample_list: SampleList,
    fractions: Mapping[SplitName, float],
    remainder: SplitName,
    seed: int,
) -> list[SplitName]:
    """Return each group's split: one of `fractions`, or the `remainder` they are taken from."""

    def find_split(position: float) -> SplitName:
        if position < fractions.get("test", 0):
            return "test"
        return "val" if position >= 1 - fractions.get("val", 0) else remainder

    positions = [compute_position(group.keys[0], seed) for group in groups]
    hashed_splits = [find_split(position) for position in positions]
    key_count = sum(len(group.keys) for group in groups)
    if remainder == "train" and len(groups) >= (1 - MAX_REDUNDANT_FRACTION) * key_count:
        # A member that would train alone may have been trained on before the others were added.
        for index, group in enumerate(groups):
            if any(find_split(compute_position(key, seed)) == remainder for key in group.keys[1:]):
                hashed_splits[index] = remainder

    strata = [
        sorted(members, key=positions.__getitem__) for members in _build_strata(groups, sample_list)
    ]
    reserved_indices: set[int] = set()
    while True:
        splits = [
            remainder if i in reserved_indices else split for i, split in enumerate(hashed_splits)
        ]
        _fill_empty_strata(splits, strata, reserved_indices, fractions)
        new_indices = _select_for_remainder(splits, strata, groups, remainder)
        if not new_indices:
            return splits
        reserved_indices |= new_indices


def _build_strata(groups: Sequence[Group], sample_list: SampleList) -> list[list[int]]:
    """Return the group indices of each label that every split should contain."""
    is_single_label = sample_list.annotation_kind is AnnotationKind.LABEL
    is_stratified = is_single_label or len(sample_list.labels) <= MAX_STRATIFIED_LABEL_COUNT
    strata = defaultdict(list)
    for index, group in enumerate(groups):
        labels = {label for row in group.rows for label in sample_list.samples[row].labels or ("",)}
        for label in labels if is_stratified else {"any" if label else "" for label in labels}:
            strata[label].append(index)
    return [strata[label] for label in sorted(strata)]


def _fill_empty_strata(
    splits: list[SplitName],
    strata: list[list[int]],
    reserved_indices: set[int],
    fractions: Mapping[SplitName, float],
) -> None:
    """Give a stratum's highest group to validation and its lowest to test, where they have none."""
    ends: tuple[tuple[SplitName, int], ...] = (("val", -1), ("test", 0))
    for members in strata:
        available_indices = [index for index in members if index not in reserved_indices]
        for name, end in ends:
            if available_indices and name in fractions and all(splits[i] != name for i in members):
                splits[available_indices[end]] = name


def _select_for_remainder(
    splits: list[SplitName], strata: list[list[int]], groups: Sequence[Group], remainder: SplitName
) -> set[int]:
    """Return groups to move to `remainder`, if it lacks a stratum or has too few images."""
    selected_indices: set[int] = set()
    for members in strata:
        if all(splits[index] != remainder and index not in selected_indices for index in members):
            selected_indices.add(members[len(members) // 2])
    image_counts: Counter[SplitName] = Counter()
    for split, group in zip(splits, groups, strict=True):
        image_counts[split] += len(group.rows)
    if selected_indices or image_counts[remainder] >= MIN_REMAINDER_FRACTION * image_counts.total():
        return selected_indices
    held_out_indices = [index for index, split in enumerate(splits) if split != remainder]
    return {max(held_out_indices, key=lambda index: (len(groups[index].rows), groups[index].keys))}
