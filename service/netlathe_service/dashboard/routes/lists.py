"""The lists of jobs, batches and workers."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any, get_args

from fastapi import APIRouter, Depends, Request, Response

from netlathe_service.api.dependencies import (
    BackendDependency,
    BeforeCursor,
    CallerDependency,
    PathParameter,
    TextFilter,
)
from netlathe_service.dashboard.job_context import create_name_resolver
from netlathe_service.dashboard.job_form import DEMO_JOB
from netlathe_service.dashboard.routes.responses import PageRoute, render_live_page
from netlathe_service.orchestration.backend import Backend
from netlathe_service.rendering.panels import ReplacedPanel
from netlathe_service.schemas import JobState
from netlathe_service.store import batches, job_views, workers
from netlathe_service.store.keys import Caller

POLL_MS = 2000

router = APIRouter(route_class=PageRoute)


@dataclass(frozen=True)
class JobFilters:
    """The query parameters of a job list."""

    state: JobState | None = None
    search: TextFilter = None
    before: BeforeCursor = None


JobFiltersQuery = Annotated[JobFilters, Depends()]


def _load_job_list(
    backend: Backend, caller: Caller, filters: JobFilters, batch_id: str | None
) -> dict[str, Any]:
    states = [filters.state] if filters.state else []
    page = job_views.list_jobs(
        backend.db,
        caller,
        states=states,
        batch=batch_id,
        search=filters.search,
        before=filters.before,
    )
    return asdict(filters) | {
        "batch_id": batch_id,
        "caller": caller,
        "jobs": page,
        "get_display_name": create_name_resolver(backend.db),
        "states": get_args(JobState),
    }


@router.get("/")
def get_jobs_page(
    request: Request, backend: BackendDependency, caller: CallerDependency, filters: JobFiltersQuery
) -> Response:
    """Return the list of jobs."""
    variables = _load_job_list(backend, caller, filters, batch_id=None)
    return render_live_page(
        request, "jobs.html", {"jobs": ReplacedPanel()}, POLL_MS, demo=DEMO_JOB, **variables
    )


@router.get("/batches")
def get_batches_page(
    request: Request,
    backend: BackendDependency,
    caller: CallerDependency,
    before: BeforeCursor = None,
) -> Response:
    """Return the list of batches."""
    variables = {"caller": caller, "batches": batches.list_batches(backend.db, caller, before)}
    return render_live_page(
        request, "batches.html", {"batches": ReplacedPanel()}, POLL_MS, **variables
    )


@router.get("/batches/{batch_id}")
def get_batch_page(
    request: Request,
    batch_id: PathParameter,
    backend: BackendDependency,
    caller: CallerDependency,
    filters: JobFiltersQuery,
) -> Response:
    """Return one batch with the list of its jobs."""
    batch = batches.get_batch(backend.db, caller, batch_id)
    variables = _load_job_list(backend, caller, filters, batch_id)
    panels = {"batch": ReplacedPanel(), "jobs": ReplacedPanel()}
    return render_live_page(
        request, "batch.html", panels, 0 if batch.ended else POLL_MS, batch=batch, **variables
    )


@router.get("/workers")
def get_workers_page(
    request: Request, backend: BackendDependency, caller: CallerDependency
) -> Response:
    """Return the list of live workers."""
    variables = {"caller": caller, "workers": workers.list_workers(backend.db)}
    return render_live_page(
        request, "workers.html", {"workers": ReplacedPanel()}, POLL_MS, **variables
    )
