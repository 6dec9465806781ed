"""The CLI's exit statuses, and the conversion of database errors to one-line messages."""

from collections.abc import Iterator
from contextlib import contextmanager

EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2
EXIT_GOAL_NOT_MET = 3
EXIT_INTERRUPTED = 130


@contextmanager
def translate_database_errors() -> Iterator[None]:
    """Re-raise a database driver's error as a `NetlatheError` that names the settings."""
    from sqlalchemy.exc import DBAPIError

    from netlathe.errors import NetlatheError

    try:
        yield
    except DBAPIError as error:
        cause = str(error.orig).splitlines()[0]
        raise NetlatheError(
            f"the database cannot be used ({cause}): check NETLATHE_DATABASE_URL and NETLATHE_HOME"
        ) from None
