"""Routes for batches: jobs that are submitted, monitored and cancelled together."""

from fastapi import APIRouter, Response

from netlathe_service.api.dependencies import (
    BackendDependency,
    BeforeCursor,
    CallerDependency,
    IdempotencyKey,
    PageLimit,
    PathParameter,
)
from netlathe_service.api.downloads import build_attachment_headers
from netlathe_service.reporting.batch_summary import build_summary_csv
from netlathe_service.schemas import BatchAccepted, BatchRequest, BatchView, Page
from netlathe_service.store import batches, jobs

router = APIRouter(prefix="/batches", tags=["batches"])


class CsvResponse(Response):
    """A response with the media type of CSV."""

    media_type = "text/csv"


@router.post("", status_code=202)
def submit_batch(
    batch: BatchRequest,
    backend: BackendDependency,
    caller: CallerDependency,
    idempotency_key: IdempotencyKey = None,
) -> BatchAccepted:
    """Queue every job, or none if any is invalid."""
    return batches.get_accepted_batch(
        backend.db, caller, backend.submit_request(caller, batch, idempotency_key)
    )


@router.get("")
def list_batches(
    backend: BackendDependency,
    caller: CallerDependency,
    before: BeforeCursor = None,
    limit: PageLimit = 50,
) -> Page[BatchView]:
    """Return one page of the caller's batches."""
    return batches.list_batches(backend.db, caller, before, limit)


@router.get("/{batch_id}")
def get_batch(
    batch_id: PathParameter, backend: BackendDependency, caller: CallerDependency
) -> BatchView:
    """Return a batch's state and its job counts."""
    return batches.get_batch(backend.db, caller, batch_id)


@router.post("/{batch_id}/cancel")
def cancel_batch(
    batch_id: PathParameter, backend: BackendDependency, caller: CallerDependency
) -> BatchView:
    """Cancel the batch's jobs that have not ended."""
    jobs.cancel_jobs(backend.db, caller, batch=batch_id)
    return batches.get_batch(backend.db, caller, batch_id)


@router.get("/{batch_id}/summary.csv", response_class=CsvResponse, name="summarise_batch")
def summarize_batch(
    batch_id: PathParameter, backend: BackendDependency, caller: CallerDependency
) -> CsvResponse:
    """Return one row per job, in submission order, with its recommended model and baseline."""
    csv_text = build_summary_csv(backend.db, caller, batch_id)
    return CsvResponse(csv_text, headers=build_attachment_headers(f"{batch_id}.csv"))
