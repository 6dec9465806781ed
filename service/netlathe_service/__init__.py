"""netlathe as a service: store, HTTP API, dashboard, client and CLI. Imports no torch."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from netlathe_service.clients.http import Client

__all__ = ["Client"]


def __getattr__(name: str) -> Any:
    if name == "Client":
        from netlathe_service.clients.http import Client

        return Client
    raise AttributeError(f"module 'netlathe_service' has no attribute {name!r}")
