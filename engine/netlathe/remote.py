"""List and download S3 objects through fsspec."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from fsspec import url_to_fs

from netlathe.errors import InputError
from netlathe.fsync import fsync_tree
from netlathe.input_files import make_changed_error
from netlathe.references import Scheme

S3 = Scheme.S3.value
MAX_CONCURRENT_DOWNLOADS = 32  # fsspec defaults to an eighth of the open-file limit


def open_filesystem(url: str) -> tuple[Any, str]:
    """Return an fsspec file system and the path within it.

    Listings are not cached, because other processes write too.
    """
    try:
        return url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot use {url}: {error}. S3 needs netlathe's `s3` extra") from None


def download_tree(fs: Any, source: str, target: Path) -> None:
    """Download a file or directory to `target` atomically."""
    names = fs.find(source)
    if not names:
        raise FileNotFoundError(fs.unstrip_protocol(source))
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=target.parent, prefix=".") as scratch_directory:
        partial_path = Path(scratch_directory, "partial")
        files = [name for name in names if not name.endswith("/")]
        paths = [partial_path / name.removeprefix(source).lstrip("/") for name in files]
        if any(".." in path.parts for path in paths):
            raise InputError(
                f"{fs.unstrip_protocol(source)} has an object name with `..`: rename it"
            )
        fs.get(files, [str(path) for path in paths], batch_size=MAX_CONCURRENT_DOWNLOADS)
        fsync_tree(partial_path)
        try:
            partial_path.replace(target)
        except OSError:
            if not target.exists():  # else another slot has just fetched it
                raise


@contextmanager
def _connect_to_s3(url: str) -> Iterator[tuple[Any, str]]:
    """Yield the file system and path of `url`, and convert S3 errors to InputError."""
    # fsspec reads `a::b` as a chain of file systems, whose second may be any path or URL.
    if "::" in url or not url.removeprefix(S3).partition("/")[0]:
        raise InputError(f"{url} must have the form s3://bucket/prefix, with no `::`: correct it")
    fs, source = open_filesystem(url.rstrip("/"))
    from botocore.exceptions import (
        BotoCoreError,
        ClientError,
        NoCredentialsError,
        ParamValidationError,
    )

    try:
        yield fs, source
    except (FileNotFoundError, PermissionError, ParamValidationError):
        raise InputError(f"{url} does not exist or may not be read: check it") from None
    except NoCredentialsError:
        raise InputError(f"no credentials to read {url}: set the AWS_ variables") from None
    except (BotoCoreError, OSError) as error:
        # s3fs converts the server's errors to OSError, which the local disk raises too.
        if isinstance(error, OSError) and not isinstance(error.__cause__, ClientError):
            raise
        raise InputError(
            f"cannot read {url} ({str(error)[:200]}): check the name, the connection and the AWS_ "
            "variables"
        ) from error


class ObjectVersion(NamedTuple):
    """One object in a listing. `etag` changes with its content, `modified_at` with any write."""

    name: str
    etag: str
    modified_at: str
    size_bytes: int


def list_versions(url: str) -> list[ObjectVersion]:
    """Return the objects under a user's reference, sorted by name."""
    with _connect_to_s3(url) as (fs, source):
        return sorted(
            ObjectVersion(name, info.get("ETag", ""), str(info.get("LastModified")), info["size"])
            for name, info in fs.find(source, detail=True).items()
        )


def download_objects(
    url: str, target: Path, max_bytes: int, versions: list[ObjectVersion] | None = None
) -> None:
    """Copy the object or prefix `url`. Raise InputError unless the copy is that of `versions`."""
    versions = list_versions(url) if versions is None else versions
    if sum(version.size_bytes for version in versions) > max_bytes:
        raise InputError(f"{url} is over the limit of {max_bytes:,} bytes: use a subset")
    with _connect_to_s3(url) as (fs, source):
        download_tree(fs, source, target)
    if list_versions(url) != versions:
        raise make_changed_error(url)
