"""Read-only views of jobs. Polling a job takes one query, for any number of stored jobs."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from sqlalchemy import ColumnElement, Row, and_, bindparam, case, func, literal_column, select
from sqlalchemy.orm import aliased

from netlathe_service.schemas import (
    ACTIVE_STATES,
    MAX_QUEUE_POSITION,
    JobState,
    JobView,
    Page,
    RunningStep,
)
from netlathe_service.store.database import Database
from netlathe_service.store.jobs import build_visibility_filter, make_job_not_found_error
from netlathe_service.store.keys import Caller
from netlathe_service.store.pagination import fetch_page
from netlathe_service.store.tables import Job, StepRow
from netlathe_service.store.workers import HAS_WORKER
from netlathe_service.validation.references import REFERENCE_FIELDS

MAX_IDS_PER_QUERY = 10_000  # SQLite allows 32,766 parameters per query
_OtherJob = aliased(Job)


def _count_queued_jobs(*conditions: ColumnElement[bool]) -> ColumnElement[int]:
    queued_jobs = (
        select(_OtherJob.number)
        .where(_OtherJob.owner == Job.owner, _OtherJob.state == "queued", *conditions)
        .correlate(Job)
        .order_by(_OtherJob.priority, _OtherJob.number)  # index order: LIMIT ends the scan
        .limit(literal_column(str(MAX_QUEUE_POSITION)))
    )
    return select(func.count()).select_from(queued_jobs.subquery()).scalar_subquery()


_JOBS_AHEAD_COUNT = _count_queued_jobs(_OtherJob.priority > Job.priority) + _count_queued_jobs(
    _OtherJob.priority == Job.priority, _OtherJob.number < Job.number
)
_JOBS_WITH_RUNNING_STEPS = select(
    Job,
    case((Job.state == "queued", _JOBS_AHEAD_COUNT)).label("jobs_ahead_count"),
    HAS_WORKER,
    StepRow.name.label("step"),
    StepRow.phase,
    StepRow.fraction,
    StepRow.seconds,
).outerjoin(StepRow, and_(StepRow.job == Job.id, StepRow.state == "running"))
_JOB_BY_ID = _JOBS_WITH_RUNNING_STEPS.where(Job.id == bindparam("id"), ~Job.is_inference_request)


def _build_view(rows: Sequence[Row[Any]]) -> JobView:
    """Build a job's view from its rows: one per running step, or one row without a step."""
    job = rows[0]
    running_steps = sorted((row for row in rows if row.step), key=lambda row: row.step)
    budget_seconds = job.spec["budget"]["minutes"] * 60
    used_seconds = job.seconds_used + sum(row.seconds for row in running_steps)
    is_active = job.state in ACTIVE_STATES
    return JobView(
        **job._asdict(),
        progress=1 if job.state == "succeeded" else min(used_seconds / budget_seconds, 0.99),
        seconds_left=max(budget_seconds - used_seconds, 0) / max(len(running_steps), 1)
        if is_active
        else None,
        activity=[
            RunningStep(step=row.step, phase=row.phase, fraction=row.fraction)
            for row in running_steps
        ],
        place_in_queue=(
            None
            if job.jobs_ahead_count is None
            else min(job.jobs_ahead_count + 1, MAX_QUEUE_POSITION)
        ),
        no_worker=is_active and not job.has_worker,
    )


def get_job(db: Database, caller: Caller, job_id: str) -> JobView:
    """Return a job that the caller may see, or raise `NotFound`."""
    rows = db.fetch_rows(_JOB_BY_ID, id=job_id)
    if not rows or not (caller.admin or rows[0].owner == caller.owner):
        raise make_job_not_found_error(job_id)
    return _build_view(rows)


def list_jobs(
    db: Database,
    caller: Caller,
    *,
    states: Sequence[JobState] = (),
    batch: str | None = None,
    owner: str | None = None,
    search: str | None = None,
    before: int | None = None,
    limit: int = 50,
) -> Page[JobView]:
    """Return one page of the caller's jobs. `search` matches the name, model and datasets."""
    query = select(Job.number).where(build_visibility_filter(caller))
    if states:
        query = query.where(Job.state.in_(states))
    if batch:
        query = query.where(Job.batch == batch)
    if owner:
        query = query.where(Job.owner == owner)
    if search:
        text: ColumnElement[str] = func.coalesce(Job.name, "")
        for field in REFERENCE_FIELDS:
            text += " " + func.coalesce(Job.spec[field].as_string(), "")
        query = query.where(text.icontains(search, autoescape=True))
    page, next_cursor = fetch_page(db, query, Job, before, limit)
    page_query = _JOBS_WITH_RUNNING_STEPS.where(Job.number.in_([row.number for row in page]))
    rows_by_job = groupby(
        db.fetch_rows(page_query.order_by(Job.number.desc())), key=lambda row: row.number
    )
    return Page[JobView](
        items=[_build_view(list(rows)) for _, rows in rows_by_job], next=next_cursor
    )


def has_job(db: Database, job_id: str) -> bool:
    """Return True if a job or inference request with this ID exists."""
    return bool(db.fetch_rows(select(Job.id).where(Job.id == job_id)))


def select_ids(db: Database, ids: Sequence[str], *conditions: ColumnElement[bool]) -> set[str]:
    """Return those of `ids` whose job or inference request exists and meets `conditions`."""
    selected_ids: set[str] = set()
    for start in range(0, len(ids), MAX_IDS_PER_QUERY):
        query = select(Job.id).where(Job.id.in_(ids[start : start + MAX_IDS_PER_QUERY]))
        selected_ids.update(row.id for row in db.fetch_rows(query.where(*conditions)))
    return selected_ids


def select_active_ids(db: Database, ids: Sequence[str]) -> set[str]:
    """Return those of `ids` whose job is queued or running."""
    return select_ids(db, ids, Job.state.in_(ACTIVE_STATES))


def count_jobs(db: Database) -> dict[tuple[str, str], int]:
    """Return the number of jobs, by queue and state."""
    query = (
        select(Job.queue, Job.state, func.count())
        .where(~Job.is_inference_request)
        .group_by(Job.queue, Job.state)
    )
    return {(queue, state): count for queue, state, count in db.fetch_rows(query)}
