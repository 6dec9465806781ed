"""`netlathe extend`: more minutes or another goal for a job that has succeeded."""

from pathlib import Path
from typing import Annotated

import typer

from netlathe_service.cli import options


def extend_job(
    job_id: Annotated[str, typer.Argument(metavar="ID", help="A job that has succeeded.")],
    minutes: Annotated[float, typer.Option(help="The additional time budget.")],
    output_directory: options.OutputDirectory = Path("result"),
    candidates: Annotated[
        int | None, typer.Option(help="The number of new candidates. Default: by --minutes.")
    ] = None,
    server: options.Server = None,
    as_json: options.Json = False,
    minimize: options.Minimize = None,
    max_accuracy_drop: options.MaxAccuracyDrop = None,
    maximize: options.Maximize = None,
    max_latency_ms: options.MaxLatencyMs = None,
    max_params: options.MaxParams = None,
    max_macs: options.MaxMacs = None,
    min_recall: options.MinRecall = None,
    min_precision: options.MinPrecision = None,
) -> None:
    """Continue a job's search as a new job. Omitted goal options keep the parent's values."""
    from netlathe_service.cli.job_runner import run_extension

    overrides = {
        "minutes": minutes,
        "candidates": candidates,
        "goal.minimize": minimize,
        "goal.max_accuracy_drop": max_accuracy_drop,
        "goal.maximize": maximize,
        "goal.max_latency_ms": max_latency_ms,
        "goal.max_params": max_params,
        "goal.max_macs": max_macs,
        "goal.min_recall": options.join_repeated_option(min_recall),
        "goal.min_precision": options.join_repeated_option(min_precision),
    }
    fields = options.build_job_fields(None, overrides)
    run_extension(job_id, fields, output_directory, server, as_json)
