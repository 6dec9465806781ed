"""Job submission. A job is accepted when its rows commit; a batch is one transaction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256

from sqlalchemy import func, insert, select
from sqlalchemy.orm import Session

from netlathe.pipeline.scheduler import schedule_first_step
from netlathe.references import get_upload_id
from netlathe.spec import JobSpec
from netlathe_service.errors import BadField, QueueFull
from netlathe_service.schemas import BatchRequest, JobRequest
from netlathe_service.store import uploads
from netlathe_service.store.database import Database
from netlathe_service.store.idempotency import find_created_id
from netlathe_service.store.keys import lock_owner
from netlathe_service.store.tables import Batch, IdempotencyRecord, Job, StepRow, generate_id
from netlathe_service.validation.references import get_references


@dataclass(frozen=True)
class AdmissionPolicy:
    """The queue assignment, the queue limit and the data roots that apply to new jobs."""

    select_queue: Callable[[JobSpec], str]
    max_queued_jobs: int
    data_roots: list[str] | None

    def check_queue_capacity(self, session: Session, owner: str, count: int) -> None:
        """Raise `QueueFull` if `count` more jobs would exceed the owner's limit."""
        query = select(func.count()).where(Job.owner == owner, Job.state == "queued")
        queued_count = session.execute(query).scalar_one()
        if queued_count + count > self.max_queued_jobs:
            raise QueueFull(
                f"you have {queued_count} queued jobs, and {count} more would exceed the limit of "
                f"{self.max_queued_jobs}: wait, cancel some, or raise NETLATHE_MAX_QUEUED_JOBS"
            )


def index_jobs_by_field_prefix(request: JobRequest | BatchRequest) -> dict[str, JobRequest]:
    """Return the request's jobs, by the prefix that their field names have in an error."""
    if isinstance(request, JobRequest):
        return {"": request}
    return {f"jobs.{index}.": job for index, job in enumerate(request.jobs)}


def submit_request(
    db: Database,
    owner: str,
    request: JobRequest | BatchRequest,
    admission: AdmissionPolicy,
    idempotency_key: str | None = None,
) -> str:
    """Return the ID of the new job or batch, or of the one that `idempotency_key` created."""
    digest = sha256(request.model_dump_json().encode()).hexdigest()
    jobs = index_jobs_by_field_prefix(request)
    with db.begin_transaction() as session:
        lock_owner(session, owner)
        is_equivalent = partial(_matches_stored_jobs, session, request=request)
        if created_id := find_created_id(session, owner, idempotency_key, digest, is_equivalent):
            return created_id
        admission.check_queue_capacity(session, owner, len(jobs))
        _require_uploads(session, owner, jobs)
        batch_id = None
        if isinstance(request, BatchRequest):
            batch_id = generate_id()
            session.execute(insert(Batch).values(id=batch_id, owner=owner, name=request.name))
        first_job_id, *_ = _insert_jobs(session, owner, batch_id, list(jobs.values()), admission)
        if idempotency_key:
            created = {"batch": batch_id} if batch_id else {"job": first_job_id}
            session.add(
                IdempotencyRecord(owner=owner, key=idempotency_key, digest=digest, **created)
            )
        return batch_id or first_job_id


def _matches_stored_jobs(
    session: Session, record: IdempotencyRecord, request: JobRequest | BatchRequest
) -> bool:
    """Compare field by field: a request's digest changes whenever an upgrade adds a job field."""
    condition = Job.batch == record.batch if record.batch else Job.id == record.job
    condition &= Job.parent_job_id.is_(None)  # an extension never equals a submission
    stored_jobs = [
        JobRequest(**job.spec, name=job.name, priority=job.priority)
        for job in session.scalars(select(Job).where(condition).order_by(Job.number))
    ]
    if record.batch:
        batch_name = session.scalar(select(Batch.name).where(Batch.id == record.batch))
        return request == BatchRequest(jobs=stored_jobs, name=batch_name)
    return [request] == stored_jobs


def _require_uploads(session: Session, owner: str, jobs: dict[str, JobRequest]) -> None:
    upload_ids_by_field = {
        prefix + field: upload_id
        for prefix, job in jobs.items()
        for field, reference in get_references(job).items()
        if (upload_id := get_upload_id(reference))
    }
    existing_ids = uploads.mark_used(session, owner, set(upload_ids_by_field.values()))
    for field, upload_id in upload_ids_by_field.items():
        if upload_id not in existing_ids:
            raise BadField(field, f"you have no upload {upload_id!r}: upload the file first")


def _insert_jobs(
    session: Session,
    owner: str,
    batch_id: str | None,
    requests: Sequence[JobRequest],
    admission: AdmissionPolicy,
) -> list[str]:
    jobs, steps = [], []
    ids = [generate_id() for _ in requests]
    for job_id, request in zip(ids, requests, strict=True):
        spec = request.to_spec()
        jobs.append(
            {
                "id": job_id,
                "owner": owner,
                "batch": batch_id,
                "name": request.name,
                "priority": request.priority,
                "queue": admission.select_queue(spec),
                "spec": spec.model_dump(mode="json"),
                "data_roots": admission.data_roots,
            }
        )
        step = schedule_first_step(spec)
        steps.append({"job": job_id, "name": step.name, "definition": step.model_dump(mode="json")})
    session.execute(insert(Job).execution_options(render_nulls=True), jobs)
    session.execute(insert(StepRow), steps)
    return ids
