"""API keys, and the callers that they identify."""

from dataclasses import dataclass
from hashlib import sha256
from secrets import token_urlsafe
from typing import Any

from sqlalchemy import ColumnElement, bindparam, select, text, true
from sqlalchemy.orm import Session

from netlathe_service.errors import NotFound, Unauthorized
from netlathe_service.schemas import KeyRequest, KeyView, NewKey
from netlathe_service.store.database import Database, Now
from netlathe_service.store.tables import Key, Owner

_KEY_BY_DIGEST = select(Key.owner, Key.admin, Key.revoked_at).where(
    Key.digest == bindparam("digest")
)


@dataclass(frozen=True)
class Caller:
    """The authenticated identity of a request."""

    owner: str
    admin: bool = False

    def build_owner_filter(self, table: Any) -> ColumnElement[bool]:
        """Return the SQL condition for the rows of `table` that this caller may see."""
        return true() if self.admin else table.owner == self.owner


ADMIN = Caller("admin", admin=True)


def hash_key(key: str) -> str:
    """Return the digest under which a key is stored."""
    # A key is 256 random bits, so a slow, salted hash would add nothing.
    return sha256(key.encode()).hexdigest()


def lock_owner(session: Session, name: str) -> None:
    """Create the owner's row if it is missing, and lock it to serialize its submissions."""
    insert_owner = text(
        "INSERT INTO owners (name, last_claim_at) VALUES (:name, 0) ON CONFLICT DO NOTHING"
    )
    session.execute(insert_owner, {"name": name})
    session.execute(select(Owner.name).where(Owner.name == name).with_for_update(key_share=True))


def create_key(db: Database, request: KeyRequest) -> NewKey:
    """Create a random key, store its digest, and return it with the secret."""
    secret = f"nl_{token_urlsafe(32)}"
    with db.begin_transaction() as session:
        lock_owner(session, request.owner)
        key = Key(digest=hash_key(secret), owner=request.owner, admin=request.admin)
        session.add(key)
        session.flush()
        return NewKey(key=secret, **dict(KeyView.model_validate(key, from_attributes=True)))


def find_caller_by_key(db: Database, key: str) -> Caller | None:
    """Return the caller of a stored key, or None. Raise `Unauthorized` if it is revoked."""
    rows = db.fetch_rows(_KEY_BY_DIGEST, digest=hash_key(key))
    if not rows:
        return None
    [(owner, is_admin, revoked_at)] = rows
    if revoked_at:
        raise Unauthorized("the key has been revoked: ask an admin for a new one")
    return Caller(owner, is_admin)


def has_active_key(db: Database) -> bool:
    """Return True if any stored key has not been revoked."""
    return bool(db.fetch_rows(select(Key.id).where(Key.revoked_at.is_(None)).limit(1)))


def list_keys(db: Database) -> list[KeyView]:
    """Return all keys, oldest first."""
    return [KeyView(**row._mapping) for row in db.fetch_rows(select(Key).order_by(Key.created_at))]


def revoke_key(db: Database, key_id: str) -> None:
    """Revoke a key, with immediate effect."""
    with db.begin_transaction() as session:
        key = session.get(Key, key_id)
        if key is None:
            raise NotFound(f"there is no key with the id {key_id!r}: see `netlathe keys list`")
        key.revoked_at = key.revoked_at or Now()
