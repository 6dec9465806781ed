"""The worker registry. A worker is alive until its last heartbeat expires."""

from collections.abc import Sequence

from sqlalchemy import delete, exists, func, or_, select
from sqlalchemy.orm import Session

from netlathe_service.schemas import WorkerView
from netlathe_service.store.database import Database, Now
from netlathe_service.store.tables import Job, StepRow, WorkerRow

DEAD_WORKER_RETENTION_SECONDS = 86_400
IS_ALIVE = WorkerRow.heartbeat_expires_at > Now()
HAS_WORKER = exists().where(IS_ALIVE, WorkerRow.queues.contains(Job.queue)).label("has_worker")


def record_heartbeat(
    db: Database, name: str, queues: Sequence[str], slots: list[str], lease_seconds: float
) -> None:
    """Register the worker if it is new, and mark it as alive for `lease_seconds`."""
    with db.begin_transaction() as session:
        worker = session.get(WorkerRow, name) or WorkerRow(
            name=name, queues=" ".join(queues), slots=slots
        )
        worker.seen_at, worker.heartbeat_expires_at = Now(), Now() + lease_seconds
        session.add(worker)


def deregister_worker(db: Database, name: str) -> None:
    """Delete this worker's row, and the rows of workers whose heartbeat expired a day ago."""
    is_removed = or_(
        WorkerRow.name == name,
        WorkerRow.heartbeat_expires_at < Now() - DEAD_WORKER_RETENTION_SECONDS,
    )
    with db.begin_transaction() as session:
        session.execute(delete(WorkerRow).where(is_removed))


def count_slots(session: Session, job: Job) -> int:
    """Return the number of the job's steps that the live workers could run concurrently."""
    query = select(WorkerRow.slots).where(IS_ALIVE, WorkerRow.queues.contains(job.queue))
    return max(sum(map(len, session.scalars(query))), 1)


def list_workers(db: Database, queue: str = "") -> list[WorkerView]:
    """Return the live workers, or only those that read `queue`."""
    busy_slot_count = select(func.count()).where(
        StepRow.state == "running", StepRow.worker == WorkerRow.name
    )
    query = select(WorkerRow, busy_slot_count.scalar_subquery().label("busy"))
    query = query.where(IS_ALIVE, WorkerRow.queues.contains(queue))
    return [WorkerView(**row._mapping) for row in db.fetch_rows(query.order_by(WorkerRow.name))]
