"""report.html: a job's pages, from the dashboard's templates, as one standalone file."""

import mimetypes
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path, PurePosixPath

from netlathe.report import ModelReport, Report
from netlathe_service.rendering import assets
from netlathe_service.rendering.job_result import JobResult
from netlathe_service.rendering.panels import AppendOnlyPanel
from netlathe_service.rendering.templating import render_template
from netlathe_service.schemas import CurvePointView, EventView


@dataclass(frozen=True)
class JobHistory:
    """The job's data that is in the database but not in `report.json`."""

    name: str | None = None
    curves: Sequence[CurvePointView] = ()
    events: Sequence[EventView] = ()


@dataclass(frozen=True)
class OfflineJobContext:
    """The counterpart of `ServedJobContext` whose URLs are fragments or relative paths."""

    result: JobResult
    directory: Path

    def get_page_url(self, path: str = "") -> str:
        """Return the URL of one of the job's pages."""
        return f"#/{path}"

    def get_model_file_url(self, model: ModelReport, filename: str) -> str:
        """Return the URL of a file in the model's directory."""
        return str(PurePosixPath(model.onnx).with_name(filename))

    def find_result_file(self, path: str) -> str | None:
        """Return the URL of a file of the result, or None if the result has no such file."""
        return path if (self.directory / path).is_file() else None

    def get_image_attributes(self, path: str) -> dict[str, str]:
        """Return the attributes of an `<img>`. The file embeds each image once, for all models."""
        return {"data-image": path}


def _embed_images(report: Report, directory: Path) -> dict[str, str]:
    """Return the data URL of each image that the report references, by path."""
    paths = set()
    for model in report.models:
        if model.test_detail:
            paths |= {mistake.image for mistake in model.test_detail.mistakes}
            for example in model.test_detail.examples:
                paths |= {example.truth.image, example.given.image}
    urls = {}
    for path in sorted(paths):
        if (directory / path).is_file():
            media_type = mimetypes.guess_type(path)[0] or ""
            urls[path] = assets.build_data_url((directory / path).read_bytes(), media_type)
    return urls


def render_report(report: Report, directory: Path, history: JobHistory | None = None) -> str:
    """Return report.html for the result in `directory`. No model file is read."""
    history = history or JobHistory()
    return render_template(
        "report.html",
        {
            "job_context": OfflineJobContext(JobResult.from_report(report), directory),
            "job": None,
            "name": history.name,
            "panels": {
                "curves": AppendOnlyPanel(lambda _: history.curves),
                "events": AppendOnlyPanel(lambda _: history.events),
            },
            "images": _embed_images(report, directory),
            # No text can contain its own hash, so this nonce is safe, and the file is reproducible.
            "nonce": sha256(f"{report.model_dump_json()}{history}".encode()).hexdigest(),
        },
    )
