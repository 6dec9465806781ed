"""The service inside one command: its backend and, if no broker is set, a worker."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from logging.handlers import RotatingFileHandler
from secrets import token_hex

from sqlalchemy.exc import SQLAlchemyError

from netlathe_service.cli.errors import translate_database_errors
from netlathe_service.cli.servers import make_worker
from netlathe_service.clients.local import LocalClient
from netlathe_service.logs import configure_logging
from netlathe_service.orchestration.backend import Backend
from netlathe_service.settings import read_settings
from netlathe_service.store import jobs
from netlathe_service.store.keys import ADMIN

MAX_LOG_BYTES = 2**20


@contextmanager
def open_local_client(needs_worker: bool) -> Iterator[LocalClient]:
    """Yield an in-process client, with a running worker if one is needed and no broker is set."""
    settings = read_settings()
    has_worker = needs_worker and settings.embedded
    with translate_database_errors(), ExitStack() as stack:
        backend = Backend(settings, f"local-{token_hex(4)}" if has_worker else None)
        stack.callback(backend.db.close)
        log_path = settings.home / "netlathe.log"
        logging.raiseExceptions = False  # on a full disk, logging must not print tracebacks
        configure_logging(
            RotatingFileHandler(log_path, maxBytes=MAX_LOG_BYTES, backupCount=1, encoding="utf-8")
        )
        if has_worker:
            # Not the handler's stream, which is closed at each rollover.
            child_stderr = stack.enter_context(log_path.open("a", encoding="utf-8"))
            # Runs after the worker has saved its checkpoints, from which a retry resumes.
            stack.callback(_cancel_private_jobs, backend)
            stack.enter_context(make_worker(backend, stderr=child_stderr))
        yield LocalClient(backend)


def _cancel_private_jobs(backend: Backend) -> None:
    with suppress(SQLAlchemyError):
        jobs.cancel_jobs(backend.db, ADMIN, queue=backend.private_queue)
