"""Reconcile a job's rows with a storage that is ahead of them or has lost files.

A restore causes both: the database's dump and the storage's copy are from different times.
"""

from collections.abc import Collection, Sequence

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from netlathe.pipeline.step_types import Step, StepResult
from netlathe.report import Report
from netlathe_service.artifacts import layout
from netlathe_service.store import jobs, transitions
from netlathe_service.store.database import Database
from netlathe_service.store.leases import Lease, lock_leased_step
from netlathe_service.store.tables import CurvePointRow, Job, Model, StepRow

MAX_ROLLBACKS = 3


def adopt_result(
    db: Database, lease: Lease, attempt: int, step_results: Sequence[StepResult], report: Report
) -> None:
    """End the job with the complete result that `attempt` of its last step left in storage."""
    with lock_leased_step(db, lease) as (session, job, _):
        rows = {row.name: row for row in _select_steps(session, job)}
        for result in step_results:
            name = result.step.name
            row = rows.pop(name, None) or StepRow(job=job.id, name=name, attempt=1)
            row.definition = result.step.model_dump(mode="json")
            transitions.set_step_result(row, result)
            session.add(row)
        row.attempt = attempt
        for unused_row in rows.values():
            session.delete(unused_row)
        job.seconds_used = sum(result.seconds for result in step_results)
        jobs.log_event(session, job, "Found the job's complete result in storage")
        transitions.record_success(session, job, Lease(job.id, row.name, attempt), report)


def roll_back_steps(db: Database, lease: Lease, missing_steps: Collection[str]) -> None:
    """Queue the earliest steps whose output is missing, and delete the steps that followed.

    The later ones cannot be kept: a step's result depends on the clock, so it will differ.
    """
    with lock_leased_step(db, lease) as (session, job, _):
        rows = _select_steps(session, job)
        first_row = next(row for row in rows if row.name in missing_steps)
        job.attempt_offset = max(job.attempt_offset, *(row.attempt for row in rows))
        for row in rows[rows.index(first_row) :]:
            is_same_round = row is first_row or _are_parallel(row, first_row)
            if is_same_round and row.name not in missing_steps:
                continue
            _delete_step_metrics(session, job, row)
            if is_same_round:
                row.state = "ready"
                row.result = row.checkpoint = None
                row.seconds = 0
            else:
                session.delete(row)
        message = f"The output of {', '.join(missing_steps)} is missing from storage or incomplete"
        job.rollback_count += 1
        if job.rollback_count <= MAX_ROLLBACKS:
            jobs.log_event(session, job, f"{message}: recomputing it", level="warning")
            return
        message += (
            f", after {MAX_ROLLBACKS} recomputations: check that NETLATHE_STORAGE_URL names the "
            "same storage on every worker, then retry the job"
        )
        transitions.fail_step(session, job, first_row, message, bad_input=False)


def _select_steps(session: Session, job: Job) -> list[StepRow]:
    return list(session.scalars(select(StepRow).filter_by(job=job.id).order_by(StepRow.number)))


def _are_parallel(row: StepRow, other_row: StepRow) -> bool:
    return all(row.definition[key] == other_row.definition[key] for key in ("kind", "needs"))


def _delete_step_metrics(session: Session, job: Job, row: StepRow) -> None:
    """Delete the step's model and training curve, and return its run time to the budget."""
    step = Step.model_validate(row.definition)
    if row.result:
        job.seconds_used = max(job.seconds_used - row.seconds, 0)
    output_prefix = layout.get_output_prefix(job.id, row.name, row.attempt)
    session.execute(delete(Model).filter_by(job=job.id, storage_prefix=output_prefix))
    if step.kind in ("prepare", "candidate"):
        model_name = step.plan.name if step.plan else "baseline"
        session.execute(delete(CurvePointRow).filter_by(job=job.id, model=model_name))
