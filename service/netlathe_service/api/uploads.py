"""Routes for uploads, which are streamed to disk and identified by their SHA-256."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile

from netlathe.errors import InputError
from netlathe_service.api.content_headers import ContentVerifier
from netlathe_service.api.dependencies import (
    BackendDependency,
    BeforeCursor,
    CallerDependency,
    PageLimit,
    PathParameter,
    TextFilter,
)
from netlathe_service.artifacts.storage import CHUNK_BYTES
from netlathe_service.errors import BadField
from netlathe_service.orchestration.backend import Backend
from netlathe_service.schemas import Page, UploadView
from netlathe_service.store import uploads

router = APIRouter(prefix="/uploads", tags=["uploads"])

_BINARY_SCHEMA = {"type": "string", "format": "binary"}
_FORM_SCHEMA = {"type": "object", "properties": {"file": _BINARY_SCHEMA}, "required": ["file"]}
_MEDIA_TYPES = {
    "multipart/form-data": {"schema": _FORM_SCHEMA},
    "application/octet-stream": {"schema": _BINARY_SCHEMA},
}
FILE_BODY = {"requestBody": {"content": _MEDIA_TYPES}}


@dataclass(frozen=True)
class ReceivedFile:
    """A request's file in a staging directory, with its SHA-256 and its original name."""

    path: Path
    digest: str
    name: str | None


def _get_form_file(form: FormData) -> UploadFile:
    file = form.get("file")
    if not isinstance(file, UploadFile):
        raise InputError("the form has no file in the field `file`: try curl -F file=@PATH")
    for name, value in form.multi_items():
        if value is not file:
            raise BadField(name, "unexpected form field; send only one field, `file`")
    return file


async def _read_verified_chunks(file: UploadFile) -> AsyncIterator[bytes]:
    verifier = ContentVerifier(file.headers)  # each part of a form has its own headers
    while chunk := await file.read(CHUNK_BYTES):
        verifier.update(chunk)
        yield chunk
    verifier.verify_digests()


@asynccontextmanager
async def receive_file(request: Request, backend: Backend) -> AsyncIterator[ReceivedFile]:
    """Write the request's body, or its form field `file`, to a staging directory.

    Routes have no UploadFile parameter, because FastAPI would read it before authentication.
    """
    async with AsyncExitStack() as stack:
        chunks: AsyncIterator[bytes] = request.stream()
        name = None
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            form_file = _get_form_file(await stack.enter_async_context(request.form(max_files=1)))
            chunks, name = _read_verified_chunks(form_file), form_file.filename
        path = Path(stack.enter_context(backend.storage.create_staging_directory()), "file")
        digest = sha256()
        with path.open("wb") as file:
            async for chunk in chunks:
                digest.update(chunk)
                await run_in_threadpool(file.write, chunk)
        if not path.stat().st_size:
            raise InputError("the file is empty: send one as the body, or as the field `file`")
        yield ReceivedFile(path, digest.hexdigest(), name)


@router.post("", status_code=201, openapi_extra=FILE_BODY, name="upload")
async def upload_file(
    request: Request, backend: BackendDependency, caller: CallerDependency, name: TextFilter = None
) -> UploadView:
    """Store a model or an archive of images: the whole body, or the form field `file`."""
    async with receive_file(request, backend) as file:
        return await run_in_threadpool(
            backend.add_upload, caller.owner, file.path, file.digest, name or file.name
        )


@router.get("")
def list_uploads(
    backend: BackendDependency,
    caller: CallerDependency,
    before: BeforeCursor = None,
    limit: PageLimit = 50,
) -> Page[UploadView]:
    """Return one page of the caller's uploads."""
    return uploads.list_uploads(backend.db, caller.owner, before, limit)


@router.get("/{upload_id}")
def get_upload(
    upload_id: PathParameter, backend: BackendDependency, caller: CallerDependency
) -> UploadView:
    """Return an upload by its SHA-256. A 404 means that the file must be uploaded."""
    return uploads.get_upload(backend.db, caller.owner, upload_id)


@router.delete("/{upload_id}", status_code=204)
def delete_upload(
    upload_id: PathParameter, backend: BackendDependency, caller: CallerDependency
) -> None:
    """Delete an upload that no active job uses."""
    backend.delete_upload(caller.owner, upload_id)
