"""Step leases: claiming a step, and renewing its lease.

A claim increments the step's attempt number, and every later write is conditional on that number.
A stalled worker that resumes after losing its lease therefore cannot change any row.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from netlathe.context import CurvePoint, Event, Message, Progress
from netlathe.pipeline.step_types import PARENT_INPUT, STEP_RESULT_ADAPTER, Step, StepResult
from netlathe.spec import JobSpec
from netlathe_service.artifacts import layout
from netlathe_service.errors import LeaseLost
from netlathe_service.store import jobs
from netlathe_service.store.database import Database, Now
from netlathe_service.store.inference_requests import InferenceRequest
from netlathe_service.store.tables import CurvePointRow, Job, Owner, StepRow


@dataclass(frozen=True)
class Lease:
    """The right of one attempt to run a step and to record its result."""

    job: str
    step: str
    attempt: int

    @property
    def output_prefix(self) -> str:
        """The storage prefix of this attempt's output."""
        return layout.get_output_prefix(self.job, self.step, self.attempt)

    @property
    def checkpoint_key(self) -> str:
        """The storage key of this attempt's checkpoint."""
        return layout.get_checkpoint_key(self.job, self.step, self.attempt)


@dataclass(frozen=True)
class StepInputs:
    """Everything that an attempt reads from the database."""

    owner: str
    spec: JobSpec
    step: Step | InferenceRequest
    finished: list[StepResult]
    parent_job_id: str | None
    input_keys: dict[str, str]  # outputs of earlier steps, or an inference request's files
    checkpoint_key: str | None  # the storage key of an earlier attempt's checkpoint
    oom_retry_count: int
    data_roots: list[str] | None  # None allows any path


def claim_step(
    db: Database, worker: str, queues: Collection[str], lease_seconds: float
) -> Lease | None:
    """Lease the next ready step, or return None if there is none.

    Inference requests come first, then the owner with the fewest running steps and the oldest last
    claim. Priority orders only one owner's jobs, so that no owner can starve the others.
    """
    running_counts = (
        select(Job.owner, func.count().label("steps"))
        .join(StepRow)
        .where(StepRow.state == "running")
        .group_by(Job.owner)
        .subquery()
    )
    fairness_order = func.coalesce(running_counts.c.steps, 0), Owner.last_claim_at
    query = (
        select(StepRow, Job.owner)
        .join(Job, Job.id == StepRow.job)
        .join(Owner, Owner.name == Job.owner)
        .outerjoin(running_counts, running_counts.c.owner == Job.owner)
        .where(StepRow.state == "ready", Job.queue.in_(queues))
        .order_by(
            Job.is_inference_request.desc(),
            *fairness_order,
            Job.priority.desc(),
            Job.number,
            StepRow.number,
        )
        .limit(1)
        # Without locking the job's row, so that workers can claim its candidates concurrently.
        .with_for_update(of=StepRow, skip_locked=True)
    )
    with db.begin_transaction() as session:
        for step, owner in session.execute(query).all():
            step.state, step.worker, step.lease_expires_at = (
                "running",
                worker,
                Now() + lease_seconds,
            )
            step.attempt += 1
            step.phase, step.fraction, step.seconds = "starting", 0, 0
            session.execute(update(Owner).where(Owner.name == owner).values(last_claim_at=Now()))
            return Lease(step.job, step.name, step.attempt)
    return None


@contextmanager
def lock_leased_step(db: Database, lease: Lease) -> Iterator[tuple[Session, Job, StepRow]]:
    """Yield a transaction with the job locked. Raise `LeaseLost` if `lease` is no longer valid."""
    with db.begin_transaction() as session:
        locked_jobs = jobs.lock_jobs(session, Job.id == lease.job)
        step = session.scalar(
            select(StepRow).filter_by(
                job=lease.job, name=lease.step, attempt=lease.attempt, state="running"
            )
        )
        if step is None:
            raise LeaseLost(f"{lease.step} of job {lease.job} was cancelled or reassigned")
        yield session, locked_jobs[0], step


def select_finished_steps(session: Session, job: Job) -> Sequence[StepRow]:
    """Return the job's steps that have a result, in the order of their creation."""
    query = select(StepRow).where(StepRow.job == job.id, StepRow.result.is_not(None))
    return session.scalars(query.order_by(StepRow.number)).all()


def start_attempt(db: Database, lease: Lease) -> StepInputs:
    """Mark the job as running, and return the attempt's inputs."""
    with lock_leased_step(db, lease) as (session, job, row):
        job.state = "running"
        job.started_at = job.started_at or Now()
        attempt_suffix = f", attempt {row.attempt}" if row.attempt > 1 else ""
        jobs.log_event(session, job, f"Started on {row.worker}{attempt_suffix}", row.name)
        step = (InferenceRequest if job.is_inference_request else Step).model_validate(
            row.definition
        )
        finished_rows = select_finished_steps(session, job)
        output_prefixes = {
            finished_row.name: layout.get_output_prefix(
                job.id, finished_row.name, finished_row.attempt
            )
            for finished_row in finished_rows
        }
        if isinstance(step, InferenceRequest):
            input_keys = step.files
        else:
            input_keys = {
                name: output_prefixes[name] for name in step.needs if name != PARENT_INPUT
            }
        return StepInputs(
            owner=job.owner,
            spec=JobSpec.model_validate(job.spec),
            step=step,
            finished=[
                STEP_RESULT_ADAPTER.validate_python(finished_row.result)
                for finished_row in finished_rows
            ],
            parent_job_id=job.parent_job_id,
            input_keys=input_keys,
            checkpoint_key=row.checkpoint,
            oom_retry_count=row.oom_retry_count,
            data_roots=job.data_roots,
        )


def renew_lease(
    db: Database,
    lease: Lease,
    lease_seconds: float,
    elapsed_seconds: float,
    events: Sequence[Event] = (),
) -> None:
    """Extend the lease by `lease_seconds`, and store the events that the step has emitted."""
    with lock_leased_step(db, lease) as (session, job, step):
        step.lease_expires_at, step.seconds = Now() + lease_seconds, elapsed_seconds
        for event in events:
            if isinstance(event, Progress):
                step.phase, step.fraction = event.phase, event.fraction
            elif isinstance(event, Message):
                jobs.log_event(session, job, event.text, step.name, event.level)
            elif isinstance(event, CurvePoint):
                loss = event.loss if math.isfinite(event.loss) else None
                point = event.model_dump(exclude={"type", "loss"})
                session.add(CurvePointRow(job=job.id, loss=loss, **point))
            else:
                step.checkpoint = lease.checkpoint_key


def count_ready_steps(db: Database, queue: str, limit: int) -> int:
    """Return the number of ready steps in `queue`, counting at most `limit`."""
    query = select(StepRow.number).join(Job).where(StepRow.state == "ready", Job.queue == queue)
    return len(db.fetch_rows(query.limit(limit)))


def is_output_committed(db: Database, lease: Lease) -> bool:
    """Return True if this attempt is the one that completed its step."""
    query = select(StepRow.number).filter_by(job=lease.job, name=lease.step, attempt=lease.attempt)
    return bool(db.fetch_rows(query.where(StepRow.state == "succeeded")))
