"""Read a job's datasets and decode them into the step's directory, through the cache."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from netlathe.cache import compute_cache_key
from netlathe.data.decoded_dataset import DatasetSplit, DecodedDataset
from netlathe.data.decoding import DatasetInfo, decode_dataset, decode_rows, read_dataset_info
from netlathe.data.holdout import align_holdout
from netlathe.data.pinned_splits import PinnedSplits
from netlathe.data.preprocessing import Preprocessing
from netlathe.data.resolution import find_dataset
from netlathe.data.samples import SampleList
from netlathe.errors import InputError
from netlathe.pipeline.artifacts import DATASET
from netlathe.pipeline.runtime import JobData, StepRuntime
from netlathe.spec import JobSpec

DATASET_INFO_FILENAME = "dataset_info.json"


class DatasetLoader:
    """A resolved dataset whose images are unpacked or downloaded only on a cache miss."""

    data: JobData  # set by `decode_images`

    def __init__(
        self,
        spec: JobSpec,
        runtime: StepRuntime,
        scratch_directory: Path,
        pinned_splits: PinnedSplits | None,
    ) -> None:
        self._spec, self._runtime = spec, runtime
        self._scratch_directory, self._pinned_splits = scratch_directory, pinned_splits
        options = spec.task, spec.group_by, spec.label_column, spec.ignore_index
        self._dataset = find_dataset(spec.dataset, runtime.reporter.context.limits, *options)
        self._holdout_dataset = None
        if spec.holdout_dataset:
            with _prefix_holdout_errors():
                limits = runtime.reporter.context.limits
                self._holdout_dataset = find_dataset(spec.holdout_dataset, limits, *options)

    @property
    def digest(self) -> str:
        """The hash of the datasets' content and of the options that they are read with."""
        holdout = self._holdout_dataset
        return compute_cache_key(self._dataset.digest, holdout.digest if holdout else None)

    @property
    def train_digest(self) -> str:
        """The hash of the decoded training images and their order."""
        return compute_cache_key(self.digest, self.data.dataset.index.rows["train"])

    @cached_property
    def samples(self) -> SampleList:
        """The dataset's samples. The first access unpacks or downloads them."""
        return self._dataset.read(Path(mkdtemp(dir=self._scratch_directory)))

    @cached_property
    def holdout_samples(self) -> SampleList | None:
        """The holdout dataset's samples, or None if the job has no holdout dataset."""
        if not self._holdout_dataset:
            return None
        with _prefix_holdout_errors():
            holdout = self._holdout_dataset.read(Path(mkdtemp(dir=self._scratch_directory)))
        return align_holdout(self.samples, holdout)

    @cached_property
    def info(self) -> DatasetInfo:
        """The task, labels and typical image size, which are known before decoding."""
        key = compute_cache_key("dataset_info", self.digest)
        directory = self._scratch_directory / "info"
        if not self._runtime.cache.fetch_entry(key, directory):
            directory.mkdir()
            text = read_dataset_info(self.samples).model_dump_json()
            (directory / DATASET_INFO_FILENAME).write_text(text, encoding="utf-8")
            self._runtime.cache.store_entry(key, directory)
        return DatasetInfo.model_validate_json((directory / DATASET_INFO_FILENAME).read_bytes())

    def decode_images(self, preprocessing: Preprocessing) -> str:
        """Fill the step's data directory, replacing an earlier one, and return its cache key."""
        runtime, reporter = self._runtime, self._runtime.reporter
        pinned = self._pinned_splits
        directory = runtime.artifacts.output_directory / DATASET
        key = compute_cache_key(
            "data", self.digest, repr(preprocessing), pinned.digest if pinned else self._spec.seed
        )
        if directory.exists():
            shutil.rmtree(directory)
        if runtime.cache.fetch_entry(key, directory):
            reporter.log_message("Reused the decoded data of an earlier job.")
        else:
            progress = partial(reporter.report_progress, "decoding images")
            limits = reporter.context.limits
            seed, holdout = self._spec.seed, self.holdout_samples
            decode_dataset(
                self.samples, preprocessing, seed, limits, directory, progress, holdout, pinned
            )
            runtime.cache.store_entry(key, directory)
        self.data = JobData(runtime, self._spec.metric)
        report = self.data.report
        counts = " + ".join(f"{report.images[name]:,} {name}" for name in ("train", "val", "test"))
        size = " x ".join(map(str, preprocessing.input_size[1:]))
        classes = f"{len(report.labels):,} {self.data.task.label_noun}"
        reporter.log_message(f"{classes}; {counts} images at {size} px.")
        return key

    def decode_rows(self, rows: Sequence[int], preprocessing: Preprocessing) -> DatasetSplit:
        """Return `rows` of the decoded dataset, in that order, with another `preprocessing`."""
        context = self._runtime.reporter.context
        sample_lists = [samples for samples in (self.samples, self.holdout_samples) if samples]
        directory = Path(mkdtemp(dir=self._scratch_directory))
        decode_rows(
            sample_lists, rows, self.data.dataset.index, preprocessing, context.limits, directory
        )
        return DecodedDataset(directory, self._runtime.device, context.oom_retry_count).get_split(
            "train"
        )


@contextmanager
def _prefix_holdout_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"holdout_dataset: {error}") from error


@contextmanager
def open_dataset(
    spec: JobSpec, runtime: StepRuntime, pinned_splits: PinnedSplits | None = None
) -> Iterator[DatasetLoader]:
    """Yield the job's dataset. Its temporary files are deleted on exit."""
    runtime.reporter.report_progress("reading the dataset")
    with TemporaryDirectory(dir=runtime.artifacts.output_directory) as scratch_directory:
        yield DatasetLoader(spec, runtime, Path(scratch_directory), pinned_splits)
