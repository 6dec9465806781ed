"""Idempotency keys: a repeated request returns the job or batch that the first one created."""

from collections.abc import Callable

from sqlalchemy.orm import Session

from netlathe_service.errors import Conflict
from netlathe_service.store.tables import IdempotencyRecord


def find_created_id(
    session: Session,
    owner: str,
    key: str | None,
    digest: str,
    is_equivalent: Callable[[IdempotencyRecord], bool] = lambda _: False,
) -> str | None:
    """Return the ID of the job or batch that `key` created, or None if the key is new.

    Raise `Conflict` if the first request had another digest, unless `is_equivalent` accepts its
    record. The caller must hold the owner's lock.
    """
    record = session.get(IdempotencyRecord, (owner, key)) if key else None
    if record is None:
        return None
    if record.digest != digest and not is_equivalent(record):
        raise Conflict(
            f"the idempotency key {key!r} was used for another request: "
            "send that request again, or choose a new key"
        )
    return record.batch or record.job
