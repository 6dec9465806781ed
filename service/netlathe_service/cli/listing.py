"""Tables of jobs and batches, and progress output while they run."""

import json
from collections.abc import Sequence

from netlathe_service.cli import display
from netlathe_service.clients.base import BaseClient
from netlathe_service.errors import NotFound
from netlathe_service.formatting import shorten_upload_reference
from netlathe_service.schemas import BatchView, JobView


def get_job_or_batch(client: BaseClient, resource_id: str) -> JobView | BatchView:
    """Return the job with this ID, or else the batch. Raise the job's error if neither exists."""
    try:
        return client.job(resource_id)
    except NotFound as job_error:
        try:
            return client.batch(resource_id)
        except NotFound:
            raise job_error from None


def _format_title(job: JobView) -> str:
    model, dataset = map(shorten_upload_reference, (job.spec.model, job.spec.dataset))
    return job.name or f"{model} on {dataset}"


def _format_outcome(job: JobView) -> str:
    if not job.outcome:
        return job.error or ""
    selected, baseline = job.outcome.recommended, job.outcome.baseline
    delta_points = 100 * ((selected.test_score or 0) - (baseline.test_score or 0))
    if not job.outcome.goal_met:
        suffix = "; goal not met"
    else:
        suffix = "; goal inconclusive" if job.outcome.goal_status == "inconclusive" else ""
    return (
        f"{baseline.latency_ms / selected.latency_ms:.1f}x faster, "
        f"{baseline.params / selected.params:.1f}x smaller, {delta_points:+.1f} points{suffix}"
    )


def print_jobs(jobs: Sequence[JobView]) -> None:
    """Print a table with one row per job."""
    rows = [
        (
            job.id,
            f"{job.created_at.astimezone():%b %d %H:%M}",
            _format_title(job),
            display.format_job_status(job),
            _format_outcome(job),
        )
        for job in jobs
    ]
    display.print_table(("id", "submitted", "job", "state", "result"), rows)


def wait_for_job(client: BaseClient, job_id: str, after_event_id: int = 0) -> JobView:
    """Show the job's progress until it ends, and return it."""
    with display.track_job_progress() as update_progress:
        return client.wait(job_id, update_progress, after_event_id)


def wait_for_batch(client: BaseClient, batch_id: str) -> BatchView:
    """Show the batch's progress until it ends, and return it."""
    with display.create_progress() as progress:
        task = progress.add_task("batch", total=1, detail="")
        last_fraction = 0.0

        def update_progress(batch: BatchView) -> None:
            nonlocal last_fraction
            status = display.format_batch_status(batch)
            progress.update(task, completed=batch.progress, detail=status)
            if progress.disable and batch.progress != last_fraction:
                display.print_diagnostic(status)
            last_fraction = batch.progress

        return client.wait_batch(batch_id, update_progress)


def print_batch(client: BaseClient, batch: BatchView, as_json: bool) -> list[JobView]:
    """Print the batch and its jobs, and return the jobs in submission order."""
    jobs = list(client.jobs(batch=batch.id))[::-1]
    if as_json:
        job_fields = [job.model_dump(mode="json") for job in jobs]
        print(json.dumps(batch.model_dump(mode="json") | {"jobs": job_fields}, indent=2))
    else:
        print_jobs(jobs)
        display.print_output(f"Batch {batch.id}: {display.format_batch_status(batch)}")
    return jobs
