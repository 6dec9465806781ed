"""Enforces the headers that describe a request's content: its range, encoding and digests."""

import hashlib
from base64 import b64decode, b64encode

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from netlathe.errors import InputError
from netlathe_service.api.errors import build_error_response

PARTIAL_CONTENT_HEADERS = ("Content-Range", "Upload-Offset", "Upload-Length", "Upload-Complete")
# The values with which the received bytes are the content itself.
IDENTITY_ENCODINGS = {
    "Content-Encoding": {"identity"},
    "Transfer-Encoding": {"chunked"},
    "Content-Transfer-Encoding": {"binary", "8bit", "7bit"},
}
DIGEST_HEADERS = ("Content-Digest", "Repr-Digest", "Digest")  # RFC 9530, and RFC 3230 before it
HASHLIB_NAMES = {"sha-256": "sha256", "sha-512": "sha512", "sha": "sha1", "md5": "md5"}


class ContentVerifier:
    """Checks content against its headers. Each failure raises `InputError`."""

    def __init__(self, headers: Headers) -> None:
        _reject_partial_or_encoded_content(headers)
        self._expected_digests = _parse_digests(headers)
        self._hashers = {
            algorithm: hashlib.new(HASHLIB_NAMES[algorithm], usedforsecurity=False)
            for _, algorithm, _ in self._expected_digests
        }

    def update(self, chunk: bytes) -> None:
        """Add a chunk of the content to each digest."""
        for hasher in self._hashers.values():
            hasher.update(chunk)

    def verify_digests(self) -> None:
        """Raise `InputError` if a digest of the complete content differs from its header."""
        for header, algorithm, expected in self._expected_digests:
            actual = self._hashers[algorithm].digest()
            if actual != expected:
                raise InputError(
                    f"{header} does not match the received content, whose {algorithm} digest in "
                    f"base64 is {b64encode(actual).decode()}. Nothing was stored; send it again."
                )


class ContentHeadersMiddleware:
    """Fails the read of a body's last chunk if a digest differs, so no route acts on the body."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] == "GET":
            return await self.app(scope, receive, send)
        try:
            verifier = ContentVerifier(Headers(scope=scope))
        except InputError as error:
            return await build_error_response(error)(scope, receive, send)

        async def receive_verified() -> Message:
            message = await receive()
            if message["type"] == "http.request":
                verifier.update(message.get("body", b""))
                if not message.get("more_body"):
                    verifier.verify_digests()
            return message

        await self.app(scope, receive_verified, send)


def _list_values(headers: Headers, header: str) -> list[str]:
    return [value.strip() for line in headers.getlist(header) for value in line.split(",")]


def _reject_partial_or_encoded_content(headers: Headers) -> None:
    for header in PARTIAL_CONTENT_HEADERS:
        if header in headers:
            raise InputError(
                f"{header}: {headers[header]} requests a partial upload, which is not supported. "
                "Send the whole file without this header."
            )
    for header, encodings in IDENTITY_ENCODINGS.items():
        for value in _list_values(headers, header):
            if value and value.lower() not in encodings:
                raise InputError(f"{header}: {value} is not supported. Send the content unencoded.")


def _parse_digests(headers: Headers) -> list[tuple[str, str, bytes]]:
    """Return each digest in a supported algorithm, as (header, algorithm, digest)."""
    entries = [("Content-MD5", "md5", value) for value in _list_values(headers, "Content-MD5")]
    for header in DIGEST_HEADERS:
        members = [value.partition("=") for value in _list_values(headers, header)]
        supported = [
            (header, algorithm.lower(), value)
            for algorithm, _, value in members
            if algorithm.lower() in HASHLIB_NAMES
        ]
        if members and not supported:
            raise InputError(
                f"{header}: {headers[header]} cannot be verified. "
                f"Use one of the algorithms {', '.join(HASHLIB_NAMES)}."
            )
        entries += supported
    return [(header, name, _decode_digest(header, value)) for header, name, value in entries]


def _decode_digest(header: str, value: str) -> bytes:
    try:
        return b64decode(value.partition(";")[0].strip(":"), validate=True)
    except ValueError:
        raise InputError(f"{header} has the digest {value!r}. Encode it in base64.") from None
