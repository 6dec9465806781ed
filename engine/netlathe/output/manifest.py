"""The output manifest: a hidden file that lists what netlathe wrote in a directory."""

from pathlib import Path, PureWindowsPath
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ValidationError

from netlathe.checksums import Checksum, compute_checksum
from netlathe.fsync import fsync_tree

MANIFEST_FILENAME = ".netlathe-files.json"
CHECKSUM_SUFFIX = ".netlathe-sha256"


def is_contained_path(name: str) -> bool:
    """Return True if `name`, joined to a directory, stays inside it on every platform."""
    path = PureWindowsPath(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in name


def _validate_relative_path(name: str) -> str:
    if not is_contained_path(name):
        raise ValueError(f"{name!r} is not a path inside the directory")
    return name


RelativePath = Annotated[str, AfterValidator(_validate_relative_path)]


class OutputManifest(BaseModel):
    """The checksums of netlathe's files in one directory, by relative POSIX path."""

    # The files of one job's result. The next result replaces all of them.
    result_files: dict[RelativePath, Checksum] = {}
    # The previous result's files. Empty unless a replacement is in progress or was interrupted.
    previous_files: dict[RelativePath, Checksum] = {}
    # True if the directory held no file of the user's when the first result was written.
    is_dedicated: bool = False


def get_checksum_filename(filename: str) -> str:
    """Return the name of the hidden file that holds the SHA-256 of a single output file."""
    return f".{filename}{CHECKSUM_SUFFIX}"


def compute_checksums(directory: Path) -> dict[str, Checksum]:
    """Return the checksum of each file under `directory`, except hidden files."""
    paths = sorted(path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): compute_checksum(path) for path in paths}


def read_manifest(directory: Path) -> OutputManifest | None:
    """Return the directory's manifest, or None if it is missing or invalid."""
    try:
        return OutputManifest.model_validate_json((directory / MANIFEST_FILENAME).read_bytes())
    except (OSError, ValidationError):
        return None


def write_manifest(directory: Path, manifest: OutputManifest) -> None:
    """Replace the manifest atomically."""
    partial_path = directory / f"{MANIFEST_FILENAME}.partial"
    partial_path.unlink(missing_ok=True)
    partial_path.write_text(manifest.model_dump_json(), encoding="utf-8")
    fsync_tree(partial_path)
    partial_path.replace(directory / MANIFEST_FILENAME)


def write_result_manifest(directory: Path) -> None:
    """Record every file of a newly created result directory."""
    write_manifest(directory, OutputManifest(result_files=compute_checksums(directory)))
