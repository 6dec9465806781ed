"""The commands that run a service: `serve`, `worker` and `migrate`."""

import logging
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated

import typer

from netlathe_service.cli.errors import translate_database_errors

if TYPE_CHECKING:
    from netlathe_service.orchestration.backend import Backend
    from netlathe_worker.worker import Worker

Slots = Annotated[
    int | None,
    typer.Option(min=1, help="Concurrent steps. Default: one per GPU, or 1 without a GPU."),
]


def _open_backend() -> "Backend":
    from netlathe_service.logs import configure_logging
    from netlathe_service.orchestration.backend import Backend
    from netlathe_service.settings import read_settings

    configure_logging(logging.StreamHandler())
    with translate_database_errors():
        backend = Backend(read_settings())
    backend.storage.ensure_root_exists()
    return backend


def make_worker(
    backend: "Backend", slots: int | None = None, stderr: IO[str] | None = None
) -> "Worker":
    """Return a worker that is not yet started. Its child processes write errors to `stderr`."""
    from netlathe_service.reporting.results import write_report_html
    from netlathe_worker.slots import detect_slots
    from netlathe_worker.worker import Worker

    return Worker(backend, detect_slots(slots), write_report_html, stderr)


def run_server(
    host: Annotated[str, typer.Option(help="0.0.0.0 accepts remote connections.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    slots: Slots = None,
) -> None:
    """Serve the API and the dashboard and, with no broker set, run the jobs too."""
    from netlathe_service.schemas import KeyRequest
    from netlathe_service.store import keys
    from netlathe_service.web.server import create_server, open_listener

    backend = _open_backend()
    listener, url = open_listener(host, port)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        if backend.settings.embedded:
            stack.enter_context(make_worker(backend, slots))
        print(f"netlathe is serving at {url}")
        if not backend.settings.api_key and not keys.has_active_key(backend.db):
            key = keys.create_key(backend.db, KeyRequest(owner=keys.ADMIN.owner, admin=True)).key
            print(f"Sign in at {url}/sign-in?key={key}")
            print(f"For the API and the command line: export NETLATHE_API_KEY={key}")
            print("The key is shown only once. For another: netlathe keys create admin --admin")
        sys.stdout.flush()
        create_server(backend).run([listener])


def run_worker(
    slots: Slots = None,
    alive_file: Annotated[
        Path | None,
        typer.Option(help="A health check file, touched while the database is reachable."),
    ] = None,
) -> None:
    """Run a service's steps. On SIGTERM, checkpoint and requeue them."""
    from netlathe.errors import InputError, NetlatheError
    from netlathe_service.settings import read_settings

    if read_settings().embedded:
        raise InputError(
            "a worker needs NETLATHE_BROKER_URL, and the API's NETLATHE_DATABASE_URL and "
            "NETLATHE_STORAGE_URL; on one machine, `netlathe serve` runs jobs by itself"
        )
    with suppress(KeyboardInterrupt), make_worker(_open_backend(), slots) as worker:
        while worker.is_alive:
            if worker.sweep_completed.wait(timeout=5) and alive_file:
                alive_file.touch()
            worker.sweep_completed.clear()
        raise NetlatheError("the worker permanently lost its broker connection: see the log above")


def migrate_database() -> None:
    """Upgrade the database to the current schema."""
    from netlathe_service.orchestration.backend import open_database
    from netlathe_service.settings import read_settings

    with translate_database_errors():
        db = open_database(read_settings())
        db.migrate_schema()
        print(f"The database is at schema {db.get_revision()}")
