"""A batch's output on the user's machine: its summary file, and a directory for each result."""

import csv
from pathlib import Path

from netlathe.output.directory import delete_result
from netlathe.output.single_file import check_output_file, write_output_file
from netlathe_service.clients.base import BaseClient
from netlathe_service.clients.job_inputs import find_input_paths

SUMMARY_FILENAME = "summary.csv"
# Without the byte order mark, Excel misreads names that are not ASCII.
_ENCODING = "utf-8-sig"
_HEADER_PREFIX = "id,name,state,model,dataset,".encode(_ENCODING)


def _is_summary(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_HEADER_PREFIX)) == _HEADER_PREFIX


def check_summary_path(path: Path) -> None:
    """Raise if writing a summary to `path` would replace a user's file."""
    check_output_file(path, _is_summary)


def write_summary(client: BaseClient, batch_id: str, path: Path) -> None:
    """Write the batch's CSV summary to `path`."""
    write_output_file(path, client.batch_csv(batch_id).encode(_ENCODING), _is_summary)


def download_batch(client: BaseClient, batch_id: str, directory: Path) -> None:
    """Write the summary and each succeeded job's result, replacing an earlier batch's."""
    summary_path = directory / SUMMARY_FILENAME
    check_summary_path(summary_path)
    jobs = list(client.jobs(batch=batch_id))
    specs = [job.spec for job in jobs]
    stale_ids = _read_job_ids(summary_path) - {job.id for job in jobs}
    for job in jobs:
        if job.state == "succeeded":
            client.download(job.id, directory / job.id)
    for path in directory.glob("*/"):
        if path.name in stale_ids and not path.is_symlink():
            delete_result(path, find_input_paths(specs, path))
    write_summary(client, batch_id, summary_path)


def _read_job_ids(summary_path: Path) -> set[str]:
    if not summary_path.is_file():
        return set()
    with summary_path.open(encoding=_ENCODING, errors="replace", newline="") as file:
        return {row["id"] for row in csv.DictReader(file)}
