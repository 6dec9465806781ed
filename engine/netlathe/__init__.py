"""Prune, restructure and distill a pretrained vision model for a labeled image dataset.

Importing the package imports no torch: its public names are imported on first use.
"""

from importlib import import_module
from typing import Any

from netlathe.version import __version__

__all__ = ["__version__"]

_LAZY_IMPORTS = {
    "refine": "netlathe.pipeline.local",
    "extend": "netlathe.pipeline.local",
    "load": "netlathe.export.bundle",
}


def __getattr__(name: str) -> Any:
    if name == "layers":
        return import_module("netlathe.layers")
    if name in _LAZY_IMPORTS:
        return getattr(import_module(_LAZY_IMPORTS[name]), name)
    raise AttributeError(f"module 'netlathe' has no attribute {name!r}")
