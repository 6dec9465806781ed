"""The responses of a page's route: the full page, panel updates for a poll, or an error page."""

from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import urlencode

from fastapi import Request, Response
from fastapi.dependencies.models import Dependant
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from fastapi.routing import APIRoute

from netlathe.errors import InputError
from netlathe_service.errors import HTTP_STATUS_BY_ERROR, BadField, Unauthorized
from netlathe_service.rendering.panels import Panels
from netlathe_service.rendering.templating import render_panel_update, render_template

PANEL_TAGS_HEADER = "x-panels"  # a poll sends `name:tag` for each panel on the page
PAGE_HEADERS = {
    # Plotly needs inline styles. They cannot leak data, because no other origin is allowed.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
        "img-src 'self' data: blob:; connect-src 'self'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def render_page(request: Request, template: str, status: int = 200, **variables: Any) -> Response:
    """Return a full HTML page with the security headers."""
    defaults: dict[str, Any] = {"request": request, "caller": None, "poll_ms": 0, "panels": {}}
    return HTMLResponse(render_template(template, defaults | variables), status, PAGE_HEADERS)


def render_live_page(
    request: Request, template: str, panels: Panels, poll_ms: int, **variables: Any
) -> Response:
    """Return the page or, for a poll, its changed panels. A `poll_ms` of 0 stops the polling."""
    variables |= {"panels": panels, "poll_ms": poll_ms}
    if PANEL_TAGS_HEADER not in request.headers:
        return render_page(request, template, **variables)
    variables["request"] = request
    client_tags = dict(
        part.partition(":")[::2] for part in request.headers[PANEL_TAGS_HEADER].split(",")
    )
    updates = {
        name: update._asdict()
        for name in panels
        if name in client_tags
        and (update := render_panel_update(name, client_tags[name], variables))
    }
    return JSONResponse(
        {"panels": updates, "poll_ms": poll_ms}, headers=PAGE_HEADERS | {"Vary": PANEL_TAGS_HEADER}
    )


class PageRoute(APIRoute):
    """A route that reports bad input as an HTML page to a browser, and as JSON to other clients."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle_request = super().get_route_handler()
        parameter_names = _list_query_parameters(self.dependant)

        async def handle_with_error_page(request: Request) -> Response:
            try:
                _validate_query(request, parameter_names)
                return await handle_request(request)
            except (InputError, RequestValidationError) as error:
                if "text/html" not in request.headers.get("accept", ""):
                    raise
                return _render_error(request, error)

        return handle_with_error_page


def _list_query_parameters(dependant: Dependant) -> list[str]:
    """Return the names that a route and its dependencies read. Pages have no OpenAPI schema."""
    names = [parameter.alias for parameter in dependant.query_params]
    for dependency in dependant.dependencies:
        names += _list_query_parameters(dependency)
    return names


def _validate_query(request: Request, parameter_names: list[str]) -> None:
    """Reject what the route would ignore: a misspelled filter must not list every job."""
    for name in request.query_params:
        if name not in parameter_names:
            expected = ", ".join(parameter_names) or "none"
            raise BadField(name, f"unknown query parameter; this page accepts {expected}")
        if len(request.query_params.getlist(name)) > 1:
            raise BadField(name, "the query parameter is repeated; give it once")


def _render_error(request: Request, error: Exception) -> Response:
    if isinstance(error, Unauthorized):
        next_url = f"{request.url.path}?{request.url.query}".rstrip("?")
        query = "" if next_url == "/" else f"?{urlencode({'next': next_url})}"
        return RedirectResponse(f"/sign-in{query}", 303)
    if isinstance(error, RequestValidationError):
        error = InputError("the URL has an invalid path or query parameter: check it")
    status = next(
        HTTP_STATUS_BY_ERROR[error_type][0]
        for error_type in type(error).__mro__
        if error_type in HTTP_STATUS_BY_ERROR
    )
    return render_page(request, "error.html", status, message=str(error))
