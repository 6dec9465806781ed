"""The static assets. They need no key, because the sign-in page uses them."""

import gzip
from functools import cache
from pathlib import PurePath

from fastapi import APIRouter, Request, Response

from netlathe_service.errors import NotFound
from netlathe_service.rendering import assets

router = APIRouter()


@cache
def _compress_asset(name: str) -> bytes:
    return gzip.compress(assets.load_assets()[name], compresslevel=4)


@router.get("/static/{version}/{name}")
def get_static_file(request: Request, version: str, name: str) -> Response:
    """Return an asset. It is cacheable forever if `version` is current."""
    if name not in assets.load_assets():
        raise NotFound(f"the dashboard has no file {name!r}")
    is_current = version == assets.compute_version()
    cache_control = "max-age=31536000, immutable" if is_current else "no-store"
    headers = {"Cache-Control": cache_control, "Vary": "Accept-Encoding"}
    content = assets.load_assets()[name]
    if "gzip" in request.headers.get("accept-encoding", ""):
        content = _compress_asset(name)
        headers["Content-Encoding"] = "gzip"
    return Response(content, 200, headers, assets.MEDIA_TYPES[PurePath(name).suffix])
