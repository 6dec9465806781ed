"""Pin a job's splits to those of the finished job that it extends.

The new job inherits the parent's models, so none of its validation or test images may be one that
the parent trained on, and none of its test images one that the parent validated on.
"""

import csv
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from netlathe.data.leakage import SplitAssignment
from netlathe.data.legacy_splits import reproduce_legacy_splits
from netlathe.data.name_lists import format_name_list
from netlathe.data.samples import SampleList, format_count_note
from netlathe.data.split_checks import HELD_OUT_SPLITS, count_labels
from netlathe.data.split_table import ImageId, SplitTable, read_split_table
from netlathe.errors import InputError
from netlathe.output.layout import REPORT_JSON, SPLITS_CSV, read_report_file
from netlathe.report import DataReport, Report, SplitName


@dataclass(frozen=True)
class PinnedSplits:
    """What a parent job's result records about its splits."""

    data_report: DataReport
    seed: int
    table: SplitTable | None  # None for a result of release 0.1.0
    known_test_labels: dict[int, str]  # by row; with no table, they verify the reproduced splits

    @cached_property
    def digest(self) -> str:
        """The hash of all that decoding depends on here, for a cache key."""
        data_report = self.data_report.model_dump(exclude={"notes"})
        text = json.dumps([data_report, self.seed, self.table, self.known_test_labels])
        return hashlib.sha256(text.encode()).hexdigest()

    def check_classes(self, sample_list: SampleList) -> None:
        """Raise InputError unless `sample_list` has the parent's task, classes and class order."""
        task, labels = self.data_report.task, self.data_report.labels
        if sample_list.task != task:
            raise _make_mismatch_error(f"its task is {sample_list.task}, and was {task}")
        if added_labels := sorted(set(sample_list.labels) - set(labels)):
            raise _make_mismatch_error(f"it has the new classes {format_name_list(added_labels)}")
        if missing_labels := sorted(set(labels) - set(sample_list.labels)):
            raise _make_mismatch_error(f"it lacks the classes {format_name_list(missing_labels)}")
        if sample_list.labels != labels:
            raise _make_mismatch_error(
                f"its classes are not in the order {format_name_list(labels)}"
            )

    def pin_rows(
        self,
        assignment: SplitAssignment,
        digests: Mapping[int, bytes],
        image_ids: Mapping[int, ImageId],
    ) -> None:
        """Move the parent's images to their splits, and pin them there. Other rows only train.

        `assignment` has the dataset's own splits. Raise InputError if the parent's validation or
        test split cannot be restored.
        """
        if self.table is None:
            reproduce_legacy_splits(assignment, digests, self.data_report.left_out, self.seed)
            assignment.pinned_rows = set(assignment.splits)
            self._check_counts(assignment, ("train", *HELD_OUT_SPLITS))
            self._check_known_test_rows(assignment)
        else:
            _apply_table(assignment, self.table, image_ids)
            self._check_counts(assignment, HELD_OUT_SPLITS)
        _check_no_shared_image(assignment, digests)

    def _check_counts(self, assignment: SplitAssignment, splits: tuple[SplitName, ...]) -> None:
        report = self.data_report
        for split in splits:
            rows = assignment.get_rows(split)
            counts = count_labels(assignment.samples, rows)
            comparisons = [("images", len(rows), report.images[split])]
            for label, expected_count in zip(report.labels, report.counts[split], strict=True):
                comparisons.append((f"images of {label!r}", counts[label], expected_count))
            for subject, count, expected_count in comparisons:
                if count != expected_count:
                    raise _make_mismatch_error(
                        f"its {split} split has {count:,} {subject}, and had {expected_count:,}"
                    )

    def _check_known_test_rows(self, assignment: SplitAssignment) -> None:
        """Stratified counts are the same in any row order, so they do not reveal renamed files."""
        for row, label in self.known_test_labels.items():
            if assignment.splits.get(row) != "test" or label not in assignment.samples[row].labels:
                raise _make_mismatch_error("its files are in another order, or were renamed")


def read_pinned_splits(result_directory: Path) -> PinnedSplits:
    """Return the splits of the finished job whose result is in `result_directory`."""
    report = read_report_file(result_directory / REPORT_JSON)
    if report is None:
        raise _make_result_error(REPORT_JSON)
    if not report.data.group_counts:  # absent only from the reports of release 0.1.0
        return PinnedSplits(report.data, report.spec.seed, None, _find_test_labels(report))
    try:
        table = read_split_table(result_directory / SPLITS_CSV)
    except (FileNotFoundError, ValueError, csv.Error) as error:
        raise _make_result_error(SPLITS_CSV) from error
    if Counter(split for _, split in table) != Counter(report.data.images):
        raise _make_result_error(SPLITS_CSV)
    return PinnedSplits(report.data, report.spec.seed, table, {})


def _find_test_labels(report: Report) -> dict[int, str]:
    """Return the misclassified test images' labels by row: a thumbnail is named after its row."""
    details = [model.test_detail for model in report.models if model.test_detail]
    return {
        int(PurePosixPath(mistake.image).stem): report.labels[mistake.label]
        for detail in details
        for mistake in detail.mistakes
    }


def _apply_table(
    assignment: SplitAssignment, table: SplitTable, image_ids: Mapping[int, ImageId]
) -> None:
    rows_by_id = defaultdict(list)  # several rows if both their names and their pixels are equal
    for row in assignment.sort_rows_by_precedence():
        rows_by_id[image_ids[row]].append(row)
    missing_train_files, missing_held_out_files = [], []
    for image_id, split in table:
        if rows_by_id[image_id]:
            row = rows_by_id[image_id].pop(0)
            assignment.splits[row] = split
            assignment.pinned_rows.add(row)
        elif split == "train":
            missing_train_files.append(image_id.file)
        else:
            missing_held_out_files.append(image_id.file)
    if missing_held_out_files:
        raise _make_mismatch_error(
            f"{len(missing_held_out_files):,} validation and test images are missing or "
            f"unreadable, such as {missing_held_out_files[0]!r}"
        )
    assignment.notes += format_count_note(
        missing_train_files, "training images of the parent job", "are gone"
    )
    for row, split in list(assignment.splits.items()):
        # The user holds this image out, so it must not be trained on.
        if split != "train" and row not in assignment.pinned_rows:
            assignment.remove_row(row, "a held-out image that the parent job did not use")


def _check_no_shared_image(assignment: SplitAssignment, digests: Mapping[int, bytes]) -> None:
    """The parent had no image in two splits, so a file must have been overwritten since."""
    first_rows: dict[bytes, int] = {}
    for row in sorted(assignment.pinned_rows):
        first_row = first_rows.setdefault(digests[row], row)
        if assignment.splits[first_row] != assignment.splits[row]:
            first, second = (
                f"{assignment.samples[r].name!r} ({assignment.splits[r]})" for r in (first_row, row)
            )
            raise _make_mismatch_error(f"{first} and {second} are now the same image")


def _make_mismatch_error(difference: str) -> InputError:
    return InputError(
        f"dataset does not match the parent job's splits: {difference}. Restore the dataset, or "
        "run a new job instead of extending this one"
    )


def _make_result_error(filename: str) -> InputError:
    return InputError(
        f"the parent job's {filename} is missing or corrupt, so its splits are unknown: restore "
        "the file, or run a new job instead of extending this one"
    )
