"""A batch's summary as CSV."""

import csv
import io
from typing import Any

from netlathe_service.schemas import JobView, ModelMetrics
from netlathe_service.store import batches, job_views
from netlathe_service.store.database import Database
from netlathe_service.store.keys import Caller

METRIC_FIELDS = [field for field in ModelMetrics.model_fields if field != "name"]
COLUMN_NAMES = ["id", "name", "state", "model", "dataset", "metric", "goal_met", "recommended"]
COLUMN_NAMES += [
    *METRIC_FIELDS,
    *(f"baseline_{field}" for field in METRIC_FIELDS),
    "error",
    "goal_status",
]


def _escape_formula(value: Any) -> Any:
    """Prefix text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def _build_row(job: JobView) -> dict[str, Any]:
    cells = dict(job.spec) | dict(job)
    if outcome := job.outcome:
        cells |= dict(outcome) | {"recommended": outcome.recommended.name}
        for field in METRIC_FIELDS:
            cells[field] = getattr(outcome.recommended, field)
            cells[f"baseline_{field}"] = getattr(outcome.baseline, field)
    return {column: _escape_formula(value) for column, value in cells.items()}


def build_summary_csv(db: Database, caller: Caller, batch_id: str) -> str:
    """Return CSV with one row per job, in submission order: recommended and baseline metrics."""
    job_count = sum(batches.get_batch(db, caller, batch_id).counts.values())
    newest_first = job_views.list_jobs(db, caller, batch=batch_id, limit=job_count).items
    table = io.StringIO()
    writer = csv.DictWriter(table, COLUMN_NAMES, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(map(_build_row, reversed(newest_first)))
    return table.getvalue()
