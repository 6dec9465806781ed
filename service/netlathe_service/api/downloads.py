"""Routes that download a job's report and files."""

import mimetypes
from typing import Any

from fastapi import APIRouter
from fastapi.responses import HTMLResponse, StreamingResponse

from netlathe.report import Report
from netlathe_service.api.dependencies import BackendDependency, CallerDependency, PathParameter
from netlathe_service.artifacts.storage import Storage
from netlathe_service.artifacts.stored_results import stream_result_zip, verify_stored_sizes
from netlathe_service.errors import NotFound
from netlathe_service.reporting import results
from netlathe_service.store.job_details import get_model_prefix, get_result_prefix

router = APIRouter(prefix="/jobs/{job_id}", tags=["downloads"])
FILE_RESPONSE: dict[str, Any] = {
    "response_class": StreamingResponse,
    "responses": {200: {"content": {"*/*": {}}}},
}


def build_attachment_headers(name: str) -> dict[str, str]:
    """Return headers that make a browser save the response. `name` must not be user input."""
    return {
        "Content-Disposition": f'attachment; filename="{name}"',
        "X-Content-Type-Options": "nosniff",
    }


def send_file(storage: Storage, prefix: str, name: str) -> StreamingResponse:
    """Stream the stored file `name` under `prefix`, or raise `NotFound`."""
    sizes = storage.list_file_sizes(prefix)  # only listed names are opened, which excludes `..`
    if name not in sizes:
        raise NotFound(f"there is no file {name!r}; there are {', '.join(list(sizes)[:10])}")
    return StreamingResponse(
        storage.read_chunks(f"{prefix}/{name}"),
        media_type=mimetypes.guess_type(name)[0] or "application/octet-stream",
        headers=build_attachment_headers(name.rpartition("/")[2])
        | {"Content-Length": str(sizes[name])},
    )


@router.get("/report")
def get_report(
    job_id: PathParameter, backend: BackendDependency, caller: CallerDependency
) -> Report:
    """Return `report.json`. The status is 409 until the job has succeeded."""
    return results.get_report(backend, caller, job_id)


@router.get("/report.html", response_class=HTMLResponse)
def get_report_page(
    job_id: PathParameter, backend: BackendDependency, caller: CallerDependency
) -> HTMLResponse:
    """Return `report.html`, a self-contained page."""
    return HTMLResponse(results.get_report_html(backend, caller, job_id))


@router.get("/result.zip", **FILE_RESPONSE)
def download_result(
    job_id: PathParameter, backend: BackendDependency, caller: CallerDependency
) -> StreamingResponse:
    """Return the result directory as a zip: both reports, and a directory per model."""
    prefix = get_result_prefix(backend.db, caller, job_id)
    verify_stored_sizes(backend.storage, prefix)
    content = stream_result_zip(
        backend.storage, prefix, results.get_report_html(backend, caller, job_id)
    )
    return StreamingResponse(
        content, 200, build_attachment_headers(f"{job_id}.zip"), "application/zip"
    )


@router.get("/files/{path:path}", **FILE_RESPONSE)
def download_file(
    job_id: PathParameter, path: PathParameter, backend: BackendDependency, caller: CallerDependency
) -> StreamingResponse:
    """Return one file of the result, by its path in the report, such as `baseline/model.onnx`."""
    prefix = get_result_prefix(backend.db, caller, job_id)
    verify_stored_sizes(backend.storage, prefix, path)
    return send_file(backend.storage, prefix, path)


@router.get("/models/{name}/{file}", **FILE_RESPONSE)
def download_model(
    job_id: PathParameter,
    name: PathParameter,
    file: PathParameter,
    backend: BackendDependency,
    caller: CallerDependency,
) -> StreamingResponse:
    """Return a file of a model, such as `model.onnx`, as soon as that model is trained."""
    prefix = get_model_prefix(backend.db, caller, job_id, name)
    parent_prefix, _, directory_name = prefix.rpartition("/")
    verify_stored_sizes(backend.storage, parent_prefix, f"{directory_name}/{file}")
    return send_file(backend.storage, prefix, file)
