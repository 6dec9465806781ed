"""Signing in with a key, through the link that `netlathe serve` prints or through a form."""

import re
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse

from netlathe_service.api import cookies
from netlathe_service.api.dependencies import BackendDependency
from netlathe_service.dashboard.routes.responses import PAGE_HEADERS, PageRoute, render_page
from netlathe_service.errors import Unauthorized
from netlathe_service.orchestration.backend import Backend

router = APIRouter(route_class=PageRoute)
_SAME_ORIGIN_PATH = re.compile(r"/(\w[\w/%?&=+.-]*)?", re.ASCII)


def _start_session(request: Request, backend: Backend, key: str, next_url: str) -> Response:
    try:
        backend.authenticate_key(key)
    except Unauthorized as error:
        return render_page(request, "sign_in.html", key="", next=next_url, error=str(error))
    response = RedirectResponse(
        next_url if _SAME_ORIGIN_PATH.fullmatch(next_url) else "/", 303, PAGE_HEADERS
    )
    cookies.set_session_cookie(request, response, key)
    return response


@router.get("/sign-in")
def get_sign_in_page(
    request: Request, backend: BackendDependency, key: str = "", next: str = "/"
) -> Response:
    """Return the sign-in form, or sign in with the key of a URL that the user opened directly."""
    # A link on another page needs confirmation: it could contain an attacker's key (login CSRF).
    if key and request.headers.get("sec-fetch-site") == "none":
        return _start_session(request, backend, key, next)
    return render_page(request, "sign_in.html", key=key, next=next, error="")


@router.post("/sign-in")
def sign_in(
    request: Request,
    backend: BackendDependency,
    key: Annotated[str, Form()] = "",
    next: Annotated[str, Form()] = "/",
) -> Response:
    """Set the session cookie from the form's key, and redirect to `next`."""
    cookies.require_same_origin(request)
    return _start_session(request, backend, key.strip(), next)


@router.post("/sign-out")
def sign_out(request: Request) -> Response:
    """Clear the session cookie."""
    cookies.require_same_origin(request)
    response = RedirectResponse("/sign-in", 303)
    cookies.clear_session_cookie(request, response)
    return response
