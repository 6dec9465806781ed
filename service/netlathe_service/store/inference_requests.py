"""Inference requests (`errands` in the HTTP API): inspections and predictions, which need torch.

Each is stored as a job with one step, so it has leases and retries, but is in no job list.
"""

from collections.abc import Collection
from typing import Literal

from pydantic import BaseModel
from sqlalchemy import select

from netlathe.spec import JobSpec
from netlathe_service.errors import NotFound
from netlathe_service.schemas import ACTIVE_STATES, InferenceRequestView
from netlathe_service.store.database import Database, Now
from netlathe_service.store.keys import Caller, lock_owner
from netlathe_service.store.submission import AdmissionPolicy
from netlathe_service.store.tables import Job, StepRow
from netlathe_service.store.workers import HAS_WORKER

RETENTION_SECONDS = 86_400
CLAIM_DELAY_SECONDS = 1  # an idle slot claims a request within this time


class InferenceRequest(BaseModel):
    """The step definition of an inference request."""

    kind: Literal["inspect", "predict"]
    files: dict[str, str] = {}  # storage keys; a prediction has `onnx` and `image`


def submit_request(
    db: Database,
    owner: str,
    request_id: str,
    spec: JobSpec,
    request: InferenceRequest,
    admission: AdmissionPolicy,
) -> None:
    """Queue an inference request as a job with the ID `request_id`."""
    with db.begin_transaction() as session:
        lock_owner(session, owner)
        admission.check_queue_capacity(session, owner, 1)
        fields = {
            "queue": admission.select_queue(spec),
            "spec": spec.model_dump(mode="json"),
            "data_roots": admission.data_roots,
        }
        session.add(
            Job(id=request_id, owner=owner, is_inference_request=True, priority=0, **fields)
        )
        session.flush()
        session.add(StepRow(job=request_id, name=request.kind, definition=request.model_dump()))


def has_waiting_request(db: Database, queues: Collection[str]) -> bool:
    """Return True if an inference request in one of `queues` is waiting for a free slot."""
    query = select(Job.id).join(StepRow).where(Job.is_inference_request, StepRow.state == "ready")
    is_delayed = Job.created_at < Now() - CLAIM_DELAY_SECONDS
    return bool(db.fetch_rows(query.where(Job.queue.in_(queues), is_delayed).limit(1)))


def get_request(db: Database, caller: Caller, request_id: str) -> InferenceRequestView:
    """Return an inference request that the caller may see, or raise `NotFound`."""
    query = select(Job, StepRow.name.label("kind"), StepRow.phase, HAS_WORKER).join(StepRow)
    rows = db.fetch_rows(
        query.where(Job.id == request_id, Job.is_inference_request, caller.build_owner_filter(Job))
    )
    if not rows:
        raise NotFound(f"there is no inference request {request_id!r}: each expires after a day")
    [row] = rows
    no_worker = row.state in ACTIVE_STATES and not row.has_worker
    return InferenceRequestView(**row._mapping, **(row.outcome or {}), no_worker=no_worker)


def get_result_prefix(db: Database, caller: Caller, request_id: str) -> str:
    """Return the storage prefix of the images that a succeeded request's result references."""
    query = select(Job.result_prefix).where(
        Job.id == request_id, Job.is_inference_request, caller.build_owner_filter(Job)
    )
    rows = db.fetch_rows(query.where(Job.state == "succeeded"))
    if not rows:
        raise NotFound(f"there is no succeeded inference request {request_id!r}")
    return rows[0].result_prefix
