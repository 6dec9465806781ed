"""Running one job from submission to download, and resuming it after Ctrl-C."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import typer

from netlathe.errors import InputError, NetlatheError
from netlathe.output.conflicts import OutputConflictError
from netlathe.output.directory import check_output_directory, create_output_directory
from netlathe.output.discovery import RESUME_FILENAME
from netlathe.spec import JobSpec
from netlathe_service.cli import display, listing, reports
from netlathe_service.cli.connection import open_client
from netlathe_service.cli.errors import EXIT_GOAL_NOT_MET, EXIT_INTERRUPTED
from netlathe_service.clients import local_files
from netlathe_service.clients.base import BaseClient, validate_request
from netlathe_service.clients.job_inputs import find_input_paths, list_input_paths
from netlathe_service.errors import NotFound
from netlathe_service.schemas import ExtendRequest, JobRequest, JobView


def run_job(
    fields: dict[str, Any], output_directory: Path, server: str | None, as_json: bool
) -> None:
    """Submit or resume a job, write its result to `output_directory`, print it and exit."""
    if not {"model", "dataset"} <= fields.keys():
        raise InputError("give a MODEL and a DATASET, as in: timm:resnet18.a1_in1k sample:digits")
    request = validate_request(JobRequest, fields)
    input_paths = list_input_paths(request)
    with (
        _prepare_output_directory(output_directory, request, input_paths),
        _handle_interrupt(server),
        open_client(server, needs_worker=True) as client,
    ):
        # The files are listed here so that this overlaps the worker's import of torch.
        job = _run_until_downloaded(
            client,
            lambda: client.submit(**request.model_dump(exclude_unset=True)),
            _compute_fingerprint(request),
            output_directory,
            input_paths,
        )
        _print_result(client, job, output_directory, as_json)
    raise typer.Exit(EXIT_GOAL_NOT_MET if job.goal_missed else 0)


def run_extension(
    parent_id: str,
    fields: dict[str, Any],
    output_directory: Path,
    server: str | None,
    as_json: bool,
) -> None:
    """Extend the job `parent_id` as `run_job` runs a new one."""
    request = validate_request(ExtendRequest, fields)
    with _handle_interrupt(server), open_client(server, needs_worker=True) as client:
        parent_spec = client.job(parent_id).spec
        request_json = request.model_dump_json(exclude_unset=True)
        input_paths = find_input_paths([parent_spec], output_directory)
        with _prepare_output_directory(output_directory, parent_spec, input_paths):
            job = _run_until_downloaded(
                client,
                lambda: client.extend(parent_id, **request.model_dump(exclude_unset=True)),
                sha256(f"{parent_id} {request_json}".encode()).hexdigest(),
                output_directory,
                input_paths,
            )
        _print_result(client, job, output_directory, as_json)
    raise typer.Exit(EXIT_GOAL_NOT_MET if job.goal_missed else 0)


def requeue_job(client: BaseClient, job: JobView) -> JobView:
    """Requeue a job whose command was interrupted or killed, and return it."""
    if client.has_embedded_worker and not job.ended:
        job = client.cancel(job.id)
    return client.retry(job.id) if job.state in ("cancelled", "failed") else job


def _compute_fingerprint(request: JobRequest) -> str:
    """Return a hash of the request, and of the size and modification time of each input file."""
    digest = sha256(request.model_dump_json().encode())
    for input_path in list_input_paths(request):
        with suppress(OSError):  # submission reports an unreadable input
            for file_path in local_files.list_input_files(input_path).values():
                stat = os.stat(file_path)  # noqa: PTH116
                digest.update(ascii((file_path, stat.st_size, stat.st_mtime_ns)).encode())
    return digest.hexdigest()


@contextmanager
def _prepare_output_directory(
    directory: Path, spec: JobSpec, input_paths: Sequence[Path]
) -> Iterator[None]:
    """Check and create the directory. On exit, remove it if it is new and empty."""
    check_output_directory(directory, spec, input_paths)
    is_new = not directory.exists()
    create_output_directory(directory)
    try:
        yield
    finally:
        if is_new and not any(directory.iterdir()):
            directory.rmdir()


@contextmanager
def _handle_interrupt(server: str | None) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        display.print_diagnostic(
            "The job continues on the server. The same command waits for it again."
            if server
            else "Stopped. The same command resumes the job."
        )
        raise typer.Exit(EXIT_INTERRUPTED) from None


def _find_resumable_job(client: BaseClient, resume_path: Path, fingerprint: str) -> JobView | None:
    with suppress(OSError, ValueError, NotFound):
        saved_fingerprint, job_id = resume_path.read_text().split()
        if saved_fingerprint == fingerprint:
            return client.job(job_id)
    return None


def _run_until_downloaded(
    client: BaseClient,
    submit_job: Callable[[], JobView],
    fingerprint: str,
    output_directory: Path,
    input_paths: Sequence[Path],
) -> JobView:
    """Resume the job with this fingerprint or submit one, wait, download it and return it."""
    resume_path = output_directory / RESUME_FILENAME
    last_event_id = 0
    if job := _find_resumable_job(client, resume_path, fingerprint):
        job = requeue_job(client, job)
        last_event_id = max((event.id for event in client.events(job.id)), default=0)
        display.print_diagnostic(f"Resuming job {job.id}. To start a new one, delete {resume_path}")
    else:
        job = submit_job()
        resume_path.write_text(f"{fingerprint} {job.id}\n")
        display.print_diagnostic(f"Job {job.id}")

    job = listing.wait_for_job(client, job.id, last_event_id)
    if job.bad_input:
        resume_path.unlink()
        raise InputError(job.error)
    if job.state != "succeeded":
        outcome = f"failed: {job.error}" if job.error else "was cancelled"
        raise NetlatheError(f"job {job.id} {outcome}")

    try:
        client.download(job.id, output_directory, input_paths=input_paths)
    except OutputConflictError as error:
        raise OutputConflictError(
            f"{error} The result is kept: `netlathe download {job.id}` fetches it."
        ) from None
    resume_path.unlink()
    return job


def _print_result(client: BaseClient, job: JobView, directory: Path, as_json: bool) -> None:
    report = client.report(job.id)
    if as_json:
        print(report.model_dump_json(indent=2))
    else:
        reports.print_report(report, directory)
