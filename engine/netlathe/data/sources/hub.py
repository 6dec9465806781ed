"""A Hugging Face dataset: `hf:OWNER/NAME[/SUBSET][@REVISION]`."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from huggingface_hub import DatasetInfo, HfApi, hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, RevisionNotFoundError
from huggingface_hub.hf_api import RepoFile
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from netlathe.data.files import PARQUET_SUFFIX, DatasetFiles, SubsetFiles
from netlathe.data.formats.dataset_card import CARD_FILENAME, MAX_CARD_BYTES, select_subset
from netlathe.data.formats.parquet import check_parquet_task, select_default_subset
from netlathe.data.formats.parquet_schema import check_no_geometry
from netlathe.data.name_lists import format_name_list
from netlathe.data.samples import DatasetOptions
from netlathe.data.sources.base import DeferredFiles
from netlathe.errors import InputError
from netlathe.references import parse_dataset_reference

PARQUET_REVISION = "refs/convert/parquet"  # the hub's automatic parquet conversion of a dataset
TIMEOUT_SECONDS = 30
MAX_ATTEMPTS = 3
FIRST_RETRY_DELAY_SECONDS = 1
RETRY_BACKOFF_FACTOR = 4
RETRYABLE_STATUS_CODES = (429, 500, 502, 503, 504)
MAX_SUMMARY_FILES = 1000  # above this count, `dataset_info` may omit files
DOWNLOAD_THREAD_COUNT = 8


@dataclass(frozen=True)
class _Snapshot:
    """The files of one commit of a dataset repository."""

    repository: str
    commit: str
    file_sizes: dict[str, int]

    def download_file(self, name: str) -> Path:
        """Return the file's path in the Hugging Face cache."""
        path = hf_hub_download(self.repository, name, repo_type="dataset", revision=self.commit)
        return Path(path)


def locate_hub_dataset(reference: str, options: DatasetOptions) -> DeferredFiles:
    """Return the parquet files of a repository's subset, identified by the commit."""
    check_parquet_task(options)
    parsed = parse_dataset_reference(reference)
    with _translate_hub_errors(reference):
        snapshot = _fetch_snapshot(parsed.name, parsed.revision)
    subset_files = _select_files(reference, snapshot, parsed.subset)
    if not subset_files and not parsed.revision:
        with _translate_hub_errors(reference), suppress(RevisionNotFoundError):
            snapshot = _fetch_snapshot(parsed.name, PARQUET_REVISION)
        subset_files = _select_files(reference, snapshot, parsed.subset)
    if not subset_files:
        raise InputError(f"{reference} has no parquet files: download it, and pass its directory")
    max_bytes = options.limits.unpacked_bytes
    if sum(snapshot.file_sizes[name] for name in subset_files) > max_bytes:
        raise InputError(f"{reference} exceeds the limit of {max_bytes:,} bytes: download a subset")
    notes = []
    if any("/partial-" in name for name in subset_files):
        notes.append("The hub's parquet conversion holds only a part of this dataset.")
    download = partial(_download_subset, reference, snapshot, subset_files, options)
    digest = f"hf:{parsed.name}/{parsed.subset}@{snapshot.commit}"
    return DeferredFiles(digest, lambda _: download(), notes)


def _download_subset(
    reference: str, snapshot: _Snapshot, subset_files: SubsetFiles, options: DatasetOptions
) -> DatasetFiles:
    # Not `snapshot_download`: when the hub fails, it returns whatever an earlier job fetched.
    first_name, *other_names = subset_files
    with _translate_hub_errors(reference):
        first_path = snapshot.download_file(first_name)
    if not options.label_column:  # fail before the other files are downloaded
        check_no_geometry(first_path, first_name)
    with _translate_hub_errors(reference), ThreadPoolExecutor(DOWNLOAD_THREAD_COUNT) as pool:
        list(pool.map(snapshot.download_file, other_names))
    root = first_path.parents[first_name.count("/")]
    return DatasetFiles(root, root, selected_parquet=subset_files)


def _select_files(reference: str, snapshot: _Snapshot, subset: str | None) -> SubsetFiles:
    """Return the subset's parquet files: by the card's `configs`, or else by directory."""
    names = sorted(name for name in snapshot.file_sizes if name.endswith(PARQUET_SUFFIX))
    hint = f"select one, as in hf:{snapshot.repository}/SUBSET"
    if not names:
        return {}
    if snapshot.file_sizes.get(CARD_FILENAME, MAX_CARD_BYTES) < MAX_CARD_BYTES:
        with _translate_hub_errors(reference):
            card_path = snapshot.download_file(CARD_FILENAME)
        if (selected := select_subset(card_path.read_bytes(), names, subset, hint)) is not None:
            return selected
    if subset:
        directories = sorted({name.rpartition("/")[0] for name in names})
        names = [name for name in names if subset in name.split("/")[:-1]]
        if not names:
            raise InputError(
                f"{reference} names no subset: the directories are {format_name_list(directories)}"
            )
    return dict.fromkeys(select_default_subset(names, hint))


def _fetch_snapshot(repository: str, revision: str | None) -> _Snapshot:
    info = _fetch_dataset_info(repository, revision)
    file_sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    if not 0 < len(file_sizes) <= MAX_SUMMARY_FILES:
        tree = HfApi().list_repo_tree(
            repository, recursive=True, revision=info.sha, repo_type="dataset"
        )
        file_sizes = {file.path: file.size for file in tree if isinstance(file, RepoFile)}
    return _Snapshot(repository, str(info.sha), file_sizes)


def _fetch_dataset_info(repository: str, revision: str | None) -> DatasetInfo:
    """Retry with backoff: huggingface_hub retries downloads, but not this request."""
    call_with_retry = Retrying(
        retry=retry_if_exception(_is_retryable),
        stop=stop_after_attempt(MAX_ATTEMPTS),
        wait=wait_exponential(FIRST_RETRY_DELAY_SECONDS, exp_base=RETRY_BACKOFF_FACTOR),
        reraise=True,
    )
    return call_with_retry(
        HfApi().dataset_info,
        repository,
        revision=revision,
        timeout=TIMEOUT_SECONDS,
        files_metadata=True,
    )


def _is_retryable(error: BaseException) -> bool:
    return (
        isinstance(error, HfHubHTTPError) and error.response.status_code in RETRYABLE_STATUS_CODES
    )


@contextmanager
def _translate_hub_errors(reference: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's and its HTTP library's errors have no common base class
        if isinstance(error, OSError) and error.errno:  # a local disk error
            raise
        # The first line has only a status and a request ID. The second names what is missing.
        lines = filter(None, str(error).splitlines())
        cause = " ".join(islice(lines, 2))[:300] or type(error).__name__
        hint = "check the name and the connection, and set HF_TOKEN if it is private or gated"
        if _is_retryable(error):
            hint = "the hub is unavailable, so try again later"
        raise InputError(
            f"cannot download {reference} from the Hugging Face hub ({cause}): {hint}"
        ) from error
