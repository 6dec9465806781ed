"""Routes that submit, poll, cancel, retry, extend and delete jobs."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from netlathe.report import ModelReport
from netlathe_service.api.dependencies import (
    AfterCursor,
    BackendDependency,
    BeforeCursor,
    CallerDependency,
    IdempotencyKey,
    PageLimit,
    PathParameter,
    TextFilter,
)
from netlathe_service.schemas import (
    CurvePointView,
    EventView,
    ExtendRequest,
    Feed,
    IntermediateResults,
    JobRequest,
    JobState,
    JobView,
    Page,
    StepView,
)
from netlathe_service.store import job_details, job_views, jobs

router = APIRouter(prefix="/jobs", tags=["jobs"])


@router.get("/{job_id}", response_model=JobView)
def get_job(
    job_id: PathParameter, backend: BackendDependency, caller: CallerDependency
) -> Response:
    """Return a job's state and progress."""
    # This is the most frequent request. FastAPI would revalidate a model in a second thread.
    job = job_views.get_job(backend.db, caller, job_id)
    return Response(job.model_dump_json(), media_type="application/json")


@router.post("", status_code=202)
def submit_job(
    job: JobRequest,
    backend: BackendDependency,
    caller: CallerDependency,
    idempotency_key: IdempotencyKey = None,
) -> JobView:
    """Queue a job. Only `model` and `dataset` are required."""
    return job_views.get_job(
        backend.db, caller, backend.submit_request(caller, job, idempotency_key)
    )


@router.get("")
def list_jobs(
    backend: BackendDependency,
    caller: CallerDependency,
    state: Annotated[list[JobState], Query(default_factory=list)],
    batch: TextFilter = None,
    owner: TextFilter = None,
    search: TextFilter = None,
    before: BeforeCursor = None,
    limit: PageLimit = 50,
) -> Page[JobView]:
    """Return one page of the caller's jobs. `search` matches the name, model and datasets."""
    return job_views.list_jobs(
        backend.db,
        caller,
        states=state,
        batch=batch,
        owner=owner,
        search=search,
        before=before,
        limit=limit,
    )


@router.post("/{job_id}/cancel")
def cancel_job(
    job_id: PathParameter, backend: BackendDependency, caller: CallerDependency
) -> JobView:
    """Cancel a queued or running job."""
    jobs.cancel_job(backend.db, caller, job_id)
    return job_views.get_job(backend.db, caller, job_id)


@router.post("/{job_id}/retry", status_code=202)
def retry_job(
    job_id: PathParameter, backend: BackendDependency, caller: CallerDependency
) -> JobView:
    """Queue a failed or cancelled job again. It resumes from its last checkpoint."""
    return backend.retry_job(caller, job_id)


@router.post("/{job_id}/extend", status_code=202)
def extend_job(
    job_id: PathParameter,
    extension: ExtendRequest,
    backend: BackendDependency,
    caller: CallerDependency,
    idempotency_key: IdempotencyKey = None,
) -> JobView:
    """Queue a new job that continues the search of a job that has succeeded."""
    return backend.extend_job(caller, job_id, extension, idempotency_key)


@router.delete("/{job_id}", status_code=204)
def delete_job(job_id: PathParameter, backend: BackendDependency, caller: CallerDependency) -> None:
    """Delete a job that has ended, with its files."""
    backend.delete_job(caller, job_id)


@router.get("/{job_id}/steps")
def list_steps(
    job_id: PathParameter, backend: BackendDependency, caller: CallerDependency
) -> list[StepView]:
    """Return each step's state, attempt number and worker."""
    return job_details.list_steps(backend.db, caller, job_id)


@router.get("/{job_id}/events")
def list_events(
    job_id: PathParameter,
    backend: BackendDependency,
    caller: CallerDependency,
    after: AfterCursor = 0,
    limit: PageLimit = 1000,
) -> Feed[EventView]:
    """Return the job's events that follow the cursor `after`."""
    return job_details.list_events(backend.db, caller, job_id, after, limit)


@router.get("/{job_id}/curves")
def list_curve_points(
    job_id: PathParameter,
    backend: BackendDependency,
    caller: CallerDependency,
    after: AfterCursor = 0,
    limit: PageLimit = 1000,
) -> Feed[CurvePointView]:
    """Return the points of the job's training curves that follow the cursor `after`."""
    return job_details.list_curve_points(backend.db, caller, job_id, after, limit)


@router.get("/{job_id}/findings", name="get_findings")
def get_intermediate_results(
    job_id: PathParameter, backend: BackendDependency, caller: CallerDependency
) -> IntermediateResults:
    """Return the metric, the dataset report and the analysis, as far as they are known."""
    return job_details.get_intermediate_results(backend.db, caller, job_id)


@router.get("/{job_id}/models")
def list_models(
    job_id: PathParameter, backend: BackendDependency, caller: CallerDependency
) -> list[ModelReport]:
    """Return the baseline and the finished candidates. Metrics are final once the job succeeds."""
    return job_details.list_models(backend.db, caller, job_id)
