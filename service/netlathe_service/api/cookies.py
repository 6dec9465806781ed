"""The session cookie, and the same-origin check that protects it against CSRF.

SameSite is not sufficient: a browser treats every port of a host as the same site.
"""

from urllib.parse import quote, unquote, urlsplit

from starlette.requests import Request
from starlette.responses import Response

from netlathe_service.errors import Forbidden

MAX_AGE_SECONDS = 30 * 86_400
SAFE_METHODS = ("GET", "HEAD")


def _get_cookie_name(request: Request) -> str:
    # Cookies are shared across ports, and two servers on one host need separate sessions.
    return f"netlathe-{request.url.port or 'key'}"


def require_same_origin(request: Request) -> None:
    """Raise `Forbidden` for a cross-origin request. A page's script cannot set these headers."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    is_safe_method = request.method in SAFE_METHODS
    if site:
        is_navigation = request.headers.get("sec-fetch-dest") == "document"
        is_allowed = site in ("same-origin", "none") or (is_navigation and is_safe_method)
    elif origin:  # over plain HTTP to a remote host, browsers send no Sec-Fetch headers
        is_allowed = urlsplit(origin).netloc == request.headers.get("host")
    else:
        is_allowed = is_safe_method
    if not is_allowed:
        raise Forbidden(
            "the session cookie is not accepted on a cross-origin request: use the dashboard, "
            "or send `Authorization: Bearer KEY`"
        )


def read_session_key(request: Request) -> str | None:
    """Return the API key in the session cookie, or None. Raise for a cross-origin request."""
    if key := request.cookies.get(_get_cookie_name(request)):
        require_same_origin(request)
        return unquote(key)
    return None


def set_session_cookie(request: Request, response: Response, key: str) -> None:
    """Store the API key in an HttpOnly cookie."""
    is_https = request.url.scheme == "https"
    response.set_cookie(
        _get_cookie_name(request), quote(key), MAX_AGE_SECONDS, secure=is_https, httponly=True
    )


def clear_session_cookie(request: Request, response: Response) -> None:
    """Delete the session cookie."""
    response.delete_cookie(_get_cookie_name(request))
