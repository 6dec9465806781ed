"""Divide a dataset into train, validation and test, so that no trained-on image is scored."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from netlathe.data.fingerprints import Fingerprints
from netlathe.data.leakage import (
    SplitAssignment,
    remove_duplicates,
    separate_named_groups,
    separate_near_duplicates,
)
from netlathe.data.near_duplicates import Clusters, cluster_near_duplicates
from netlathe.data.pinned_splits import PinnedSplits
from netlathe.data.samples import SampleList, format_count_note
from netlathe.data.split_assignment import (
    MAX_HELD_OUT_COUNT,
    Group,
    assign_groups,
    compute_fractions,
)
from netlathe.data.split_checks import (
    HELD_OUT_SPLITS,
    check_train_split,
    count_labels,
    describe_rare_classes,
    find_metric_error,
)
from netlathe.data.split_table import ImageId
from netlathe.errors import InputError
from netlathe.report import LeftOut, SplitName

SPLIT_NAMES: tuple[SplitName, ...] = ("train", "val", "test")
_SPLIT_PRECEDENCE = {"test": 1, "val": 2, "train": 3}
_LOWEST_PRECEDENCE = 4


@dataclass(frozen=True)
class DatasetSplits:
    """The rows of each split, and their entries in the report."""

    rows: dict[SplitName, list[int]]
    group_counts: dict[SplitName, list[int]]  # by label
    left_out: list[LeftOut]
    notes: list[str]
    evaluates_on_train_images: bool
    is_single_split: bool


def make_splits(
    sample_list: SampleList, fingerprints: Fingerprints, seed: int, holdout_start: int | None = None
) -> DatasetSplits:
    """Split the readable rows. Those from `holdout_start` on are the holdout dataset's."""
    has_holdout = holdout_start is not None
    is_single_split = _is_single_split(sample_list, holdout_start)
    assignment = _assign_predefined_splits(
        sample_list, fingerprints, holdout_start, is_single_split
    )
    clusters = cluster_near_duplicates(sample_list, fingerprints)
    remove_duplicates(assignment, fingerprints.digests)
    separate_named_groups(assignment)
    separate_near_duplicates(assignment, clusters.ids)
    if holdout_start is not None:
        _check_holdout_overlap(assignment, sum(r >= holdout_start for r in fingerprints.digests))
    check_train_split(sample_list, assignment.get_rows("train"))

    def divide_split(
        source_split: SplitName, fractions: dict[SplitName, float]
    ) -> dict[SplitName, list[int]]:
        groups = _build_groups(
            assignment.get_rows(source_split), sample_list, fingerprints, clusters
        )
        rows_by_split: dict[SplitName, list[int]] = {
            name: [] for name in (source_split, *fractions)
        }
        names = assign_groups(groups, sample_list, fractions, source_split, seed)
        for group, name in zip(groups, names, strict=True):
            rows_by_split[name] += group.rows
        return rows_by_split

    missing_splits = [name for name in HELD_OUT_SPLITS if not assignment.get_rows(name)]
    source_split: SplitName = "train"
    rows_by_split = {}
    if len(missing_splits) == 1:
        source_split = "val" if missing_splits == ["test"] else "test"
        fraction = min(0.5, MAX_HELD_OUT_COUNT / len(assignment.get_rows(source_split)))
        rows_by_split = divide_split(source_split, {missing_splits[0]: fraction})
        if not has_holdout and not all(
            _supports_metric(sample_list, rows) for rows in rows_by_split.values()
        ):
            assignment.notes.append(f"The {source_split} split is too small to be divided in two.")
            source_split = "train"
    if missing_splits and source_split == "train":
        # Counted with the removed rows, since an added image can cause others to be removed.
        fractions = compute_fractions(len(set(fingerprints.digests.values())))
        rows_by_split = divide_split(
            source_split, {name: fractions[name] for name in missing_splits}
        )
    for name in missing_splits:
        _check_not_empty(sample_list, name, rows_by_split[name])
        assignment.splits.update(dict.fromkeys(rows_by_split[name], name))
        origin = "holdout" if has_holdout else source_split
        assignment.notes.append(
            f"No {name} split was given; {len(rows_by_split[name]):,} {origin} images were held "
            "out for it."
        )

    # Near-duplicates in different `group_by` groups may now be in different splits.
    assignment.precedence = {r: SPLIT_NAMES.index(name) for r, name in assignment.splits.items()}
    separate_near_duplicates(assignment, clusters.ids)
    evaluates_on_train_images = bool(missing_splits) and source_split == "train"
    return _summarize_splits(
        assignment, sample_list, clusters, evaluates_on_train_images, is_single_split
    )


