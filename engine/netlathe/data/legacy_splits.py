"""Reproduce the splits of a job of release 0.1.0, whose result has no `splits.csv`.

That release drew test and then validation from the training rows, in row order, with a seeded
generator. The arithmetic and the order of random draws here must stay as they were there.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from netlathe.data.leakage import SplitAssignment
from netlathe.data.samples import SampleRecord
from netlathe.report import LeftOut, SplitName

HELD_OUT_FRACTION, MAX_HELD_OUT_COUNT = 0.15, 10_000
_DRAW_ORDER: tuple[SplitName, ...] = ("test", "val")


def reproduce_legacy_splits(
    assignment: SplitAssignment,
    digests: Mapping[int, bytes],
    left_out: Sequence[LeftOut],
    seed: int,
) -> None:
    """Change `assignment` from the dataset's own splits to those of a 0.1.0 job.

    `left_out` is from the job's report. That release found duplicates after resizing, so its list
    is used and they are not detected again.
    """
    _remove_left_out_rows(assignment, digests, left_out)
    samples = assignment.samples
    for stream_index, split in enumerate(_DRAW_ORDER):
        if assignment.get_rows(split):
            continue
        train_rows = assignment.get_rows("train")
        groups: dict[str | int, list[int]] = defaultdict(list)
        for row in train_rows:
            groups[samples[row].group or row].append(row)
        fraction = min(HELD_OUT_FRACTION, MAX_HELD_OUT_COUNT / max(len(train_rows), 1))
        generator = np.random.default_rng([seed, stream_index])
        rows = _sample_stratified(list(groups.values()), samples, fraction, generator)
        assignment.splits.update(dict.fromkeys(rows, split))


def _remove_left_out_rows(
    assignment: SplitAssignment, digests: Mapping[int, bytes], left_out: Sequence[LeftOut]
) -> None:
    reasons = {entry.file: entry.reason for entry in left_out}
    name_counts = Counter(sample.name for sample in assignment.samples)
    seen_digests = set()
    for row in assignment.sort_rows_by_precedence():
        name = assignment.samples[row].name
        # Of several rows with one name, the entry means the one that repeats another image.
        if name in reasons and (name_counts[name] == 1 or digests[row] in seen_digests):
            assignment.remove_row(row, reasons[name])
        seen_digests.add(digests[row])


def _sample_stratified(
    groups: list[list[int]],
    samples: Sequence[SampleRecord],
    fraction: float,
    generator: np.random.Generator,
) -> set[int]:
    """Return the rows of whole groups that hold `fraction` of each label, and never all of one.

    The rarest label selects its groups first, as in iterative stratification (Sechidis, Tsoumakas
    and Vlahavas, 2011).
    """

    def count_labels(rows: Iterable[int]) -> Counter[str | None]:
        return Counter(label for row in rows for label in samples[row].labels or (None,))

    group_indices_by_label = defaultdict(list)
    for index, rows in enumerate(groups):
        for label in count_labels(rows):
            group_indices_by_label[label].append(index)
    total_counts = count_labels(row for rows in groups for row in rows)
    max_group_size = max(fraction * sum(map(len, groups)), 1)
    selected_counts: Counter[str | None] = Counter()
    selected_rows: set[int] = set()
    visited_indices: set[int] = set()

    def select_group(rows: list[int]) -> bool:
        counts = count_labels(rows)
        exhausts_label = any(selected_counts[k] + counts[k] >= total_counts[k] for k in counts)
        if rows[0] in selected_rows or exhausts_label:
            return False
        selected_counts.update(counts)
        selected_rows.update(rows)
        return True

    for label in sorted(total_counts, key=total_counts.__getitem__):
        target_count = max(round(fraction * total_counts[label]), 1)
        indices = generator.permutation(group_indices_by_label[label]).tolist()
        for rows in (groups[index] for index in indices if index not in visited_indices):
            if selected_counts[label] >= target_count:
                break
            midpoint_count = selected_counts[label] + count_labels(rows)[label] / 2
            if len(rows) <= max_group_size and midpoint_count <= target_count:
                select_group(rows)
        if not selected_counts[label]:
            for rows in sorted((groups[index] for index in indices), key=len):
                if select_group(rows):
                    break
        visited_indices.update(indices)
    return selected_rows
