"""The transitions that end an attempt: completion, requeueing, failure and retry after a crash."""

from contextlib import suppress

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from netlathe.pipeline.scheduler import get_remaining_seconds, schedule_next_steps
from netlathe.pipeline.step_types import (
    STEP_RESULT_ADAPTER,
    ExportResult,
    PrepareResult,
    Step,
    StepResult,
    build_search_state,
)
from netlathe.report import ModelReport, Report
from netlathe.search.state import SearchState
from netlathe.spec import JobSpec
from netlathe_service.errors import LeaseLost
from netlathe_service.schemas import JobOutcome, ModelMetrics
from netlathe_service.store import jobs, workers
from netlathe_service.store.database import Database, Now
from netlathe_service.store.leases import Lease, lock_leased_step, select_finished_steps
from netlathe_service.store.tables import Job, Json, Model, StepRow


def complete_step(
    db: Database, lease: Lease, result: StepResult, report: Report | None = None
) -> None:
    """Record a step's result, and add the steps that follow. `finalise` passes `report`."""
    with lock_leased_step(db, lease) as (session, job, step):
        state = _finish_step(session, job, step, result)
        if isinstance(result, PrepareResult | ExportResult):
            _update_models(session, lease, state)
        if report:
            record_success(session, job, lease, report)


def record_success(session: Session, job: Job, lease: Lease, report: Report) -> None:
    """Mark a locked job as succeeded, with the result that the attempt `lease` wrote."""
    session.execute(delete(Model).where(Model.job == job.id))
    for model in report.models:
        _add_model(session, lease, model)
    job.result_prefix = lease.output_prefix
    job.outcome = _build_outcome(report).model_dump()
    jobs.end_jobs(session, [job], "succeeded")


def complete_inference_request(db: Database, lease: Lease, fields: Json) -> None:
    """Mark an inference request as succeeded. `fields` are those of its response."""
    with lock_leased_step(db, lease) as (session, job, step):
        step.state, step.lease_expires_at = "succeeded", None
        job.result_prefix = lease.output_prefix
        job.outcome = fields
        jobs.end_jobs(session, [job], "succeeded")


def requeue_step(db: Database, lease: Lease, reason: str = "is shutting down") -> None:
    """Make the step ready again, without counting a crash. `reason` describes the worker."""
    with lock_leased_step(db, lease) as (session, job, step):
        step.state, step.lease_expires_at = "ready", None
        jobs.log_event(session, job, f"Requeued by {step.worker}, which {reason}", step.name)


def fail_job(db: Database, lease: Lease, reason: str, bad_input: bool = False) -> None:
    """Fail the step and its job without a retry, which would fail in the same way."""
    with lock_leased_step(db, lease) as (session, job, step):
        fail_step(session, job, step, reason, bad_input)


def record_crash(
    db: Database, lease: Lease, reason: str, max_crashes: int, out_of_memory: bool = False
) -> None:
    """Record a crash, and retry the step unless it has now crashed `max_crashes` times."""
    with lock_leased_step(db, lease) as (session, job, step):
        step.oom_retry_count += out_of_memory
        _retry_or_fail_step(session, job, step, reason, max_crashes)


def reclaim_expired_leases(db: Database, max_crashes: int) -> None:
    """Record a crash for each running step whose lease has expired."""
    is_expired = (StepRow.state == "running") & (StepRow.lease_expires_at < Now())
    query = select(StepRow.job, StepRow.name, StepRow.attempt).where(is_expired)
    for row in db.fetch_rows(query):
        with suppress(LeaseLost), lock_leased_step(db, Lease(*row)) as (session, job, step):
            # The worker may have renewed the lease before the job was locked.
            if session.scalar(select(is_expired).where(StepRow.number == step.number)):
                reason = f"{step.worker} stopped responding"
                _retry_or_fail_step(session, job, step, reason, max_crashes)


def _retry_or_fail_step(
    session: Session, job: Job, row: StepRow, reason: str, max_crashes: int
) -> None:
    row.crash_count += 1
    if row.crash_count < max_crashes:
        row.state, row.lease_expires_at = "ready", None
        jobs.log_event(session, job, f"Retrying: {reason}", row.name, "warning")
        return
    reason = f"{reason} (failed after {row.crash_count} attempts)"
    if row.definition.get("plan"):
        step = Step.model_validate(row.definition)
        _finish_step(session, job, row, StepResult(step=step, seconds=0, error=reason))
    else:
        fail_step(session, job, row, reason, bad_input=False)


def fail_step(session: Session, job: Job, step: StepRow, reason: str, bad_input: bool) -> None:
    """Mark a step and its locked job as failed."""
    reason = reason.replace("\0", "")
    step.state, step.lease_expires_at = "failed", None
    step.error = job.error = reason
    job.bad_input = bad_input
    jobs.log_event(session, job, reason, step.name, "error")
    jobs.end_jobs(session, [job], "failed")


def set_step_result(row: StepRow, result: StepResult) -> None:
    """Store `result` in the step's row, and release its lease."""
    row.state = "failed" if result.error else "succeeded"
    row.lease_expires_at = None
    row.result = result.model_dump(mode="json")
    row.seconds = result.seconds
    row.error = result.error


def _finish_step(session: Session, job: Job, row: StepRow, result: StepResult) -> SearchState:
    """Record the result, queue the steps that are now ready, and return the new search state."""
    set_step_result(row, result)
    job.seconds_used += result.seconds
    if result.error:
        jobs.log_event(session, job, f"Skipped: {result.error}", row.name, "warning")
    else:
        message = f"Finished in {result.seconds:.1f} s"
        if isinstance(result, PrepareResult | ExportResult):
            model = result.model
            message += f": {model.val_score:.1%} on validation, {model.latency_ms:.3g} ms"
        jobs.log_event(session, job, message, row.name)
    spec = JobSpec.model_validate(job.spec)
    rows = select_finished_steps(session, job)
    state = build_search_state(STEP_RESULT_ADAPTER.validate_python(row.result) for row in rows)
    remaining_seconds = get_remaining_seconds(spec, state)
    steps = schedule_next_steps(spec, state, remaining_seconds, workers.count_slots(session, job))
    existing_names = set(session.scalars(select(StepRow.name).filter_by(job=job.id)))
    session.add_all(
        StepRow(
            job=job.id,
            name=step.name,
            definition=step.model_dump(mode="json"),
            attempt=job.attempt_offset,
        )
        for step in steps
        if step.name not in existing_names
    )
    return state


def _update_models(session: Session, lease: Lease, state: SearchState) -> None:
    """Add the models that this step wrote, and give the others the latencies that it measured."""
    rows = {row.name: row for row in session.scalars(select(Model).filter_by(job=lease.job))}
    for model in state.models:
        if model.name in rows:
            rows[model.name].metrics = model.model_dump(mode="json")
        else:
            _add_model(session, lease, model)


def _add_model(session: Session, lease: Lease, model: ModelReport) -> None:
    metrics = model.model_dump(mode="json")
    session.add(
        Model(job=lease.job, name=model.name, metrics=metrics, storage_prefix=lease.output_prefix)
    )


def _build_outcome(report: Report) -> JobOutcome:
    metrics = {
        model.name: ModelMetrics.model_validate(model, from_attributes=True)
        for model in report.models
    }
    return JobOutcome(
        metric=report.metric,
        goal_met=report.goal_met,
        goal_status=report.goal_status,
        baseline=metrics[report.baseline.name],
        recommended=metrics[report.recommended],
    )
