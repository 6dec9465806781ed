"""Determine whether a result's files are still as netlathe wrote them."""

import json
import statistics
from hashlib import sha256
from pathlib import Path
from zipfile import is_zipfile

from netlathe.checksums import Checksum, compute_checksum
from netlathe.errors import NetlatheError
from netlathe.model_files import generate_predict_script
from netlathe.output.layout import (
    REPORT_JSON,
    list_optional_files,
    list_required_files,
    read_report_file,
)
from netlathe.output.manifest import read_manifest
from netlathe.report import Report

# A result's files are written together. Without a manifest, a later write counts as an edit.
MAX_WRITE_DELAY_SECONDS = 300
_RELEASE_0_1_0_SCRIPT_SHA256 = "63a65f20181ebf4bf1905ac3ecf5d9532bdd2d5270ae1bdfafefcba12fdf2739"
_IMAGE_TRAILERS = {".png": b"IEND\xaeB`\x82", ".jpg": b"\xff\xd9"}


class IncompleteResultError(NetlatheError):
    """Files of a stored or downloaded result are missing or corrupt."""

    def __init__(self, names: list[str]) -> None:
        super().__init__(
            f"the stored result has {len(names)} missing or corrupt file(s): "
            f"{', '.join(names[:5])}. Restore the storage from a backup, or run the job again."
        )


def verify_result(directory: Path) -> None:
    """Raise `IncompleteResultError` unless every file of the result is present and intact."""
    if manifest := read_manifest(directory):
        invalid_names = [
            name
            for name, checksum in manifest.result_files.items()
            if _read_checksum(directory / name) != checksum
        ]
    elif report := read_report_file(directory / REPORT_JSON):
        names = list_required_files(report) | list_optional_files(directory)
        invalid_names = [name for name in names if not _is_well_formed(directory, name, report)]
    else:
        invalid_names = [REPORT_JSON]
    if invalid_names:
        raise IncompleteResultError(sorted(invalid_names))


def find_unmodified_files(directory: Path) -> dict[str, Checksum]:
    """Return the result files in `directory` that netlathe wrote and nobody has changed since."""
    manifest = read_manifest(directory)
    if manifest is None:
        return {name: compute_checksum(directory / name) for name in _infer_unmodified(directory)}
    return {
        name: checksum
        for name, checksum in (*manifest.previous_files.items(), *manifest.result_files.items())
        if not has_symlink(directory, name) and _read_checksum(directory / name) == checksum
    }


def has_symlink(directory: Path, name: str) -> bool:
    """Return True if any component of the relative path `name` is a symbolic link."""
    return (directory / name).resolve() != directory.resolve() / name


def _read_checksum(path: Path) -> Checksum | None:
    return compute_checksum(path) if path.is_file() else None


def _infer_unmodified(directory: Path) -> list[str]:
    report = read_report_file(directory / REPORT_JSON)
    if report is None:
        return []
    mtimes = {
        name: (directory / name).stat().st_mtime
        for name in list_required_files(report) | list_optional_files(directory)
        if not has_symlink(directory, name) and _is_well_formed(directory, name, report)
    }
    deadline = statistics.median(mtimes.values() or [0]) + MAX_WRITE_DELAY_SECONDS
    # `netlathe measure` adds its reports at any later time.
    return [name for name in mtimes if mtimes[name] <= deadline or name.startswith("report-")]


def _is_well_formed(directory: Path, name: str, report: Report) -> bool:
    """Check a file for which no checksum is recorded, by its format and the report's sizes."""
    path = directory / name
    try:
        match path.suffix:
            case ".onnx":
                sizes = {model.onnx: model.file_bytes for model in report.models}
                return sizes.get(name) == path.stat().st_size
            case ".pt2":
                return is_zipfile(path)
            case ".safetensors":
                return _compute_safetensors_size(path) == path.stat().st_size
            case ".json":
                return isinstance(json.loads(path.read_bytes()), dict)
            case ".py":
                script = path.read_text(encoding="utf-8")
                digest = sha256(script.encode()).hexdigest()
                return digest == _RELEASE_0_1_0_SCRIPT_SHA256 or script == generate_predict_script()
            case ".html":
                page = path.read_bytes()
                return b"<footer>netlathe " in page and page.rstrip().endswith(b"</html>")
            case ".csv":
                return path.read_text(encoding="utf-8-sig").startswith("file,dataset,split\n")
            case suffix:
                trailer = _IMAGE_TRAILERS.get(suffix)
                return trailer is not None and path.read_bytes().endswith(trailer)
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _compute_safetensors_size(path: Path) -> int:
    """Return the size that the file's header implies. `measure` runs without the library."""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(header_bytes, path.stat().st_size)))
    offsets = [header[name]["data_offsets"][1] for name in header if name != "__metadata__"]
    return 8 + header_bytes + max(offsets, default=0)
