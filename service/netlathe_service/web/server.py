"""The HTTP server: its listening socket and its uvicorn configuration."""

import socket

import uvicorn

from netlathe.errors import InputError
from netlathe_service.orchestration.backend import Backend
from netlathe_service.web.app import create_app


def open_listener(host: str, port: int) -> tuple[socket.socket, str]:
    """Return a listening socket, and its URL on this host."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(f"cannot listen ({error.strerror}): try another --port") from None
    # asyncio sets this only on sockets that it creates. Without it, each response takes 40 ms more.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url_host = {"0.0.0.0": "127.0.0.1"}.get(host, f"[{host}]" if ":" in host else host)
    return listener, f"http://{url_host}:{listener.getsockname()[1]}"


def create_server(backend: Backend) -> uvicorn.Server:
    """Return a uvicorn server for the application, not yet started."""
    app = create_app(backend)
    return uvicorn.Server(
        uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=5)
    )
