"""Routes that create, list and revoke API keys. They need an admin key."""

from fastapi import APIRouter, Depends

from netlathe_service.api.dependencies import BackendDependency, PathParameter, require_admin
from netlathe_service.schemas import KeyRequest, KeyView, NewKey
from netlathe_service.store import keys

router = APIRouter(prefix="/keys", tags=["keys"], dependencies=[Depends(require_admin)])


@router.post("", status_code=201)
def create_key(request: KeyRequest, backend: BackendDependency) -> NewKey:
    """Create a key. Its secret appears only in this response."""
    return keys.create_key(backend.db, request)


@router.get("")
def list_keys(backend: BackendDependency) -> list[KeyView]:
    """Return all keys, without their secrets."""
    return keys.list_keys(backend.db)


@router.delete("/{key_id}", status_code=204)
def revoke_key(key_id: PathParameter, backend: BackendDependency) -> None:
    """Revoke a key, with immediate effect."""
    keys.revoke_key(backend.db, key_id)
