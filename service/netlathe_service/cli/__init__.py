"""The `netlathe` command. Each subcommand imports its dependencies late, to start quickly."""

import atexit
import gc
import os
import signal
import sys
import threading
from typing import Annotated

import typer

from netlathe import __version__
from netlathe_service.cli import (
    batch,
    extend,
    inference,
    jobs,
    keys,
    measure,
    pack,
    refine,
    servers,
)
from netlathe_service.cli.errors import EXIT_BAD_INPUT, EXIT_FAILURE

_SERVICE_PANEL = "Running a service"

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("refine")(refine.refine_model)
app.command("extend")(extend.extend_job)
app.command("inspect")(inference.inspect_model)
app.command("predict")(inference.predict_images)
app.command("pack")(pack.pack_model)
app.command("measure")(measure.measure_latency)
app.command("batch")(batch.submit_batch)
app.command("jobs")(jobs.list_jobs)
app.command("show")(jobs.show_job)
app.command("cancel")(jobs.cancel_job)
app.command("retry")(jobs.retry_job)
app.command("delete")(jobs.delete_job)
app.command("download")(jobs.download_result)
app.command("serve", rich_help_panel=_SERVICE_PANEL)(servers.run_server)
app.command("worker", rich_help_panel=_SERVICE_PANEL)(servers.run_worker)
app.command("migrate", rich_help_panel=_SERVICE_PANEL)(servers.migrate_database)
app.add_typer(keys.app, name="keys", rich_help_panel=_SERVICE_PANEL)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"netlathe {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Prune, retrain and quantize a pretrained CNN for your dataset, and measure the result."""


def _reduce_startup_time() -> None:
    # Plugin discovery reads the metadata of every installed package.
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "1"
    # Garbage collection during imports and at exit takes a third of a short command's time.
    gc.disable()
    timer = threading.Timer(1, gc.enable)
    timer.daemon = True
    timer.start()
    atexit.register(gc.freeze)


def main() -> None:
    """Run the CLI, and map exceptions to exit statuses."""
    _reduce_startup_time()
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # a shell's `&` ignores SIGINT
        signal.signal(signal_number, signal.default_int_handler)
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # also in a Windows pipe
    try:
        app()
    except Exception as error:
        from netlathe.errors import InputError, NetlatheError
        from netlathe_service.cli.display import escape_control_characters

        if not isinstance(error, NetlatheError | OSError):
            raise
        print(f"netlathe: {escape_control_characters(str(error))}", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILURE)
