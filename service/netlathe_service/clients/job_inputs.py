"""The local paths that a job reads, which writing a result must not change."""

from collections.abc import Sequence
from pathlib import Path

from netlathe.checksums import compute_checksum
from netlathe.model_files import GRAPH_FILENAME
from netlathe.output.integrity import find_unmodified_files
from netlathe.references import get_local_path, get_upload_id
from netlathe.spec import JobSpec
from netlathe_service.clients.local_files import package_for_upload
from netlathe_service.validation.references import get_references


def list_input_paths(spec: JobSpec) -> list[Path]:
    """Return the job's references that are paths."""
    return list(filter(None, map(get_local_path, get_references(spec).values())))


def find_input_paths(specs: Sequence[JobSpec], result_directory: Path) -> list[Path]:
    """Return the paths of submitted jobs' inputs, including those uploaded from the directory.

    An upload keeps no path, so a file or a bundle is matched by its SHA-256, the upload's ID.
    """
    paths = {path for spec in specs for path in list_input_paths(spec)}
    upload_ids = {get_upload_id(spec.model) for spec in specs} - {None}
    if upload_ids:
        for name, checksum in find_unmodified_files(result_directory).items():
            path = result_directory / name
            if checksum.sha256 in upload_ids:
                paths.add(path)
            if path.name == GRAPH_FILENAME:
                with package_for_upload(path.parent) as archive:
                    if compute_checksum(archive).sha256 in upload_ids:
                        paths.add(path.parent)
    return sorted(paths)
