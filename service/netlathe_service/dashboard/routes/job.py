"""A job's pages: its overview, its analysis, its dataset and each of its models."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response

from netlathe_service.api.dependencies import BackendDependency, CallerDependency, PathParameter
from netlathe_service.dashboard import job_form
from netlathe_service.dashboard.job_context import ServedJobContext, create_name_resolver
from netlathe_service.dashboard.routes.responses import PageRoute, render_live_page
from netlathe_service.rendering.panels import AppendOnlyPanel, Panel, ReplacedPanel, read_all_items
from netlathe_service.store import job_details, job_views

POLL_MS = 1000

router = APIRouter(prefix="/jobs/{job_id}", route_class=PageRoute)


def _load_job_context(
    job_id: PathParameter, backend: BackendDependency, caller: CallerDependency
) -> ServedJobContext:
    # The job is read first, so that the poll which sees its final state also sees all its rows.
    return ServedJobContext(backend, caller, job_views.get_job(backend.db, caller, job_id))


JobContext = Annotated[ServedJobContext, Depends(_load_job_context)]


def _render_job_page(
    request: Request,
    context: ServedJobContext,
    view: str,
    result_panel_names: Sequence[str],
    **variables: Any,
) -> Response:
    """Render one view of a job. The result panels change only when a step completes."""
    job, caller, db = context.job, context.caller, context.backend.db
    steps = job_details.list_steps(db, caller, job.id)
    completed_count = sum(step.state == "succeeded" for step in steps)
    read_curves = partial(job_details.list_curve_points, db, caller, job.id)
    read_events = partial(job_details.list_events, db, caller, job.id)
    panels: dict[str, Panel] = {
        "status": ReplacedPanel(),
        "curves": AppendOnlyPanel(partial(read_all_items, read_curves)),
        "events": AppendOnlyPanel(partial(read_all_items, read_events)),
        **dict.fromkeys(result_panel_names, ReplacedPanel(f"{job.state} {completed_count}")),
    }
    variables |= {"job_context": context, "job": job, "caller": caller, "view": view}
    variables["get_display_name"] = create_name_resolver(db)
    if job.state == "succeeded":  # prefill the extension form
        fields = job.spec.model_dump(
            include={"goal": True, "budget": {"minutes"}}, exclude_defaults=True
        )
        variables |= {"form": job_form, "values": job_form.format_form_values(fields)}
    return render_live_page(request, "job.html", panels, 0 if job.ended else POLL_MS, **variables)


@router.get("")
def get_overview_page(request: Request, context: JobContext) -> Response:
    """Return the page with the selected model, the Pareto frontier and the table of models."""
    return _render_job_page(request, context, "overview", ["selection", "frontier", "models"])


@router.get("/analysis")
def get_analysis_page(request: Request, context: JobContext) -> Response:
    """Return the page with the class separation of each layer."""
    return _render_job_page(request, context, "analysis", ["analysis"])


@router.get("/data")
def get_data_page(request: Request, context: JobContext) -> Response:
    """Return the page with the dataset's classes, splits and skipped files."""
    return _render_job_page(request, context, "data", ["data"])


@router.get("/models/{name}")
def get_model_page(request: Request, context: JobContext, name: PathParameter) -> Response:
    """Return the page of one model."""
    # Raises NotFound for an unknown name.
    job_details.get_model_prefix(context.backend.db, context.caller, context.job.id, name)
    return _render_job_page(request, context, "model", ["model"], model_name=name)
