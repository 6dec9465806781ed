"""The directory that holds netlathe's caches and embedded state on this host."""

import os
from pathlib import Path

DEFAULT_HOME_DIRECTORY = "~/.netlathe"


def get_home_directory() -> Path:
    """Return `NETLATHE_HOME` as an absolute path, or the default if it is unset or empty."""
    return Path(os.environ.get("NETLATHE_HOME") or DEFAULT_HOME_DIRECTORY).expanduser().resolve()