def restore_splits(
    sample_list: SampleList,
    fingerprints: Fingerprints,
    pinned_splits: PinnedSplits,
    image_ids: Mapping[int, ImageId],
    holdout_start: int | None = None,
) -> DatasetSplits:
    """Return a parent job's splits. A new image trains, unless that would leak a held-out one."""
    is_single_split = _is_single_split(sample_list, holdout_start)
    assignment = _assign_predefined_splits(
        sample_list, fingerprints, holdout_start, is_single_split
    )
    predefined_train_rows = assignment.get_rows("train")
    pinned_splits.pin_rows(assignment, fingerprints.digests, image_ids)
    evaluates_on_train_images = any(
        assignment.splits.get(row) in HELD_OUT_SPLITS for row in predefined_train_rows
    )

    assignment.precedence = {
        row: _SPLIT_PRECEDENCE[split] if row in assignment.pinned_rows else _LOWEST_PRECEDENCE
        for row, split in assignment.splits.items()
    }
    clusters = cluster_near_duplicates(sample_list, fingerprints)
    remove_duplicates(assignment, fingerprints.digests)
    separate_named_groups(assignment)
    separate_near_duplicates(assignment, clusters.ids)
    check_train_split(sample_list, assignment.get_rows("train"))
    assignment.notes.append("The validation and test splits are those of the parent job.")
    new_rows = sorted(assignment.splits.keys() - assignment.pinned_rows)
    new_names = [sample_list.samples[row].name for row in new_rows]
    assignment.notes += format_count_note(new_names, "new images", "were added to the train split")
    return _summarize_splits(
        assignment, sample_list, clusters, evaluates_on_train_images, is_single_split
    )


def _is_single_split(sample_list: SampleList, holdout_start: int | None) -> bool:
    return holdout_start is None and len({sample.split for sample in sample_list.samples}) == 1


def _summarize_splits(
    assignment: SplitAssignment,
    sample_list: SampleList,
    clusters: Clusters,
    evaluates_on_train_images: bool,
    is_single_split: bool,
) -> DatasetSplits:
    rows = {name: assignment.get_rows(name) for name in SPLIT_NAMES}
    notes = assignment.notes + _describe_clusters(assignment, clusters)
    notes += describe_rare_classes(sample_list, rows)
    group_counts = {name: _count_groups(rows[name], sample_list, clusters) for name in SPLIT_NAMES}
    return DatasetSplits(
        rows, group_counts, assignment.left_out, notes, evaluates_on_train_images, is_single_split
    )


def _assign_predefined_splits(
    sample_list: SampleList,
    fingerprints: Fingerprints,
    holdout_start: int | None,
    is_single_split: bool,
) -> SplitAssignment:
    if holdout_start is None and {sample.split for sample in sample_list.samples} == {
        "val",
        "test",
    }:
        raise InputError(
            "dataset has val and test splits but no train split: give the training images as "
            "dataset, and these as holdout_dataset"
        )
    splits: dict[int, SplitName] = {}
    precedence = {}
    for row in fingerprints.digests:
        predefined_split = sample_list.samples[row].split
        if holdout_start is not None and row < holdout_start:
            # The source was trained on the train split, so that has precedence over holdout.
            splits[row] = "train"
            precedence[row] = 0 if predefined_split == "train" else _LOWEST_PRECEDENCE
        else:
            splits[row] = "train" if is_single_split else predefined_split
            precedence[row] = _SPLIT_PRECEDENCE[predefined_split]
    return SplitAssignment(sample_list.samples, splits, precedence)


