"""Keyset pagination, whose cost does not grow with the page number."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Row, Select

from netlathe_service.store.database import Database


def fetch_page(
    db: Database, query: Select[Any], table: Any, before: int | None, limit: int
) -> tuple[Sequence[Row[Any]], int | None]:
    """Return one page of rows, newest first, and the cursor of the next page or None."""
    if before is not None:
        query = query.where(table.number < before)
    rows = db.fetch_rows(query.order_by(table.number.desc()).limit(limit + 1))
    next_cursor = rows[limit - 1].number if len(rows) > limit else None
    return rows[:limit], next_cursor
