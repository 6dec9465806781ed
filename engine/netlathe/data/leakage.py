"""Remove the images that would put one original, or one group, into two splits."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from netlathe.data.samples import SampleRecord
from netlathe.errors import InputError
from netlathe.report import LeftOut, SplitName


@dataclass
class SplitAssignment:
    """The split of each row in use. In a conflict, the row of the lowest precedence value stays."""

    samples: Sequence[SampleRecord]
    splits: dict[int, SplitName]
    precedence: Mapping[int, int]
    left_out: list[LeftOut] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    pinned_rows: set[int] = field(default_factory=set)  # a parent job's, which are never removed

    def get_rows(self, name: SplitName) -> list[int]:
        """Return the rows of one split, in ascending order."""
        return [row for row, split in self.splits.items() if split == name]

    def sort_rows_by_precedence(self) -> list[int]:
        """Return all rows, beginning with those that a conflict keeps."""
        return sorted(self.splits, key=self.precedence.__getitem__)

    def remove_row(self, row: int, reason: str) -> None:
        """Leave a row out of its split and record `reason`, unless the row is pinned."""
        if row in self.pinned_rows:
            return
        del self.splits[row]
        self.left_out.append(LeftOut(file=self.samples[row].name, reason=reason))


def remove_duplicates(assignment: SplitAssignment, digests: Mapping[int, bytes]) -> None:
    """Keep one copy of an image, or none if its labels conflict. A given test split stays whole."""
    samples = assignment.samples
    rows_by_digest = defaultdict(list)
    for row in assignment.sort_rows_by_precedence():
        rows_by_digest[digests[row]].append(row)
    for rows in rows_by_digest.values():
        if len(rows) == 1:
            continue
        first_sample, first_split = samples[rows[0]], assignment.splits[rows[0]]
        conflict = next(
            (samples[r] for r in rows if samples[r].labels != first_sample.labels), None
        )
        if conflict and first_split == "test":
            assignment.notes.append(
                f"{first_sample.name!r} is also {conflict.name!r}: check its label."
            )
        # Each group keeps its copy for now, so that row order does not choose between them.
        seen_groups = set()
        for row in rows:
            sample = samples[row]
            mismatch = conflict if sample.labels == first_sample.labels else first_sample
            is_kept = first_split == "test" or not (mismatch or sample.group in seen_groups)
            seen_groups.add(sample.group)
            if not is_kept or assignment.splits[row] != first_split:
                detail = ", under another label" if mismatch else ""
                original_name = (mismatch or first_sample).name
                assignment.remove_row(row, f"the same image as {original_name!r}{detail}")


def separate_named_groups(assignment: SplitAssignment) -> None:
    """Keep each `group_by` group in one of the given splits."""
    total_counts = Counter(assignment.splits.values())
    removed_counts = Counter[SplitName]()
    group_splits: dict[str, SplitName] = {}
    for row in assignment.sort_rows_by_precedence():
        sample, split = assignment.samples[row], assignment.splits[row]
        if sample.group is None or group_splits.setdefault(sample.group, split) == split:
            continue
        reason = f"its group, {sample.group!r}, is in the {group_splits[sample.group]} split"
        assignment.remove_row(row, reason)
        removed_counts[split] += 1
        if 2 * removed_counts[split] > total_counts[split]:
            raise InputError(
                f"most of the {split} split shares its groups with another, such as "
                f"{sample.name!r} ({reason}): split the dataset by group, or give it with no "
                "splits"
            )


def separate_near_duplicates(assignment: SplitAssignment, cluster_ids: Sequence[int]) -> None:
    """Keep each cluster of near-duplicates in one split."""
    first_rows: dict[int, int] = {}
    for row in assignment.sort_rows_by_precedence():
        first_row = first_rows.setdefault(cluster_ids[row], row)
        if (split := assignment.splits[first_row]) != assignment.splits[row]:
            name = assignment.samples[first_row].name
            assignment.remove_row(row, f"a near-duplicate of {name!r} in the {split} split")