def _build_groups(
    rows: list[int], sample_list: SampleList, fingerprints: Fingerprints, clusters: Clusters
) -> list[Group]:
    """Return the `group_by` groups, and the near-duplicate clusters of the other rows."""
    rows_by_group: dict[str | int, list[int]] = defaultdict(list)
    for row in rows:
        rows_by_group[sample_list.samples[row].group or clusters.ids[row]].append(row)

    def rank_as_original(row: int) -> tuple[int, bool, bytes]:
        """A smaller or lossy copy that is added later does not become the representative."""
        pixel_count = int(fingerprints.sizes[row].prod())
        return -pixel_count, not fingerprints.is_lossless[row], fingerprints.digests[row]

    groups = []
    for name, group_rows in rows_by_group.items():
        if isinstance(name, str):
            keys = [ascii(name).encode()]
        else:
            if len(group_rows) > 1:
                group_rows.sort(key=rank_as_original)
            keys = [clusters.roboflow_keys.get(r, fingerprints.digests[r]) for r in group_rows]
        groups.append(Group(group_rows, tuple(dict.fromkeys(keys))))
    return groups


def _count_groups(rows: list[int], sample_list: SampleList, clusters: Clusters) -> list[int]:
    """Return for each label the number of groups and clusters that it occurs in."""
    groups: dict[str, set[str | int]] = defaultdict(set)
    for row in rows:
        for label in sample_list.samples[row].labels:
            groups[label].add(sample_list.samples[row].group or clusters.ids[row])
    return [len(groups[label]) for label in sample_list.labels]


def _supports_metric(sample_list: SampleList, rows: list[int]) -> bool:
    return not find_metric_error(
        sample_list.task, count_labels(sample_list.samples, rows), len(rows)
    )


def _check_not_empty(sample_list: SampleList, name: SplitName, rows: list[int]) -> None:
    if not rows:
        has_groups = any(sample.group for sample in sample_list.samples)
        units = "groups" if has_groups else "different images"
        raise InputError(
            f"there are too few {units} to hold any out as the {name} split: give at least three "
            "of each class (near-duplicates count as one), or two in holdout_dataset"
        )


def _check_holdout_overlap(assignment: SplitAssignment, holdout_count: int) -> None:
    kept_count = sum(split != "train" for split in assignment.splits.values())
    if 2 * kept_count < holdout_count:
        example = assignment.left_out[0]
        raise InputError(
            f"{holdout_count - kept_count:,} of the {holdout_count:,} images of holdout_dataset "
            f"are duplicates, such as {example.file!r} ({example.reason}): give images that are "
            "not in dataset, and that the model was not trained on"
        )


def _describe_clusters(assignment: SplitAssignment, clusters: Clusters) -> list[str]:
    sizes = [n for n in Counter(clusters.ids[row] for row in assignment.splits).values() if n > 1]
    cluster_splits = {(clusters.ids[row], split) for row, split in assignment.splits.items()}
    leaked_names = [
        assignment.samples[row].name
        for row, split in assignment.splits.items()
        if split != "train" and (clusters.ids[row], "train") in cluster_splits
    ]
    notes = []
    if leaked_names:  # possible in pinned splits: release 0.1.0 did not detect near-duplicates
        detail = "have a near-duplicate in the train split, which can inflate the scores"
        notes += format_count_note(leaked_names, "held-out images", detail)
    elif sizes:
        notes.append(
            f"{sum(sizes):,} images are near-duplicates, in {len(sizes):,} clusters that each "
            "stay in one split."
        )
    names = [assignment.samples[row].name for row in clusters.unresolved_rows]
    detail = "are almost identical to too many others to be clustered; group_by can group them"
    return notes + format_count_note(names, "images", detail)
