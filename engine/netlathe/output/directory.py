"""Write a result into a user's directory, for the library, the client and every command.

A new result replaces all unmodified files of the previous one, and nothing else.
"""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from netlathe.checksums import Checksum, compute_checksum
from netlathe.errors import InputError
from netlathe.fsync import fsync_tree
from netlathe.model_files import MODEL_FILES
from netlathe.output.conflicts import check_inputs, check_user_files
from netlathe.output.integrity import find_unmodified_files
from netlathe.output.layout import (
    IMAGE_DIRECTORY,
    REPORT_HTML,
    REPORT_JSON,
    SEARCH_STATE_JSON,
    SPLITS_CSV,
    list_image_files,
)
from netlathe.output.manifest import (
    MANIFEST_FILENAME,
    OutputManifest,
    compute_checksums,
    read_manifest,
    write_manifest,
)
from netlathe.spec import JobSpec

LOCK_FILENAME, STAGING_DIRECTORY = ".netlathe-lock", ".netlathe-staging"


def create_output_directory(directory: Path) -> None:
    """Create `directory` if it is missing. Raise InputError unless it is writable."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot create the output directory {directory} ({error.strerror}): choose another"
        ) from None
    if not os.access(directory, os.W_OK):
        raise InputError(f"the output directory {directory} is not writable: choose another")


def check_output_directory(directory: Path, spec: JobSpec, input_paths: Sequence[Path]) -> None:
    """Before the job runs, raise `OutputConflictError` if its result could not be written."""
    if not directory.is_dir():
        return
    names = _predict_result_files(directory, spec)
    unmodified_files = find_unmodified_files(directory)
    check_inputs(directory, names | unmodified_files.keys(), input_paths)
    check_user_files(directory, names, unmodified_files)


def _predict_result_files(directory: Path, spec: JobSpec) -> set[str]:
    """Return the paths that the job may write, as far as they can collide with existing ones."""
    stems = [plan.name for plan in spec.plans] or [r"c\d+"]
    stems.append("baseline")
    if spec.has_control:
        stems.append("control")
    if spec.compare_with:
        stems.append(r"stock-\d+")
    pattern = re.compile(rf"({'|'.join(stems)})(-seed-\d+)?(-int8)?")
    model_names = [path.name for path in directory.iterdir() if pattern.fullmatch(path.name)]
    return {
        *(REPORT_JSON, REPORT_HTML, SPLITS_CSV, SEARCH_STATE_JSON),
        *(f"{model}/{name}" for model in model_names for name in MODEL_FILES),
        f"{IMAGE_DIRECTORY}/0.png",
        *list_image_files(directory),
    }


@contextmanager
def stage_result(
    directory: Path, input_paths: Sequence[Path] = (), is_addition: bool = False
) -> Iterator[Path]:
    """Yield a new path at which to create a result directory, then move its files to `directory`.

    On an exception or a conflict, `directory` is left as it was. With `is_addition`, the staged
    files join the existing result. If nothing is staged, the existing result is deleted.
    """
    is_new = not directory.exists()
    create_output_directory(directory)
    staging_root = directory / STAGING_DIRECTORY
    try:
        with FileLock(directory / LOCK_FILENAME):
            shutil.rmtree(staging_root, ignore_errors=True)  # left by a killed process
            staging_root.mkdir()
            try:
                yield staging_root / "result"
                _commit_result(staging_root / "result", directory, input_paths, is_addition)
            finally:
                shutil.rmtree(staging_root)
    finally:
        if not (directory / MANIFEST_FILENAME).exists():
            (directory / LOCK_FILENAME).unlink(missing_ok=True)
            if is_new:
                _remove_if_empty(directory)


def delete_result(directory: Path, input_paths: Sequence[Path]) -> None:
    """Delete the result's unmodified files, and `directory` if nothing else is in it."""
    with stage_result(directory, input_paths):
        pass
    _remove_if_empty(directory)


def _commit_result(
    staging: Path, directory: Path, input_paths: Sequence[Path], is_addition: bool
) -> None:
    new_files, old_files = compute_checksums(staging), find_unmodified_files(directory)
    # Downloading a result again keeps the reports that `netlathe measure` added to it.
    report_checksum = new_files.get(REPORT_JSON)
    is_same_result = report_checksum is not None and report_checksum == old_files.get(REPORT_JSON)
    result_files = old_files | new_files if is_addition or is_same_result else new_files
    stale_names = old_files.keys() - result_files.keys()
    changed_names = {
        name
        for name, checksum in new_files.items()
        if not _has_checksum(directory / name, checksum)
    }
    check_inputs(directory, changed_names | stale_names, input_paths)
    check_user_files(directory, changed_names, old_files)

    old_manifest = read_manifest(directory)
    is_dedicated = old_manifest.is_dedicated if old_manifest else not any(directory.glob("[!.]*"))
    manifest = OutputManifest(result_files=result_files, is_dedicated=is_dedicated)
    for name in changed_names:
        fsync_tree(staging / name)
    # If the process dies below, the next run recognizes the files of both results.
    write_manifest(directory, manifest.model_copy(update={"previous_files": old_files}))
    for name in stale_names:
        (directory / name).unlink()
    for name in sorted(changed_names, key=lambda name: name == REPORT_JSON):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(directory / name)
    for parent in {(directory / name).parent for name in stale_names} - {directory}:
        _remove_if_empty(parent)
    if result_files:
        write_manifest(directory, manifest)
    else:
        (directory / MANIFEST_FILENAME).unlink()


def _has_checksum(path: Path, checksum: Checksum) -> bool:
    has_size = path.is_file() and path.stat().st_size == checksum.size_bytes
    return has_size and compute_checksum(path) == checksum


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
