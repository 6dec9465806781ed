"""The static assets: the dashboard's scripts and stylesheets, and Plotly's script."""

import re
from base64 import b64encode
from functools import cache
from hashlib import blake2b
from importlib.util import find_spec
from pathlib import Path

STYLESHEETS = ("base.css", "controls.css", "result.css")
PLOTLY_FILENAME = "plotly.min.js"
MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_STATIC_DIRECTORY = Path(__file__).parents[1] / "rendering" / "static"
_RELATIVE_IMPORT = re.compile(rb'"\./([\w-]+\.js)"')


@cache
def load_assets() -> dict[str, bytes]:
    """Return the content of each asset by file name."""
    plotly_spec = find_spec("plotly")  # located but not imported: only its script is used
    assert plotly_spec and plotly_spec.origin
    paths = [Path(plotly_spec.origin).parent / "package_data" / PLOTLY_FILENAME]
    paths += sorted(_STATIC_DIRECTORY.iterdir())
    return {path.name: path.read_bytes() for path in paths if path.suffix in MEDIA_TYPES}


@cache
def compute_version() -> str:
    """Return a hash of all assets. It is part of their URLs, so browsers may cache them forever."""
    return blake2b(b"".join(load_assets().values()), digest_size=6).hexdigest()


def get_url(name: str) -> str:
    """Return the versioned URL of an asset."""
    return f"/static/{compute_version()}/{name}"


def read_text(name: str) -> str:
    """Return an asset's content as text."""
    return load_assets()[name].decode()


def build_data_url(content: bytes, media_type: str) -> str:
    """Return `content` as a base64 `data:` URL."""
    return f"data:{media_type};base64,{b64encode(content).decode()}"


def build_import_map(entry_name: str) -> dict[str, str]:
    """Return a module and its transitive imports as data URLs, for a page without a server."""
    urls = {}
    pending_names = {entry_name}
    while pending_names:
        name = pending_names.pop()
        source = load_assets()[name]
        urls[name] = build_data_url(_RELATIVE_IMPORT.sub(rb'"\1"', source), "text/javascript")
        pending_names |= {name.decode() for name in _RELATIVE_IMPORT.findall(source)} - urls.keys()
    return dict(sorted(urls.items()))
