"""The client of a command without `--server`. It calls the backend in process."""

import shutil
from pathlib import Path
from typing import Any

from netlathe_service.clients.api_calls import Endpoint
from netlathe_service.clients.base import BaseClient
from netlathe_service.orchestration.backend import Backend
from netlathe_service.reporting import results
from netlathe_service.schemas import UploadView
from netlathe_service.store.keys import ADMIN


class LocalClient(BaseClient):
    """An in-process client. It has admin rights, like anyone who can open the database."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._caller = ADMIN
        self.has_embedded_worker = backend.private_queue is not None

    def _call_endpoint(self, endpoint: Endpoint, arguments: dict[str, Any]) -> Any:
        return endpoint.handler(self, **arguments)

    def _fetch_result(self, job_id: str, directory: Path) -> None:
        results.copy_result(self._backend, self._caller, job_id, directory)

    def _get_max_upload_bytes(self) -> int:
        return self._backend.settings.max_upload_bytes

    def _send_file(self, path: Path, digest: str, name: str) -> UploadView:
        with self._backend.storage.create_staging_directory() as temporary_directory:
            copy_path = shutil.copyfile(path, Path(temporary_directory, "file"))
            return self._backend.add_upload(self._caller.owner, copy_path, digest, name)
