"""Decode and split a sample list once, into the directory that a `DecodedDataset` opens."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from netlathe.data.annotation_kind import AnnotationKind
from netlathe.data.decoded_dataset import INDEX_FILENAME, DatasetIndex
from netlathe.data.holdout import concatenate_sample_lists
from netlathe.data.intensity import fit_intensity_range
from netlathe.data.pinned_splits import PinnedSplits
from netlathe.data.pixel_files import PixelWriter, measure_typical_size
from netlathe.data.preprocessing import Preprocessing
from netlathe.data.samples import SampleList
from netlathe.data.split_checks import count_labels, describe_metric_errors
from netlathe.data.split_table import make_image_ids, write_split_table
from netlathe.data.splits import make_splits, restore_splits
from netlathe.output.layout import SPLITS_CSV
from netlathe.report import DataReport
from netlathe.spec import Limits, TaskName


class DatasetInfo(BaseModel):
    """The properties of a dataset that its preprocessing is chosen by."""

    task: TaskName
    labels: list[str]
    typical_size: tuple[int, int]  # the median height and width


def read_dataset_info(sample_list: SampleList) -> DatasetInfo:
    """Return the task, labels and median image size, from a few image headers."""
    typical_size = measure_typical_size(sample_list.samples)
    return DatasetInfo(task=sample_list.task, labels=sample_list.labels, typical_size=typical_size)


def decode_dataset(
    sample_list: SampleList,
    preprocessing: Preprocessing,
    seed: int,
    limits: Limits,
    directory: Path,
    report_progress: Callable[[float], None],
    holdout: SampleList | None = None,
    pinned_splits: PinnedSplits | None = None,
) -> None:
    """Decode and split `sample_list` into the new `directory`.

    `holdout` is a result of `align_holdout`; its rows follow those of `sample_list`. With
    `pinned_splits`, `seed` is unused, and `preprocessing` must be the parent job's: its intensity
    range is kept.
    """
    directory.mkdir(parents=True)
    sample_lists = [sample_list, holdout] if holdout else [sample_list]
    dataset_row_count = len(sample_list.samples)
    samples = concatenate_sample_lists(sample_lists).samples
    if pinned_splits:
        pinned_splits.check_classes(sample_list)
    else:
        preprocessing = fit_intensity_range(preprocessing, samples, limits.image_pixels)
    writer = PixelWriter(directory, len(samples), preprocessing, limits, report_progress)
    sample_list = concatenate_sample_lists([writer.append_samples(part) for part in sample_lists])
    samples, labels = sample_list.samples, sample_list.labels
    fingerprints = writer.fingerprints
    holdout_start = dataset_row_count if holdout else None
    image_ids = make_image_ids(samples, fingerprints.digests, dataset_row_count)
    if pinned_splits:
        splits = restore_splits(sample_list, fingerprints, pinned_splits, image_ids, holdout_start)
    else:
        splits = make_splits(sample_list, fingerprints, seed, holdout_start)
    counts = {name: count_labels(samples, rows) for name, rows in splits.rows.items()}
    report = DataReport(
        labels=labels,
        counts={name: [count[label] for label in labels] for name, count in counts.items()},
        image_size=preprocessing.image_size,
        task=sample_list.task,
        images={name: len(rows) for name, rows in splits.rows.items()},
        group_counts=splits.group_counts,
        left_out=sample_list.left_out + splits.left_out,
        notes=sample_list.notes + splits.notes,
    )
    report.notes += describe_metric_errors(report)
    index = DatasetIndex(
        report=report,
        preprocessing=preprocessing,
        rows=splits.rows,
        targets={name: _encode_labels(sample_list, rows) for name, rows in splits.rows.items()},
        evaluates_on_train_images=splits.evaluates_on_train_images,
        is_single_split=splits.is_single_split,
    )
    write_split_table(directory / SPLITS_CSV, image_ids, splits.rows)
    (directory / INDEX_FILENAME).write_text(index.model_dump_json(), encoding="utf-8")


def decode_rows(
    sample_lists: list[SampleList],
    rows: Sequence[int],
    index: DatasetIndex,
    preprocessing: Preprocessing,
    limits: Limits,
    directory: Path,
) -> None:
    """Decode `rows` of `index` with another preprocessing, as the train split of `directory`.

    `sample_lists` are the dataset's and the holdout dataset's, as `index` was decoded from them.
    """
    intensity_range = index.preprocessing.intensity_range
    preprocessing = preprocessing.model_copy(update={"intensity_range": intensity_range})
    sorted_rows = sorted(set(rows))
    writer = PixelWriter(directory, len(sorted_rows), preprocessing, limits, lambda _: None)
    parts = []
    start = 0
    for sample_list in sample_lists:
        end = start + len(sample_list.samples)
        samples = [sample_list.samples[row - start] for row in sorted_rows if start <= row < end]
        if samples:
            subset = replace(sample_list, samples=samples, declared_labels=sample_list.labels)
            parts.append(writer.append_samples(subset))
        start = end
    new_row_by_row = {row: new_row for new_row, row in enumerate(sorted_rows)}
    new_rows = [new_row_by_row[row] for row in rows]
    targets = _encode_labels(concatenate_sample_lists(parts), new_rows)
    changes = {
        "preprocessing": preprocessing,
        "rows": {"train": new_rows},
        "targets": {"train": targets},
    }
    text = index.model_copy(update=changes).model_dump_json()
    (directory / INDEX_FILENAME).write_text(text, encoding="utf-8")


def _encode_labels(sample_list: SampleList, rows: list[int]) -> list[int | list[int]]:
    indices = (
        sorted(sample_list.class_indices[name] for name in sample_list.samples[row].labels)
        for row in rows
    )
    is_single_label = sample_list.annotation_kind is AnnotationKind.LABEL
    return [labels[0] if is_single_label else labels for labels in indices]
