"""Read-only views of batches. A batch's state is derived from the states of its jobs."""

from collections.abc import Sequence
from typing import Any, get_args

from sqlalchemy import Row, func, select

from netlathe_service.errors import NotFound
from netlathe_service.schemas import ACTIVE_STATES, BatchAccepted, BatchView, JobState, Page
from netlathe_service.store.database import Database
from netlathe_service.store.keys import Caller
from netlathe_service.store.pagination import fetch_page
from netlathe_service.store.tables import Batch, Job


def _derive_batch_state(counts: dict[JobState, int]) -> JobState:
    if counts["queued"] == sum(counts.values()):
        return "queued"
    if counts["queued"] or counts["running"]:
        return "running"
    if counts["failed"]:
        return "failed"
    return "cancelled" if counts["cancelled"] else "succeeded"


def _build_views(db: Database, batches: Sequence[Row[Any]]) -> list[BatchView]:
    counts = {batch.id: dict.fromkeys(get_args(JobState), 0) for batch in batches}
    query = select(Job.batch, Job.state, func.count()).where(Job.batch.in_(list(counts)))
    for batch_id, state, count in db.fetch_rows(query.group_by(Job.batch, Job.state)):
        counts[batch_id][state] = count
    return [
        BatchView(
            **batch._mapping,
            state=_derive_batch_state(state_counts),
            counts=state_counts,
            progress=1
            - sum(state_counts[state] for state in ACTIVE_STATES)
            / max(sum(state_counts.values()), 1),
        )
        for batch, state_counts in zip(batches, counts.values(), strict=True)
    ]


def get_batch(db: Database, caller: Caller, batch_id: str) -> BatchView:
    """Return a batch that the caller may see, or raise `NotFound`."""
    rows = db.fetch_rows(
        select(Batch).where(Batch.id == batch_id, caller.build_owner_filter(Batch))
    )
    if not rows:
        raise NotFound(f"there is no batch {batch_id!r}")
    return _build_views(db, rows)[0]


def list_batches(
    db: Database, caller: Caller, before: int | None = None, limit: int = 50
) -> Page[BatchView]:
    """Return one page of the caller's batches."""
    query = select(Batch).where(caller.build_owner_filter(Batch))
    rows, next_cursor = fetch_page(db, query, Batch, before, limit)
    return Page[BatchView](items=_build_views(db, rows), next=next_cursor)


def get_accepted_batch(db: Database, caller: Caller, batch_id: str) -> BatchAccepted:
    """Return a batch with the IDs of its jobs, in submission order."""
    jobs = db.fetch_rows(select(Job.id).filter_by(batch=batch_id).order_by(Job.number))
    return BatchAccepted(**dict(get_batch(db, caller, batch_id)), jobs=[job.id for job in jobs])
