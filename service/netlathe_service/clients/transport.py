"""The client's HTTP layer: its timeout, its retry policy, and exceptions for error responses."""

import ssl
import time
from collections.abc import Callable
from typing import Any, TypeVar

import httpx
from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_fixed

from netlathe.errors import InputError, NetlatheError
from netlathe_service.errors import HTTP_STATUS_BY_ERROR, Unavailable

# Before the first response, a connection error more likely means a wrong URL than a restart.
INITIAL_RETRY_SECONDS = 10.0
RETRY_INTERVAL_SECONDS = 0.5
_TRANSIENT_ERRORS = (httpx.TransportError, Unavailable)
_ERROR_TYPES = {status: error_type for error_type, (status, _) in HTTP_STATUS_BY_ERROR.items()}
_ERROR_TYPES |= {400: InputError, 502: Unavailable, 504: Unavailable}
Result = TypeVar("Result")


def raise_for_error(response: httpx.Response) -> None:
    """Raise the netlathe exception that corresponds to an error response."""
    if response.is_success:
        return
    response.read()
    try:
        message = response.json()["error"]["message"]
    except (ValueError, LookupError, TypeError):
        message = (
            f"{response.url} returned status {response.status_code}: "
            "check that it is a netlathe server"
        )
    raise _ERROR_TYPES.get(response.status_code, NetlatheError)(message)


class Transport:
    """An authenticated HTTP client for /api/v1, with a retry policy."""

    def __init__(self, url: str, key: str | None, retry_seconds: float, **options: Any) -> None:
        if not url.startswith(("http://", "https://")):
            raise InputError(f"the server URL {url!r} must start with http:// or https://")
        if key and not (key.isascii() and key.isprintable()):
            raise InputError("the API key has non-printable or non-ASCII characters: copy it again")
        self.url = url.rstrip("/")
        self._retry_seconds = retry_seconds
        self._timeout_seconds = min(INITIAL_RETRY_SECONDS, retry_seconds)
        if url.startswith("http://"):  # loading the certificates would take longer than a request
            options.setdefault("verify", ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        try:
            self.http = httpx.Client(
                base_url=f"{self.url}/api/v1",
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=httpx.Timeout(600, connect=5),  # an upload is stored before the response
                event_hooks={"response": [self._extend_timeout, raise_for_error]},
                **options,
            )
        except httpx.InvalidURL as error:
            raise InputError(f"the server URL {url!r} is invalid: {error}") from None

    def _extend_timeout(self, _: httpx.Response) -> None:
        self._timeout_seconds = self._retry_seconds

    def run_with_retry(self, action: Callable[[], Result]) -> Result:
        """Return the result of `action`, which is retried while the server is unreachable."""
        deadline = None

        def is_deadline_exceeded(_: RetryCallState) -> bool:
            # Unlike stop_after_delay, count from the first failure: a transfer may outlast it.
            nonlocal deadline
            deadline = deadline or time.monotonic() + self._timeout_seconds
            return time.monotonic() >= deadline

        retrying = Retrying(
            retry=retry_if_exception_type(_TRANSIENT_ERRORS),
            stop=is_deadline_exceeded,
            wait=wait_fixed(RETRY_INTERVAL_SECONDS),
            reraise=True,
        )
        try:
            return retrying(action)
        except _TRANSIENT_ERRORS as error:
            raise Unavailable(
                f"{self.url} cannot be reached ({error}): check that `netlathe serve` is running"
            ) from None

    def send_request(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Send a request with retries, and return its successful response."""
        return self.run_with_retry(lambda: self.http.request(method, path, **options))
