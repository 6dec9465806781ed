"""State changes of an accepted job: termination, cancellation, retry and deletion."""

import logging
from collections.abc import Sequence

from sqlalchemy import ColumnElement, Select, SQLColumnExpression, delete, select, update
from sqlalchemy.orm import Session, aliased

from netlathe.spec import JobSpec
from netlathe_service.errors import Conflict, NotFound
from netlathe_service.schemas import ACTIVE_STATES, JobState
from netlathe_service.store.database import Database, Now
from netlathe_service.store.keys import Caller
from netlathe_service.store.submission import AdmissionPolicy
from netlathe_service.store.tables import Batch, Event, Job, StepRow

logger = logging.getLogger(__name__)


def make_job_not_found_error(job_id: str) -> NotFound:
    """Return the error for a job that does not exist or that the caller may not see."""
    return NotFound(f"there is no job {job_id!r}: `netlathe jobs` lists yours")


def build_visibility_filter(caller: Caller) -> ColumnElement[bool]:
    """Return the SQL condition for the jobs that the caller may see, without inference requests."""
    return caller.build_owner_filter(Job) & ~Job.is_inference_request


def lock_jobs(session: Session, *conditions: ColumnElement[bool]) -> Sequence[Job]:
    """Lock and return the matching jobs, in a fixed order to prevent deadlocks."""
    query = select(Job).where(*conditions).order_by(Job.number)
    return session.scalars(query.with_for_update(key_share=True)).all()


def _lock_visible_job(session: Session, caller: Caller, job_id: str) -> Job:
    jobs = lock_jobs(session, Job.id == job_id, build_visibility_filter(caller))
    if not jobs:
        raise make_job_not_found_error(job_id)
    return jobs[0]


def log_event(
    session: Session, job: Job, text: str, step: str | None = None, level: str = "info"
) -> None:
    """Append an event to a locked job. The lock makes events commit in cursor order."""
    text = text.replace("\0", "")
    session.add(Event(job=job.id, step=step, level=level, text=text))
    logger.log(getattr(logging, level.upper()), text, extra={"job": job.id, "step": step})


def end_jobs(session: Session, jobs: Sequence[Job], state: JobState) -> None:
    """Set the final state of locked jobs, and revoke the leases of their running steps."""
    unfinished_steps = (
        StepRow.job.in_([job.id for job in jobs]),
        StepRow.state.in_(("ready", "running")),
    )
    session.execute(
        update(StepRow).where(*unfinished_steps).values(state="cancelled", lease_expires_at=None)
    )
    now = session.scalar(select(Now()))
    for job in jobs:
        job.state, job.ended_at = state, now
        log_event(session, job, f"The job has {'been ' if state == 'cancelled' else ''}{state}")


def cancel_job(db: Database, caller: Caller, job_id: str) -> None:
    """Cancel an active job. Raise `Conflict` if it has succeeded or failed."""
    with db.begin_transaction() as session:
        job = _lock_visible_job(session, caller, job_id)
        if job.state in ACTIVE_STATES:
            end_jobs(session, [job], "cancelled")
        elif job.state != "cancelled":
            raise Conflict(f"job {job_id} has already {job.state}, so there is nothing to cancel")


def cancel_jobs(db: Database, caller: Caller, **column_values: str | None) -> None:
    """Cancel the active jobs that match `column_values`, such as a `batch` or a `queue`."""
    conditions = [getattr(Job, column) == value for column, value in column_values.items()]
    with db.begin_transaction() as session:
        end_jobs(
            session,
            lock_jobs(
                session, *conditions, caller.build_owner_filter(Job), Job.state.in_(ACTIVE_STATES)
            ),
            "cancelled",
        )


def retry_job(db: Database, caller: Caller, job_id: str, admission: AdmissionPolicy) -> None:
    """Queue a failed or cancelled job again, keeping its finished steps and its checkpoints."""
    with db.begin_transaction() as session:
        job = _lock_visible_job(session, caller, job_id)
        if job.state not in ("failed", "cancelled"):
            raise Conflict(f"only a failed or cancelled job can be retried; this is {job.state}")
        admission.check_queue_capacity(session, job.owner, 1)
        job.state = "queued"
        job.error = job.ended_at = None
        job.bad_input = False
        job.rollback_count = 0
        job.queue = admission.select_queue(JobSpec.model_validate(job.spec))
        unfinished_steps = update(StepRow).where(StepRow.job == job.id, StepRow.result.is_(None))
        session.execute(unfinished_steps.values(state="ready", crash_count=0, error=None))
        log_event(session, job, "The job is queued again")


def _select_dependent_extensions(parent_job_id: str | SQLColumnExpression[str]) -> Select[str]:
    """Select the IDs of the active extensions that have not yet copied the parent's result."""
    extension = aliased(Job)
    return (
        select(extension.id)
        .join(StepRow, StepRow.job == extension.id)
        .where(extension.parent_job_id == parent_job_id, extension.state.in_(ACTIVE_STATES))
        .where(StepRow.name == "prepare", StepRow.state != "succeeded")
    )


def delete_job(db: Database, caller: Caller, job_id: str) -> None:
    """Delete a job's rows. Raise `Conflict` if it is active, or an extension still needs it."""
    with db.begin_transaction() as session:
        job = _lock_visible_job(session, caller, job_id)
        if job.state in ACTIVE_STATES:
            raise Conflict(f"job {job_id} is {job.state}: cancel it, then delete it")
        if extension_id := session.scalar(_select_dependent_extensions(job_id)):
            raise Conflict(
                f"job {extension_id} extends job {job_id} and has not yet copied its result: wait "
                f"until its prepare step has finished, or cancel {extension_id}"
            )
        _delete_jobs(session, [job])


def delete_expired_jobs(
    db: Database, retention_seconds: float, is_inference_request: bool, limit: int = 100
) -> list[str]:
    """Delete up to `limit` jobs that ended over `retention_seconds` ago, and return their IDs."""
    query = (
        select(Job)
        .where(
            Job.is_inference_request == is_inference_request,
            Job.ended_at < Now() - retention_seconds,
        )
        .limit(limit)
    )
    query = query.where(~_select_dependent_extensions(Job.id).exists())
    with db.begin_transaction() as session:
        jobs = session.scalars(query.with_for_update(skip_locked=True)).all()
        _delete_jobs(session, jobs)
        return [job.id for job in jobs]


def _delete_jobs(session: Session, jobs: Sequence[Job]) -> None:
    batch_ids = {job.batch for job in jobs if job.batch}
    session.execute(delete(Job).where(Job.id.in_([job.id for job in jobs])))
    has_jobs = select(Job.id).where(Job.batch == Batch.id).exists()
    session.execute(delete(Batch).where(Batch.id.in_(batch_ids), ~has_jobs))
