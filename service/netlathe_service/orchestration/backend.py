"""The backend: operations that span the database, the storage and the broker."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from secrets import compare_digest
from typing import TypeVar

from sqlalchemy import URL
from sqlalchemy.exc import SQLAlchemyError
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from netlathe.errors import InputError
from netlathe.spec import JobSpec
from netlathe_service.artifacts import layout
from netlathe_service.artifacts.storage import Storage
from netlathe_service.errors import QueueFull, TooLarge, Unauthorized
from netlathe_service.orchestration.broker import CPU_QUEUE, GPU_QUEUE, Broker
from netlathe_service.schemas import (
    BatchRequest,
    ExtendRequest,
    InferenceRequestView,
    JobRequest,
    JobView,
    UploadView,
)
from netlathe_service.settings import Settings
from netlathe_service.store import (
    extensions,
    inference_requests,
    job_details,
    job_views,
    jobs,
    keys,
    submission,
    uploads,
)
from netlathe_service.store.database import Database
from netlathe_service.store.inference_requests import InferenceRequest
from netlathe_service.store.keys import ADMIN, Caller
from netlathe_service.store.tables import generate_id
from netlathe_service.validation import references

DATABASE_RETRY_INTERVAL_SECONDS = 0.5
MAX_UPLOAD_NAME_LENGTH = 200

Result = TypeVar("Result")


def open_database(settings: Settings) -> Database:
    """Return the configured database, by default SQLite in the home directory."""
    try:
        settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot create the directory {settings.home} ({error.strerror}): set NETLATHE_HOME"
        ) from None
    url = settings.database_url or str(
        URL.create("sqlite", database=str(settings.home / "netlathe.db"))
    )
    return Database(url, idle_timeout_seconds=max(settings.lease_seconds / 2, 5))


class Backend:
    """The entry point of the API, the local client and the worker to the service's state."""

    def __init__(self, settings: Settings, private_queue: str | None = None) -> None:
        """A command that runs its own jobs passes a `private_queue`, which no other worker reads.

        Such jobs have the permissions of the command's user, so they may reference any path.
        """
        self.settings = settings
        self.private_queue = private_queue
        self.db = open_database(settings)
        if settings.embedded:
            self.db.migrate_schema()
        else:
            self.db.require_current_schema()
        data_roots = None if private_queue else settings.data_roots
        self.admission = submission.AdmissionPolicy(
            self.select_queue, settings.max_queued_jobs, data_roots
        )

    # Both are lazy: most commands need neither, and their libraries are slow to import.
    @cached_property
    def storage(self) -> Storage:
        """The file storage: `storage_url`, or by default a directory under `home`."""
        url = self.settings.storage_url or str(self.settings.home / "storage")
        return Storage(url, self.settings.mirror_directory)

    @cached_property
    def broker(self) -> Broker:
        """The broker that notifies workers of ready steps."""
        return Broker(self.settings.broker_url)

    def run_with_retry(self, query: Callable[[], Result]) -> Result:
        """Return `query()`, retrying on database errors for at most the duration of a lease."""
        retrying = Retrying(
            retry=retry_if_exception_type(SQLAlchemyError),
            stop=stop_after_delay(self.settings.lease_seconds),
            wait=wait_fixed(DATABASE_RETRY_INTERVAL_SECONDS),
            reraise=True,
        )
        return retrying(query)

    def select_queue(self, spec: JobSpec) -> str:
        """Return the name of the queue whose workers can run the job."""
        if self.private_queue:
            return self.private_queue
        return GPU_QUEUE if "cuda" in (spec.device, spec.target.runtime) else CPU_QUEUE

    def authenticate_key(self, key: str | None) -> Caller:
        """Return the caller that an API key identifies, or raise `Unauthorized`."""
        if not key:
            raise Unauthorized(
                "a key is required: send `Authorization: Bearer KEY`, or set NETLATHE_API_KEY"
            )
        # Stored keys first: a user's key must not become admin by being in NETLATHE_API_KEY.
        if caller := keys.find_caller_by_key(self.db, key):
            return caller
        admin_key = self.settings.api_key
        if admin_key and compare_digest(key.encode(), admin_key.encode()):
            return ADMIN
        raise Unauthorized("the key is unknown: `netlathe keys create` creates one")

    def submit_request(
        self, caller: Caller, request: JobRequest | BatchRequest, idempotency_key: str | None = None
    ) -> str:
        """Queue a job, or all jobs of a batch atomically. Return the job's or the batch's ID."""
        job_requests = submission.index_jobs_by_field_prefix(request)
        if len(job_requests) > self.settings.max_batch_jobs:
            raise TooLarge(
                f"the batch has {len(job_requests)} jobs and the limit is "
                f"{self.settings.max_batch_jobs}: split it, or raise NETLATHE_MAX_BATCH_JOBS"
            )
        for field_prefix, job in job_requests.items():
            self._validate_references(job, field_prefix)
        created_id = submission.submit_request(
            self.db, caller.owner, request, self.admission, idempotency_key
        )
        for queue, count in Counter(map(self.select_queue, job_requests.values())).items():
            self.broker.notify_workers(queue, count)
        return created_id

    def extend_job(
        self,
        caller: Caller,
        job_id: str,
        request: ExtendRequest,
        idempotency_key: str | None = None,
    ) -> JobView:
        """Queue a job that continues the search of the job `job_id`, and return the new job."""
        validate_spec = partial(self._validate_references, is_extension=True)
        extension_id = extensions.submit_extension(
            self.db, caller, job_id, request, self.admission, validate_spec, idempotency_key
        )
        extension = job_views.get_job(self.db, caller, extension_id)
        self.broker.notify_workers(self.select_queue(extension.spec))
        return extension

    def _validate_references(
        self, spec: JobSpec, field_prefix: str = "", is_extension: bool = False
    ) -> None:
        if not self.private_queue:
            references.validate_references(
                spec, self.settings.data_roots, field_prefix, is_extension
            )

    def submit_inspection(self, caller: Caller, spec: JobSpec) -> InferenceRequestView:
        """Queue an inspection of the job's model and dataset."""
        self._validate_references(spec)
        return self._submit_inference_request(
            caller, generate_id(), spec, InferenceRequest(kind="inspect")
        )

    def submit_prediction(
        self, caller: Caller, job_id: str, model_name: str, image_path: Path
    ) -> InferenceRequestView:
        """Queue a prediction. `image_path` is in a staging directory, and is moved to storage."""
        request_id = generate_id()
        model_prefix = job_details.get_model_prefix(self.db, caller, job_id, model_name)
        files = {
            "onnx": f"{model_prefix}/model.onnx",
            "image": f"{layout.get_job_prefix(request_id)}/image",
        }
        spec = job_views.get_job(self.db, caller, job_id).spec.model_copy(update={"device": "cpu"})
        self.storage.store_file(image_path, files["image"])
        try:
            return self._submit_inference_request(
                caller, request_id, spec, InferenceRequest(kind="predict", files=files)
            )
        except QueueFull:
            self.storage.remove_files(layout.get_job_prefix(request_id))
            raise

    def _submit_inference_request(
        self, caller: Caller, request_id: str, spec: JobSpec, request: InferenceRequest
    ) -> InferenceRequestView:
        inference_requests.submit_request(
            self.db, caller.owner, request_id, spec, request, self.admission
        )
        self.broker.notify_workers(self.select_queue(spec))
        return inference_requests.get_request(self.db, caller, request_id)

    def retry_job(self, caller: Caller, job_id: str) -> JobView:
        """Queue a failed or cancelled job again, and return it."""
        jobs.retry_job(self.db, caller, job_id, self.admission)
        job = job_views.get_job(self.db, caller, job_id)
        self.broker.notify_workers(self.select_queue(job.spec))
        return job

    def delete_job(self, caller: Caller, job_id: str) -> None:
        """Delete a job that has ended, with its stored files and cache entries."""
        jobs.delete_job(self.db, caller, job_id)
        self.storage.remove_files(layout.get_job_prefix(job_id))
        self.purge_host_files()

    def add_upload(self, owner: str, file: Path, digest: str, name: str | None) -> UploadView:
        """Move a staged file into the storage, and record it as an upload of `owner`."""
        size_bytes = file.stat().st_size
        name = "".join(filter(str.isprintable, name or ""))[:MAX_UPLOAD_NAME_LENGTH] or None
        self.storage.store_file(file, layout.get_upload_key(owner, digest))
        return uploads.add_upload(self.db, owner, digest, name, size_bytes)

    def delete_upload(self, owner: str, upload_id: str) -> None:
        """Delete an upload, its copies, and the inference requests that reference it."""
        for request_id in uploads.delete_upload(self.db, owner, upload_id):
            self.storage.remove_files(layout.get_job_prefix(request_id))
        self.storage.remove_files(layout.get_upload_key(owner, upload_id))
        self.purge_host_files()

    def purge_host_files(self) -> None:
        """Remove this host's copies of deleted data. Workers do so periodically, on each host."""
        from netlathe_service.orchestration.host_files import purge_host_files

        purge_host_files(self.db, self.settings)

    def delete_expired_data(self, retention_seconds: float | None) -> None:
        """Delete expired inference requests and, unless `retention_seconds` is None, old jobs.

        Old uploads that no remaining job references are deleted too.
        """
        self._delete_expired_jobs(inference_requests.RETENTION_SECONDS, is_inference_request=True)
        if retention_seconds is not None:
            self._delete_expired_jobs(retention_seconds, is_inference_request=False)
            for owner, upload_id in uploads.delete_expired_uploads(self.db, retention_seconds):
                self.storage.remove_files(layout.get_upload_key(owner, upload_id))

    def _delete_expired_jobs(self, retention_seconds: float, is_inference_request: bool) -> None:
        while job_ids := jobs.delete_expired_jobs(self.db, retention_seconds, is_inference_request):
            for job_id in job_ids:
                self.storage.remove_files(layout.get_job_prefix(job_id))
