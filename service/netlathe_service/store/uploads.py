"""Each owner's uploads. No job may use another owner's upload, not even an admin's."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import ColumnElement, and_, case, delete, func, or_, select, update
from sqlalchemy.orm import Session

from netlathe.references import Scheme, format_upload_reference
from netlathe_service.errors import Conflict, NotFound
from netlathe_service.schemas import ACTIVE_STATES, Page, UploadView
from netlathe_service.store.database import Database, Now
from netlathe_service.store.keys import lock_owner
from netlathe_service.store.pagination import fetch_page
from netlathe_service.store.tables import Job, Upload
from netlathe_service.validation.references import DATASET_FIELDS

PREFIX = Scheme.UPLOAD.value


def _is_available(reference: ColumnElement[str]) -> ColumnElement[bool]:
    upload_id = func.substr(reference, len(PREFIX) + 1)
    upload = select(Upload.id).where(Upload.owner == Job.owner, Upload.id == upload_id)
    return reference.is_(None) | ~reference.startswith(PREFIX) | upload.exists()


_REFERENCES = [
    # An extension reads its models from its parent's result, so it does not use that upload.
    case((Job.parent_job_id.is_(None), Job.spec["model"].as_string())),
    *(Job.spec[field].as_string() for field in DATASET_FIELDS),
]
HAS_ALL_UPLOADS = and_(*map(_is_available, _REFERENCES))  # a condition on a job


def _build_view(row: Any) -> UploadView:
    return UploadView(reference=format_upload_reference(row.id), **row._mapping)


def _is_used_by_job(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    matches = [reference == PREFIX + Upload.id for reference in _REFERENCES]
    return select(Job.id).where(Job.owner == Upload.owner, or_(*matches), *conditions).exists()


def add_upload(
    db: Database, owner: str, upload_id: str, name: str | None, size_bytes: int
) -> UploadView:
    """Record an upload, or postpone its expiry if it exists, and return it."""
    with db.begin_transaction() as session:
        lock_owner(session, owner)
        if not mark_used(session, owner, [upload_id]):
            session.add(Upload(id=upload_id, owner=owner, name=name, bytes=size_bytes))
    return get_upload(db, owner, upload_id)


def mark_used(session: Session, owner: str, ids: Collection[str]) -> set[str]:
    """Postpone the expiry of these uploads, and return the IDs of those that exist."""
    # This module avoids RETURNING, which needs SQLite 3.35; RHEL 9 has 3.34.
    conditions = Upload.owner == owner, Upload.id.in_(ids)
    session.execute(update(Upload).where(*conditions).values(used_at=Now()))
    return set(session.scalars(select(Upload.id).where(*conditions)))


def get_upload(db: Database, owner: str, upload_id: str) -> UploadView:
    """Return one of the owner's uploads, or raise `NotFound`."""
    rows = db.fetch_rows(select(Upload).where(Upload.owner == owner, Upload.id == upload_id))
    if not rows:
        raise NotFound(f"you have no upload {upload_id!r}")
    return _build_view(rows[0])


def list_uploads(db: Database, owner: str, before: int | None, limit: int) -> Page[UploadView]:
    """Return one page of the owner's uploads."""
    query = select(Upload).where(Upload.owner == owner)
    rows, next_cursor = fetch_page(db, query, Upload, before, limit)
    return Page[UploadView](items=[_build_view(row) for row in rows], next=next_cursor)


def delete_upload(db: Database, owner: str, upload_id: str) -> list[str]:
    """Delete an upload and the inference requests that reference it, and return their IDs.

    The results of those requests contain images of the upload.
    """
    get_upload(db, owner, upload_id)
    with db.begin_transaction() as session:
        lock_owner(session, owner)
        conditions = (
            Upload.owner == owner,
            Upload.id == upload_id,
            ~_is_used_by_job(Job.state.in_(ACTIVE_STATES)),
        )
        if not session.connection().execute(delete(Upload).where(*conditions)).rowcount:
            raise Conflict(f"upload {upload_id} is in use: cancel its jobs, or wait for them")
        uses_upload = or_(*(reference == PREFIX + upload_id for reference in _REFERENCES))
        is_request = Job.owner == owner, Job.is_inference_request, uses_upload
        request_ids = list(session.scalars(select(Job.id).where(*is_request)))
        session.execute(delete(Job).where(Job.id.in_(request_ids)))
        return request_ids


def select_ids(db: Database, owner: str) -> set[str]:
    """Return the IDs of all of the owner's uploads."""
    return {row.id for row in db.fetch_rows(select(Upload.id).where(Upload.owner == owner))}


def is_in_use(db: Database, upload_id: str) -> bool:
    """Return True if a running job references the upload."""
    query = select(Upload.id).where(Upload.id == upload_id, _is_used_by_job(Job.state == "running"))
    return bool(db.fetch_rows(query))


def delete_expired_uploads(db: Database, retention_seconds: float) -> list[tuple[str, str]]:
    """Delete the old uploads that no job references, and return each one's owner and ID."""
    query = select(Upload).where(Upload.used_at < Now() - retention_seconds, ~_is_used_by_job())
    with db.begin_transaction() as session:
        expired_uploads = session.scalars(query.with_for_update(skip_locked=True)).all()
        for upload in expired_uploads:
            session.delete(upload)
        return [(upload.owner, upload.id) for upload in expired_uploads]
