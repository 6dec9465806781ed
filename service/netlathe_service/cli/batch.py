"""`netlathe batch`: many jobs from one file."""

from pathlib import Path
from typing import Annotated

import typer

from netlathe_service.cli.errors import EXIT_FAILURE, EXIT_GOAL_NOT_MET, EXIT_INTERRUPTED
from netlathe_service.cli.options import Json, Priority, Server


def submit_batch(
    file: Annotated[Path, typer.Argument(help="YAML or JSON: a list of jobs, or a grid.")],
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait; exit 1 if a job fails, 3 if one misses its goal.")
    ] = False,
    idempotency_key: Annotated[
        str | None, typer.Option(help="Repeating a key returns the same batch.")
    ] = None,
    csv_path: Annotated[
        Path | None, typer.Option("--csv", help="Write the summary to this file. Implies --wait.")
    ] = None,
    priority: Priority = None,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Queue all the jobs of a file, or none if one is invalid."""
    from netlathe.output.directory import create_output_directory
    from netlathe_service.cli import display, listing
    from netlathe_service.cli.connection import open_client
    from netlathe_service.cli.job_runner import requeue_job
    from netlathe_service.clients.batch_output import check_summary_path, write_summary
    from netlathe_service.clients.job_files import read_batch

    name, requests = read_batch(file)
    if priority is not None:
        requests = [request | {"priority": priority} for request in requests]
    if csv_path:
        check_summary_path(csv_path)
        if not csv_path.exists():
            create_output_directory(csv_path.parent)
    try:
        with open_client(server, needs_worker=True) as client:
            accepted = client.submit_batch(requests, name, idempotency_key)
            display.print_diagnostic(
                f"Batch {accepted.id}: {display.format_batch_status(accepted)}"
            )
            if not (wait or csv_path or client.has_embedded_worker):
                print(accepted.model_dump_json(indent=2) if as_json else accepted.id)
                return
            if client.has_embedded_worker and idempotency_key:
                for job in list(client.jobs(batch=accepted.id)):
                    if job.state != "failed":
                        requeue_job(client, job)
            batch = listing.wait_for_batch(client, accepted.id)
            jobs = listing.print_batch(client, batch, as_json)
            if csv_path:
                write_summary(client, batch.id, csv_path)
    except KeyboardInterrupt:
        display.print_diagnostic(
            "Stopped waiting. The same command and --idempotency-key resume the batch."
        )
        raise typer.Exit(EXIT_INTERRUPTED) from None
    if batch.state != "succeeded":
        raise typer.Exit(EXIT_FAILURE)
    raise typer.Exit(EXIT_GOAL_NOT_MET if any(job.goal_missed for job in jobs) else 0)
