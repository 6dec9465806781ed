"""Extensions: new jobs that continue the search of a job that has succeeded.

An extension's `prepare` step copies what it needs from the parent's result. Until that step has
finished, the parent cannot be deleted.
"""

from collections.abc import Callable
from hashlib import sha256

from sqlalchemy import select
from sqlalchemy.orm import Session

from netlathe.pipeline.scheduler import schedule_first_step
from netlathe.references import get_upload_id
from netlathe.spec import JobSpec
from netlathe_service.errors import Conflict
from netlathe_service.schemas import ExtendRequest
from netlathe_service.store import jobs, uploads
from netlathe_service.store.database import Database
from netlathe_service.store.idempotency import find_created_id
from netlathe_service.store.keys import Caller, lock_owner
from netlathe_service.store.submission import AdmissionPolicy
from netlathe_service.store.tables import IdempotencyRecord, Job, StepRow
from netlathe_service.validation.references import get_references


def submit_extension(
    db: Database,
    caller: Caller,
    parent_job_id: str,
    request: ExtendRequest,
    admission: AdmissionPolicy,
    validate_spec: Callable[[JobSpec], None],
    idempotency_key: str | None = None,
) -> str:
    """Return the ID of the new job, or of the job that `idempotency_key` created before.

    The extension belongs to the parent's owner, whose uploads and cache it reads.
    """
    body = request.model_dump_json(exclude_unset=True)
    digest = sha256(f"{parent_job_id} {body}".encode()).hexdigest()
    is_parent = (Job.id == parent_job_id) & jobs.build_visibility_filter(caller)
    with db.begin_transaction() as session:
        parent_owner = session.scalar(select(Job.owner).where(is_parent))
        for owner in sorted({caller.owner, parent_owner or caller.owner}):
            lock_owner(session, owner)
        if created_id := find_created_id(session, caller.owner, idempotency_key, digest):
            return created_id
        # Locking an active job while holding its owner's lock could deadlock with a claim.
        parents = jobs.lock_jobs(session, is_parent, Job.state == "succeeded")
        if not parents:
            state = session.scalar(select(Job.state).where(is_parent))
            if state is None:
                raise jobs.make_job_not_found_error(parent_job_id)
            raise Conflict(
                f"only a job that has succeeded can be extended; job {parent_job_id} has the state "
                f"{state!r}. Wait for it to finish, or retry it if it failed or was cancelled."
            )
        [parent] = parents
        parent_spec = JobSpec.model_validate(parent.spec)
        goal = request.merge_goal(parent_spec.goal)
        spec = parent_spec.extend(request.minutes, goal, request.candidates)
        validate_spec(spec)
        admission.check_queue_capacity(session, parent.owner, 1)
        _require_dataset_uploads(session, parent, spec)
        job = _insert_extension(session, parent, spec, request, admission)
        if idempotency_key:
            session.add(
                IdempotencyRecord(
                    owner=caller.owner, key=idempotency_key, digest=digest, job=job.id
                )
            )
        return job.id


def _require_dataset_uploads(session: Session, parent: Job, spec: JobSpec) -> None:
    for field, reference in get_references(spec, is_extension=True).items():
        upload_id = get_upload_id(reference)
        if upload_id and not uploads.mark_used(session, parent.owner, [upload_id]):
            raise Conflict(
                f"job {parent.id} cannot be extended: its {field}, {reference}, has been deleted. "
                "Upload the same file again."
            )


def _insert_extension(
    session: Session, parent: Job, spec: JobSpec, request: ExtendRequest, admission: AdmissionPolicy
) -> Job:
    job = Job(
        owner=parent.owner,
        parent_job_id=parent.id,
        name=request.name or parent.name,
        priority=parent.priority if request.priority is None else request.priority,
        queue=admission.select_queue(spec),
        spec=spec.model_dump(mode="json"),
        # A local command must not lift the confinement of a job that was submitted over HTTP.
        data_roots=parent.data_roots if admission.data_roots is None else admission.data_roots,
    )
    session.add(job)
    session.flush()
    step = schedule_first_step(spec, is_extension=True)
    session.add(StepRow(job=job.id, name=step.name, definition=step.model_dump(mode="json")))
    return job
