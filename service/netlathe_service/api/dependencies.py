"""FastAPI dependencies and parameter types that several routes share."""

from typing import Annotated

from fastapi import Depends, Header, Path, Query, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from netlathe_service.api import cookies
from netlathe_service.errors import Forbidden
from netlathe_service.orchestration.backend import Backend
from netlathe_service.store.keys import Caller

# Postgres rejects NUL characters in text, and integers of more than 64 bits.
NO_NUL_PATTERN = r"^[^\x00]*$"
MAX_CURSOR = 2**62

PathParameter = Annotated[str, Path(pattern=NO_NUL_PATTERN)]
TextFilter = Annotated[str | None, Query(pattern=NO_NUL_PATTERN, max_length=200)]
BeforeCursor = Annotated[
    int | None, Query(ge=0, le=MAX_CURSOR, description="The last page's `next`")
]
AfterCursor = Annotated[int, Query(ge=0, le=MAX_CURSOR, description="The last response's `cursor`")]
PageLimit = Annotated[int, Query(ge=1, le=1000)]
IdempotencyKey = Annotated[
    str | None,
    Header(
        pattern=NO_NUL_PATTERN,
        max_length=200,
        description="A request with the same key and body returns the job or batch of the first",
    ),
]


async def get_backend(request: Request) -> Backend:
    """Return the application's backend."""
    return request.app.state.backend


def authenticate_caller(
    request: Request,
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
) -> Caller:
    """Return the caller that the bearer token, or else the session cookie, identifies."""
    key = bearer.credentials if bearer else cookies.read_session_key(request)
    return request.app.state.backend.authenticate_key(key)


BackendDependency = Annotated[Backend, Depends(get_backend)]
CallerDependency = Annotated[Caller, Depends(authenticate_caller)]


async def require_admin(caller: CallerDependency) -> None:
    """Raise `Forbidden` unless the caller has an admin key."""
    if not caller.admin:
        raise Forbidden("this request needs an admin key")
