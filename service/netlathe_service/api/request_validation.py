"""Rejects the parts of a request that its route would ignore.

A misspelled filter must not select everything. Each route's parameters come from the OpenAPI
schema, so a new route is covered without any declaration.
"""

import json
from collections import Counter
from typing import Any

from fastapi import Request

from netlathe.errors import InputError
from netlathe_service.errors import BadField


async def reject_ignored_input(request: Request) -> None:
    """Raise `InputError` for a query parameter, body or duplicate field that the route ignores."""
    headers = request.headers
    has_body = headers.get("content-length", "0") != "0" or "transfer-encoding" in headers
    if not (has_body or request.query_params):
        return
    operation = _find_operation(request)
    _validate_query(request, operation.get("parameters", []))
    if not has_body:
        return
    if "requestBody" not in operation:
        await _reject_body(request)
    elif "application/json" in operation["requestBody"]["content"]:
        _reject_duplicate_fields(await request.body())


def _find_operation(request: Request) -> dict[str, Any]:
    """Return the OpenAPI operation of the request's route. Its ID is the route's name."""
    return next(
        operation
        for path_item in request.app.openapi()["paths"].values()
        for operation in path_item.values()
        if operation["operationId"] == request.scope["route"].name
    )


def _validate_query(request: Request, parameters: list[dict[str, Any]]) -> None:
    schemas = {entry["name"]: entry["schema"] for entry in parameters if entry["in"] == "query"}
    for name in request.query_params:
        if name not in schemas:
            accepted_names = ", ".join(schemas) or "none"
            raise BadField(name, f"unknown query parameter; this route accepts {accepted_names}")
        values = request.query_params.getlist(name)
        if len(values) > 1 and schemas[name].get("type") != "array":
            raise BadField(name, f"the query parameter is given {len(values)} times; give it once")
        if "" in values:
            raise BadField(name, "the query parameter is empty; give a value or omit it")


async def _reject_body(request: Request) -> None:
    """Some HTTP clients send an empty JSON value with every POST, which is accepted."""
    content = b""
    async for chunk in request.stream():
        content += chunk.strip()
        if not (b"{}".startswith(content) or b"null".startswith(content)):
            raise InputError(f"{request.method} {request.url.path} takes no body; send none")


def _reject_duplicate_fields(body: bytes) -> None:
    def check_pairs(pairs: list[tuple[str, Any]]) -> None:
        for name, count in Counter(name for name, _ in pairs).items():
            if count > 1:
                raise BadField(name, f"the field is given {count} times in one object; keep one")

    try:
        json.loads(body, object_pairs_hook=check_pairs)
    except (ValueError, RecursionError):
        return  # FastAPI reports a body that is not JSON
