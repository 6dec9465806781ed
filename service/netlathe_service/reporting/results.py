"""A job's result as users download it: its report, report.html, or the whole directory."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from netlathe.output.layout import REPORT_JSON
from netlathe.output.manifest import MANIFEST_FILENAME, write_result_manifest
from netlathe.report import Report
from netlathe_service.artifacts.stored_results import REPORT_HTML, read_report, verify_stored_sizes
from netlathe_service.orchestration.backend import Backend
from netlathe_service.store import job_details, job_views
from netlathe_service.store.keys import ADMIN, Caller


def get_report(backend: Backend, caller: Caller, job_id: str) -> Report:
    """Return the report of a job that has succeeded."""
    return read_report(backend.storage, job_details.get_result_prefix(backend.db, caller, job_id))


def _render_report_html(backend: Backend, job_id: str, result_directory: Path) -> bytes:
    from netlathe_service.rendering.panels import read_all_items
    from netlathe_service.rendering.report_page import JobHistory, render_report

    history = JobHistory(
        job_views.get_job(backend.db, ADMIN, job_id).name,
        read_all_items(partial(job_details.list_curve_points, backend.db, ADMIN, job_id)),
        read_all_items(partial(job_details.list_events, backend.db, ADMIN, job_id)),
    )
    report = Report.model_validate_json((result_directory / REPORT_JSON).read_bytes())
    return render_report(report, result_directory, history).encode()


def write_report_html(backend: Backend, job_id: str, result_directory: Path) -> None:
    """Add report.html and the manifest to a new result. A worker calls this once per job."""
    try:
        _write_missing_report_html(backend, job_id, result_directory)
    except Exception:
        (result_directory / REPORT_HTML).unlink(missing_ok=True)  # each download then renders it
        raise
    finally:
        if not (result_directory / MANIFEST_FILENAME).exists():
            write_result_manifest(result_directory)


def _write_missing_report_html(backend: Backend, job_id: str, result_directory: Path) -> None:
    path = result_directory / REPORT_HTML
    if not path.exists():
        path.write_bytes(_render_report_html(backend, job_id, result_directory))


def get_report_html(backend: Backend, caller: Caller, job_id: str) -> bytes:
    """Return the job's stored report.html, or render it if the result has none."""
    storage = backend.storage
    prefix = job_details.get_result_prefix(backend.db, caller, job_id)
    if REPORT_HTML in storage.list_file_sizes(prefix):
        return storage.read_bytes(f"{prefix}/{REPORT_HTML}")
    if not storage.is_remote:
        return _render_report_html(backend, job_id, storage.get_local_path(prefix))
    with TemporaryDirectory() as temporary_directory:
        result_directory = Path(temporary_directory, "result")
        storage.copy_to_local(prefix, result_directory)
        return _render_report_html(backend, job_id, result_directory)


def copy_result(backend: Backend, caller: Caller, job_id: str, destination: Path) -> None:
    """Copy the job's verified result, with report.html, to the new directory `destination`."""
    prefix = job_details.get_result_prefix(backend.db, caller, job_id)
    verify_stored_sizes(backend.storage, prefix)
    backend.storage.copy_to_local(prefix, destination)
    _write_missing_report_html(backend, job_id, destination)
