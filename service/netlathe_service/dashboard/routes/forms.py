"""The new-job page, and the validation requests of its form and of the extension form."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Request, Response

from netlathe_service.api.dependencies import (
    BackendDependency,
    CallerDependency,
    PathParameter,
    TextFilter,
)
from netlathe_service.dashboard import job_form
from netlathe_service.dashboard.routes.responses import PageRoute, render_page
from netlathe_service.formatting import format_sentence
from netlathe_service.store import job_views, uploads

MAX_SUGGESTED_UPLOADS = 50

router = APIRouter(route_class=PageRoute)
FormBody = Annotated[dict[str, list[str]], Body()]


@router.get("/new")
def get_new_job_page(
    request: Request, backend: BackendDependency, caller: CallerDependency, like: TextFilter = None
) -> Response:
    """Return the new-job form, prefilled from the job whose ID is `like`."""
    initial_fields: dict[str, Any] = {}
    needs_holdout = False
    if like:
        job = job_views.get_job(backend.db, caller, like)
        initial_fields = job.spec.model_dump(exclude_defaults=True)
        initial_fields |= {"name": job.name, "priority": job.priority or None}
        needs_holdout = job.needs_holdout
    return render_page(
        request,
        "new_job.html",
        caller=caller,
        form=job_form,
        values=job_form.format_form_values(initial_fields),
        unsupported_fields=job_form.list_unsupported_fields(initial_fields),
        needs_holdout=needs_holdout,
        uploads=uploads.list_uploads(backend.db, caller.owner, None, MAX_SUGGESTED_UPLOADS).items,
        settings=backend.settings,
    )


@router.post("/new/check")
def validate_job_form(
    request: Request, backend: BackendDependency, caller: CallerDependency, form: FormBody
) -> dict[str, Any]:
    """Return the job that the form describes with its commands, or the form's errors."""
    parsed = job_form.parse_job_form(form, backend.settings.data_roots)
    response = _serialize_form(parsed)
    if parsed.body:
        server_url = str(request.base_url).rstrip("/")
        response["commands"] = job_form.build_commands(parsed.body, server_url)
    return response


@router.post("/jobs/{job_id}/extend/check")
def validate_extension_form(
    job_id: PathParameter, backend: BackendDependency, caller: CallerDependency, form: FormBody
) -> dict[str, Any]:
    """Return the extension request that the form describes, or the form's errors."""
    parent = job_views.get_job(backend.db, caller, job_id)
    return _serialize_form(job_form.parse_extension_form(form, parent.spec))


def _serialize_form(parsed: job_form.ParsedForm) -> dict[str, Any]:
    errors = {path: format_sentence(message) for path, message in parsed.errors.items()}
    return {"body": parsed.body, "errors": errors}
