"""The choice of a command's client: HTTP with `--server`, otherwise in process."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from netlathe_service.clients.base import BaseClient


def open_client(
    server: str | None, needs_worker: bool = False
) -> AbstractContextManager["BaseClient"]:
    """Return a client. With `needs_worker` and no server or broker, it runs the jobs itself."""
    if server:
        from netlathe_service.clients.http import Client

        return Client(server)
    from netlathe_service.cli.embedded import open_local_client

    return open_local_client(needs_worker)
