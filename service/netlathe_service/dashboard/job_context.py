"""The data and URLs of a job's pages on a server."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property

from netlathe.references import get_upload_id
from netlathe.report import ModelReport
from netlathe_service.artifacts.stored_results import read_report
from netlathe_service.errors import NotFound
from netlathe_service.formatting import shorten_reference
from netlathe_service.orchestration.backend import Backend
from netlathe_service.rendering.job_result import JobResult
from netlathe_service.schemas import JobView
from netlathe_service.store import job_details, uploads
from netlathe_service.store.database import Database
from netlathe_service.store.keys import Caller


def create_name_resolver(db: Database) -> Callable[[str, str], str]:
    """Return a function from an owner and a reference to a display name, cached for one request."""

    @cache
    def get_display_name(owner: str, reference: str) -> str:
        if upload_id := get_upload_id(reference):
            with suppress(NotFound):
                if filename := uploads.get_upload(db, owner, upload_id).name:
                    return filename
        return shorten_reference(reference)

    return get_display_name


@dataclass(frozen=True)
class ServedJobContext:
    """A job as the templates access it. `OfflineJobContext` is the counterpart for report.html."""

    backend: Backend
    caller: Caller
    job: JobView

    @cached_property
    def result(self) -> JobResult:
        """The job's result so far. It is loaded lazily, because most polls do not need it."""
        if self.job.state == "succeeded":
            report = read_report(self.backend.storage, self._get_result_prefix())
            return JobResult.from_report(report)
        models = job_details.list_models(self.backend.db, self.caller, self.job.id)
        summary = job_details.get_intermediate_results(self.backend.db, self.caller, self.job.id)
        return JobResult(self.job.spec, models, summary.metric, summary.data, summary.analysis)

    def get_page_url(self, path: str = "") -> str:
        """Return the URL of one of the job's pages."""
        return f"/jobs/{self.job.id}/{path}".rstrip("/")

    def get_model_file_url(self, model: ModelReport, filename: str) -> str:
        """Return the URL of a file in the model's directory."""
        return f"/api/v1/jobs/{self.job.id}/models/{model.name}/{filename}"

    def find_result_file(self, path: str) -> str | None:
        """Return the URL of a file of the result, or None if the result has no such file."""
        if self.job.state != "succeeded":
            return None
        exists = path in self.backend.storage.list_file_sizes(self._get_result_prefix())
        return self._get_file_url(path) if exists else None

    def get_image_attributes(self, path: str) -> dict[str, str]:
        """Return the attributes of an `<img>` that shows an image of the result."""
        return {"src": self._get_file_url(path)}

    def _get_file_url(self, path: str) -> str:
        return f"/api/v1/jobs/{self.job.id}/files/{path}"

    def _get_result_prefix(self) -> str:
        return job_details.get_result_prefix(self.backend.db, self.caller, self.job.id)
