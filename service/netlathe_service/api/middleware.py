"""ASGI middleware: body size limits, ETags, and request metrics and logging."""

import logging
import time
from hashlib import blake2b

from prometheus_client import CollectorRegistry, Histogram
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from netlathe_service.api.errors import build_error_response
from netlathe_service.errors import TooLarge

MAX_REQUEST_BYTES = 8 * 2**20
MAX_IMAGE_BYTES = 64 * 2**20
JSON_CONTENT_TYPE = (b"content-type", b"application/json")

logger = logging.getLogger(__name__)


class BodyLimitMiddleware:
    """Rejects an oversized body: by its Content-Length, or else while it is received."""

    def __init__(self, app: ASGIApp, max_upload_bytes: int) -> None:
        self.app, self.max_upload_bytes = app, max_upload_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] == "GET":
            return await self.app(scope, receive, send)
        max_bytes, hint = MAX_REQUEST_BYTES, "split the batch"
        if scope["path"].endswith("/uploads"):
            max_bytes = self.max_upload_bytes
            hint = "use a directory in NETLATHE_DATA_ROOTS, or raise NETLATHE_MAX_UPLOAD_BYTES"
        elif scope["path"].endswith("/predictions"):
            max_bytes, hint = MAX_IMAGE_BYTES, "scale the image down"
        error = TooLarge(f"the request is over the limit of {max_bytes:,} bytes: {hint}")
        if int(Headers(scope=scope).get("content-length", 0)) > max_bytes:
            return await build_error_response(error)(scope, receive, send)
        received_bytes = 0

        async def receive_with_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > max_bytes:
                raise error
            return message

        await self.app(scope, receive_with_limit, send)


class ETagMiddleware:
    """Adds an ETag to each JSON response, and returns 304 if If-None-Match has that ETag."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "GET":
            return await self.app(scope, receive, send)
        start_message: Message | None = None

        async def send_with_etag(message: Message) -> None:
            nonlocal start_message
            if message.get("status") == 200 and JSON_CONTENT_TYPE in message["headers"]:
                start_message = message
                return
            if start_message and not message.get("more_body"):
                etag = f'"{blake2b(message["body"], digest_size=12).hexdigest()}"'
                cache_headers = [(b"etag", etag.encode()), (b"cache-control", b"private, no-cache")]
                if etag in Headers(scope=scope).get("if-none-match", ""):
                    start_message = {**start_message, "status": 304, "headers": []}
                    message = {**message, "body": b""}
                start_message["headers"] = [*start_message["headers"], *cache_headers]
            if start_message:
                await send(start_message)
                start_message = None
            await send(message)

        await self.app(scope, receive, send_with_etag)


class MetricsMiddleware:
    """Records each request's duration, and logs all requests except successful GETs."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self.app = app
        self.duration_histogram = Histogram(
            "netlathe_http_request_seconds",
            "Request duration in seconds",
            ("handler", "status"),
            buckets=(0.005, 0.025, 0.1, 0.5, 2.5, 10),
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start_time = time.perf_counter()
        status = 500

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, send_and_record_status)
        finally:
            seconds = time.perf_counter() - start_time
            self.duration_histogram.labels(getattr(scope.get("route"), "name", ""), status).observe(
                seconds
            )
            if scope["method"] != "GET" or status >= 400:
                log_fields = {"method": scope["method"], "path": scope["path"], "status": status}
                job_id = scope.get("path_params", {}).get("job_id")
                logger.info(
                    "Request", extra=log_fields | {"ms": round(seconds * 1000), "job": job_id}
                )
