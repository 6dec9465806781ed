"""Read-only views of a job's steps, events, training curves, models and result."""

from typing import Any

from sqlalchemy import Row, select

from netlathe.report import ModelReport
from netlathe.search.frontier import is_on_frontier
from netlathe_service.errors import Conflict, NotFound
from netlathe_service.schemas import CurvePointView, EventView, Feed, IntermediateResults, StepView
from netlathe_service.store.database import Database
from netlathe_service.store.jobs import build_visibility_filter, make_job_not_found_error
from netlathe_service.store.keys import Caller
from netlathe_service.store.tables import CurvePointRow, Event, Job, Model, StepRow


def _get_visible_job(db: Database, caller: Caller, job_id: str) -> Row[Any]:
    rows = db.fetch_rows(
        select(Job.state, Job.result_prefix).where(
            Job.id == job_id, build_visibility_filter(caller)
        )
    )
    if not rows:
        raise make_job_not_found_error(job_id)
    return rows[0]


def list_steps(db: Database, caller: Caller, job_id: str) -> list[StepView]:
    """Return the job's steps, in the order of their creation."""
    _get_visible_job(db, caller, job_id)
    columns = [getattr(StepRow, field) for field in StepView.model_fields if field != "kind"]
    query = select(*columns, StepRow.definition["kind"].as_string().label("kind"))
    rows = db.fetch_rows(query.where(StepRow.job == job_id).order_by(StepRow.number))
    return [StepView(**row._mapping) for row in rows]


def _fetch_feed(db: Database, table: Any, job_id: str, after: int, limit: int) -> dict[str, Any]:
    query = select(table).where(table.job == job_id, table.id > after)
    rows = db.fetch_rows(query.order_by(table.id).limit(limit + 1))
    items = [row._asdict() for row in rows[:limit]]
    return {
        "items": items,
        "cursor": items[-1]["id"] if items else after,
        "more": len(rows) > limit,
    }


def list_events(
    db: Database, caller: Caller, job_id: str, after: int = 0, limit: int = 1000
) -> Feed[EventView]:
    """Return the job's events that follow the cursor `after`."""
    _get_visible_job(db, caller, job_id)
    return Feed[EventView](**_fetch_feed(db, Event, job_id, after, limit))


def list_curve_points(
    db: Database, caller: Caller, job_id: str, after: int = 0, limit: int = 1000
) -> Feed[CurvePointView]:
    """Return the points of the job's training curves that follow the cursor `after`."""
    _get_visible_job(db, caller, job_id)
    return Feed[CurvePointView](**_fetch_feed(db, CurvePointRow, job_id, after, limit))


def get_intermediate_results(db: Database, caller: Caller, job_id: str) -> IntermediateResults:
    """Return the metric, the dataset report and the analysis, as far as they are known."""
    _get_visible_job(db, caller, job_id)
    query = select(StepRow.result).where(StepRow.name.in_(("prepare", "analyse")))
    results = [
        row.result for row in db.fetch_rows(query.where(StepRow.job == job_id)) if row.result
    ]
    return IntermediateResults(
        **{key: value for result in results for key, value in result.items() if value}
    )


def list_models(db: Database, caller: Caller, job_id: str) -> list[ModelReport]:
    """Return the baseline and the finished candidates, with `on_frontier` set on each."""
    _get_visible_job(db, caller, job_id)
    rows = db.fetch_rows(select(Model.metrics).where(Model.job == job_id).order_by(Model.number))
    model_reports = [ModelReport.model_validate(row.metrics) for row in rows]
    return [
        model.model_copy(update={"on_frontier": is_on_frontier(model, model_reports)})
        for model in model_reports
    ]


def get_model_prefix(db: Database, caller: Caller, job_id: str, name: str) -> str:
    """Return the storage prefix of the files of the job's model `name`."""
    _get_visible_job(db, caller, job_id)
    query = select(Model.storage_prefix, Model.metrics["onnx"].as_string())
    rows = db.fetch_rows(query.where(Model.job == job_id, Model.name == name))
    if not rows:
        raise NotFound(f"job {job_id} has no model {name!r}: its `models` route lists them")
    [(output_prefix, onnx_path)] = rows
    return f"{output_prefix}/{onnx_path}".rpartition("/")[0]


def get_result_prefix(db: Database, caller: Caller, job_id: str) -> str:
    """Return the storage prefix of the job's result. Raise `Conflict` if it has none."""
    job = _get_visible_job(db, caller, job_id)
    if job.result_prefix is None:
        raise Conflict(f"a job has a result once it has succeeded; this one's state is {job.state}")
    return job.result_prefix
