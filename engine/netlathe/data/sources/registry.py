"""The dataset source for each reference scheme."""

from collections.abc import Callable

from netlathe.data.samples import DatasetOptions
from netlathe.data.sources.base import SourceContent
from netlathe.data.sources.builtin import locate_sample_dataset, locate_torchvision_dataset
from netlathe.data.sources.local import locate_local_dataset
from netlathe.data.sources.s3 import locate_s3_dataset
from netlathe.errors import InputError
from netlathe.references import Scheme, parse_dataset_reference


def _locate_hub_dataset(reference: str, options: DatasetOptions) -> SourceContent:
    # huggingface_hub and pyarrow are slow to import, and most jobs need neither.
    from netlathe.data.sources.hub import locate_hub_dataset

    return locate_hub_dataset(reference, options)


SOURCES: dict[Scheme, Callable[[str, DatasetOptions], SourceContent]] = {
    Scheme.PATH: locate_local_dataset,
    Scheme.S3: locate_s3_dataset,
    Scheme.HUGGING_FACE: _locate_hub_dataset,
    Scheme.TORCHVISION: locate_torchvision_dataset,
    Scheme.SAMPLE: locate_sample_dataset,
}


def locate_dataset(reference: str, options: DatasetOptions) -> SourceContent:
    """Return the files or samples at `reference`."""
    scheme = parse_dataset_reference(reference).scheme
    if scheme not in SOURCES:
        raise InputError(
            f"only a netlathe server can resolve the dataset {reference!r}: submit the job to "
            "that server, or use a local path"
        )
    return SOURCES[scheme](reference, options)
