"""Convert exceptions to HTTP responses, which all have the schema `ErrorBody`."""

import errno
import json
import logging
from collections.abc import Mapping, Sequence
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from netlathe.errors import InputError, NetlatheError
from netlathe_service.errors import HTTP_STATUS_BY_ERROR, BadField, DiskFull, Unavailable
from netlathe_service.schemas import ErrorBody, ErrorDetail, FieldError

MAX_FIELD_ERRORS = 20
HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "2"}}

logger = logging.getLogger(__name__)


def _build_response(
    status: int, code: str, message: str, fields: Sequence[FieldError], headers: Mapping[str, str]
) -> Response:
    body = ErrorBody(error=ErrorDetail(code=code, message=message, fields=list(fields)))
    # Unlike pydantic, json can serialize a lone surrogate from the request.
    return Response(json.dumps(body.model_dump()), status, headers, "application/json")


def build_error_response(error: NetlatheError, fields: Sequence[FieldError] = ()) -> Response:
    """Return the response for `error`, with the status and code of its class."""
    status, code = next(
        HTTP_STATUS_BY_ERROR[error_type]
        for error_type in type(error).__mro__
        if error_type in HTTP_STATUS_BY_ERROR
    )
    if isinstance(error, BadField):
        fields = [FieldError(field=error.field, message=error.message)]
    return _build_response(status, code, str(error), fields, HEADERS_BY_STATUS.get(status, {}))


def _build_validation_response(error: RequestValidationError) -> Response:
    field_errors = error.errors()[:MAX_FIELD_ERRORS]
    if field_errors[0]["type"] == "json_invalid":
        detail = f"{field_errors[0]['ctx']['error']} at character {field_errors[0]['loc'][-1]}"
        return build_error_response(InputError(f"the body is not valid JSON: {detail}"))
    if isinstance(error.body, bytes):
        return build_error_response(
            InputError("send the body as JSON, with `Content-Type: application/json`")
        )
    fields = [
        FieldError(
            field=".".join(map(str, field_error["loc"][1:] or field_error["loc"])),
            message=field_error["msg"].removeprefix("Value error, "),
        )
        for field_error in field_errors
    ]
    return build_error_response(
        InputError("; ".join(f"{f.field}: {f.message}" for f in fields)), fields
    )


async def _handle_exception(request: Request, error: Exception) -> Response:
    if isinstance(error, NetlatheError):
        return build_error_response(error)
    if isinstance(error, RequestValidationError):
        return _build_validation_response(error)
    if isinstance(error, ClientDisconnect):
        return build_error_response(
            InputError("the client disconnected before the request was complete")
        )
    if isinstance(error, HTTPException):
        if isinstance(error.__cause__, NetlatheError):  # raised while FastAPI read the body
            return build_error_response(error.__cause__)
        code = HTTPStatus(error.status_code).name.lower()
        return _build_response(error.status_code, code, str(error.detail), (), error.headers or {})
    logger.error("%r", error, extra={"method": request.method, "path": request.url.path})
    if isinstance(error, OperationalError | PoolTimeout):
        return build_error_response(
            Unavailable("the database is temporarily unavailable: retry shortly")
        )
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return build_error_response(
            DiskFull("the server's disk is full: delete old jobs or uploads")
        )
    return build_error_response(NetlatheError("internal server error: see the server's log"))


def register_error_handlers(app: FastAPI) -> None:
    """Make the application respond to every exception with an `ErrorBody`."""
    expected_types = (
        NetlatheError,
        RequestValidationError,
        HTTPException,
        OperationalError,
        PoolTimeout,
    )
    for error_type in (*expected_types, ClientDisconnect, OSError, Exception):
        app.add_exception_handler(error_type, _handle_exception)
