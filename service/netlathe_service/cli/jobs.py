"""The commands that read or change submitted jobs and batches."""

import json
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from netlathe_service.cli.connection import open_client
from netlathe_service.cli.options import Json, Server

JobId = Annotated[str, typer.Argument(metavar="ID", help="A job.")]
JobOrBatchId = Annotated[str, typer.Argument(metavar="ID", help="A job or a batch.")]


def list_jobs(
    state: Annotated[
        str | None, typer.Option(help="queued, running, succeeded, failed or cancelled.")
    ] = None,
    batch: Annotated[str | None, typer.Option(help="A batch ID.")] = None,
    search: Annotated[str | None, typer.Option(help="Text in the name, model or dataset.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="The maximum job count.")] = 20,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """List jobs, newest first."""
    from netlathe_service.cli import listing

    with open_client(server) as client:
        jobs = list(islice(client.jobs(state=state, batch=batch, search=search), limit))
    if as_json:
        print(json.dumps([job.model_dump(mode="json") for job in jobs], indent=2))
    else:
        listing.print_jobs(jobs)


def show_job(
    resource_id: JobOrBatchId,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for it to end.")] = False,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Show a job's state, events and result, or a batch's jobs."""
    from netlathe_service.cli import display, listing, reports
    from netlathe_service.schemas import BatchView

    with open_client(server) as client:
        resource = listing.get_job_or_batch(client, resource_id)
        if isinstance(resource, BatchView):
            batch = listing.wait_for_batch(client, resource_id) if wait else resource
            listing.print_batch(client, batch, as_json)
            return
        job = listing.wait_for_job(client, resource_id) if wait else resource
        if as_json:
            print(job.model_dump_json(indent=2))
            return
        if not wait:  # waiting has already printed the events
            for event in client.events(resource_id):
                display.print_event(event, display.stdout_console)
        listing.print_jobs([job])
        if job.parent_job_id:
            display.print_output(f"Extends job {job.parent_job_id}")
        if job.outcome:
            display.print_output("")
            reports.print_report(client.report(resource_id))


def cancel_job(resource_id: JobOrBatchId, server: Server = None, as_json: Json = False) -> None:
    """Cancel a job, or a batch's unfinished jobs."""
    from netlathe_service.cli.listing import get_job_or_batch
    from netlathe_service.schemas import BatchView

    with open_client(server) as client:
        is_batch = isinstance(get_job_or_batch(client, resource_id), BatchView)
        resource = client.cancel_batch(resource_id) if is_batch else client.cancel(resource_id)
    print(resource.model_dump_json(indent=2) if as_json else f"{resource.id} {resource.state}")


def retry_job(job_id: JobId, server: Server = None, as_json: Json = False) -> None:
    """Requeue a failed or cancelled job. It resumes from its last checkpoint."""
    from netlathe_service.cli.display import format_job_status

    with open_client(server) as client:
        job = client.retry(job_id)
    print(job.model_dump_json(indent=2) if as_json else f"{job.id} {format_job_status(job)}")


def delete_job(job_id: JobId, server: Server = None) -> None:
    """Delete a job that has ended, with its files."""
    with open_client(server) as client:
        client.delete(job_id)
    print(f"{job_id} deleted")


def download_result(
    resource_id: JobOrBatchId,
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="The output directory. Default: result-ID.")
    ] = None,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Download a job's reports and models, or a batch's summary.csv and a directory per job."""
    from netlathe_service.cli import display, listing
    from netlathe_service.clients.batch_output import download_batch
    from netlathe_service.schemas import BatchView

    with open_client(server) as client:
        resource = listing.get_job_or_batch(client, resource_id)
        output_directory = output_directory or Path(f"result-{resource.id}")
        if isinstance(resource, BatchView):
            download_batch(client, resource_id, output_directory)
        else:
            client.download(resource_id, output_directory)
    if as_json:
        print(json.dumps({"id": resource.id, "out": str(output_directory)}))
    else:
        display.print_output(str(output_directory))
