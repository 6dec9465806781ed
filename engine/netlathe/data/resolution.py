"""Resolve a dataset reference: a source locates the files, and a format reader parses them."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from netlathe.data.annotation_kind import AnnotationKind
from netlathe.data.digests import hash_values
from netlathe.data.files import DatasetFiles
from netlathe.data.formats.detection import select_reader
from netlathe.data.samples import DatasetOptions, ResolvedDataset, SampleList
from netlathe.data.sources.base import DeferredFiles, SourceContent, remove_confinement
from netlathe.data.sources.registry import locate_dataset
from netlathe.errors import InputError
from netlathe.references import Scheme, get_scheme
from netlathe.spec import Limits, TaskName


def find_dataset(
    reference: str,
    limits: Limits,
    task: TaskName | None = None,
    group_by: str | None = None,
    label_column: str | tuple[str, ...] | None = None,
    ignore_index: int | None = None,
) -> ResolvedDataset:
    """Return the dataset that `reference` names. Unpacking and downloads wait for its `read`."""
    label_columns = (label_column,) if isinstance(label_column, str) else label_column or ()
    options = DatasetOptions(limits, task, group_by, label_columns, ignore_index)
    try:
        dataset = _resolve_content(locate_dataset(reference, options), options)
    except (OSError, RuntimeError) as error:  # `~user` raises RuntimeError for an unknown user
        if get_scheme(reference) is not Scheme.PATH:
            raise
        raise InputError(
            f"cannot read the dataset {reference!r} ({error}): check the path"
        ) from None
    digest = hash_values([dataset.digest, replace(options, limits=remove_confinement(limits))])
    return ResolvedDataset(digest, partial(_read_for_task, dataset, options))


def _resolve_content(content: SourceContent, options: DatasetOptions) -> ResolvedDataset:
    if isinstance(content, DatasetFiles):
        reader = select_reader(content, options)
        return ResolvedDataset(reader.compute_digest(), reader.read_samples)
    if isinstance(content, DeferredFiles):
        return ResolvedDataset(content.digest, partial(_read_deferred_files, content, options))
    return content


def _read_deferred_files(
    deferred: DeferredFiles, options: DatasetOptions, scratch_directory: Path
) -> SampleList:
    reader_directory = scratch_directory / "work"
    reader_directory.mkdir(parents=True)
    content = deferred.fetch(scratch_directory / "copy")
    sample_list = _resolve_content(content, options).read(reader_directory)
    sample_list.notes.extend(deferred.notes)
    return sample_list


def _read_for_task(
    dataset: ResolvedDataset, options: DatasetOptions, scratch_directory: Path
) -> SampleList:
    sample_list = dataset.read(scratch_directory).resolve_task(options.annotation_kind)
    if options.ignore_index is not None and sample_list.annotation_kind is not AnnotationKind.MASK:
        raise InputError(
            f"ignore_index={options.ignore_index} applies only to masks, but the task is "
            f"{sample_list.task}: unset it"
        )
    return sample_list
