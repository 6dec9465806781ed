"""A Python client for a netlathe server."""

import os
from base64 import b64encode
from pathlib import Path
from secrets import token_hex
from typing import Any, Self, get_type_hints
from urllib.parse import quote
from zipfile import ZipFile

import httpx
from pydantic import TypeAdapter, ValidationError

from netlathe import __version__
from netlathe.errors import NetlatheError
from netlathe_service.clients.api_calls import Endpoint
from netlathe_service.clients.base import BaseClient
from netlathe_service.clients.transport import Transport
from netlathe_service.schemas import LimitsView, UploadView


def _parse_response(response: httpx.Response, response_type: Any) -> Any:
    if response_type is type(None):
        return None
    if response_type is str:
        return response.text
    try:
        return TypeAdapter(response_type).validate_json(response.content)
    except ValidationError:
        raise NetlatheError(
            f"the response of {response.url} does not match the API of netlathe {__version__}: "
            "check the URL and the server's version"
        ) from None


class Client(BaseClient):
    """Submit jobs, wait for them and download their results.

    While the server is unreachable, each call is retried for `retry_seconds`, and no job is
    created twice. An error response raises its exception from `netlathe_service.errors`. Other
    options are passed to `httpx.Client`.
    """

    def __init__(
        self, url: str, key: str | None = None, *, retry_seconds: float = 300, **options: Any
    ) -> None:
        key = (key or os.environ.get("NETLATHE_API_KEY", "")).strip()
        self._transport = Transport(url, key, retry_seconds, **options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._transport.http.close()

    def _call_endpoint(self, endpoint: Endpoint, arguments: dict[str, Any]) -> Any:
        path_values = {
            name: quote(arguments.pop(name), safe="")
            for name in list(arguments)
            if f"{{{name}}}" in endpoint.path
        }
        options: dict[str, Any] = {}
        if "body" in arguments:
            options["json"] = arguments.pop("body").model_dump(mode="json", exclude_unset=True)
            # Every body gets a key, so that a retry after a lost response creates nothing twice.
            idempotency_key = arguments.pop("idempotency_key", None) or token_hex(16)
            options["headers"] = {"Idempotency-Key": quote(idempotency_key, safe=" :/@+=,")}
        options["params"] = {name: value for name, value in arguments.items() if value is not None}
        path = endpoint.path.format_map(path_values)
        response = self._transport.send_request(endpoint.http_method, path, **options)
        return _parse_response(response, get_type_hints(endpoint.handler)["return"])

    def _fetch_result(self, job_id: str, directory: Path) -> None:
        archive_path = directory.with_suffix(".zip")

        def download_archive() -> None:
            stream = self._transport.http.stream("GET", f"jobs/{quote(job_id, safe='')}/result.zip")
            with stream as response, archive_path.open("wb") as file:
                file.writelines(response.iter_bytes())

        self._transport.run_with_retry(download_archive)
        with ZipFile(archive_path) as archive:
            archive.extractall(directory)

    def _get_max_upload_bytes(self) -> int:
        response = self._transport.send_request("GET", "limits")
        return _parse_response(response, LimitsView).upload_bytes

    def _send_file(self, path: Path, digest: str, name: str) -> UploadView:
        headers = {"Content-Digest": f"sha-256=:{b64encode(bytes.fromhex(digest)).decode()}:"}

        def post_file() -> httpx.Response:
            with path.open("rb") as body:  # reopened for each attempt
                return self._transport.http.post(
                    "uploads", params={"name": name}, content=body, headers=headers
                )

        return _parse_response(self._transport.run_with_retry(post_file), UploadView)
