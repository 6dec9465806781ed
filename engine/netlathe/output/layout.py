"""The files of a result directory according to its report.

This identifies a result that has no manifest: one written by release 0.1.0, or copied without
its hidden files.
"""

import re
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from netlathe.model_files import MODEL_FILES
from netlathe.output.manifest import is_contained_path
from netlathe.report import Report

REPORT_JSON, REPORT_HTML, SPLITS_CSV = "report.json", "report.html", "splits.csv"
SEARCH_STATE_JSON = "search_state.json"
IMAGE_DIRECTORY = "_images"
MAX_REPORT_BYTES = 2**28
_IMAGE_NAME = re.compile(r"\d+\.png|\d+(-[a-z0-9-]+)?\.jpg")


def read_report_file(path: Path) -> Report | None:
    """Return the report in `path`, or None if it is not a netlathe report."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_REPORT_BYTES:
            return None
        return Report.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None


def list_required_files(report: Report) -> set[str]:
    """Return the relative paths of the files that every result with this report contains."""
    names = {REPORT_JSON}
    for model in report.models:
        names |= {str(PurePosixPath(model.onnx).parent / name) for name in MODEL_FILES}
        if detail := model.test_detail:
            names |= {mistake.image for mistake in detail.mistakes}
            names |= {drawing.image for e in detail.examples for drawing in (e.truth, e.given)}
    return set(filter(is_contained_path, names))


def list_image_files(directory: Path) -> set[str]:
    """Return the existing files that are named as a result's thumbnails and overlays are."""
    names = (path.name for path in directory.glob(f"{IMAGE_DIRECTORY}/*"))
    return {f"{IMAGE_DIRECTORY}/{name}" for name in names if _IMAGE_NAME.fullmatch(name)}


def list_optional_files(directory: Path) -> set[str]:
    """Return the existing files that a result may contain, including `measure`'s reports."""
    # Release 0.1.0 left the images of the results that it replaced.
    names = {REPORT_HTML, SPLITS_CSV, SEARCH_STATE_JSON} | list_image_files(directory)
    for path in filter(read_report_file, directory.glob("report-*.json")):
        names |= {path.name, f"{path.stem}.html"}
    return {name for name in names if (directory / name).is_file()}
