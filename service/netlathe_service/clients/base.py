"""The client operations that combine several API calls, over HTTP or in process."""

import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from hashlib import file_digest
from pathlib import Path, PurePath
from typing import Any, TypeVar, cast, get_args

from pydantic import BaseModel, ValidationError

from netlathe.errors import InputError, NetlatheError, format_validation_error
from netlathe.references import get_local_path
from netlathe.report import Inspection
from netlathe_service.clients.api_calls import ApiCalls
from netlathe_service.errors import NotFound, TooLarge
from netlathe_service.schemas import (
    ACTIVE_STATES,
    BatchAccepted,
    BatchRequest,
    BatchView,
    EventView,
    ExtendRequest,
    JobRequest,
    JobState,
    JobView,
    KeyRequest,
    NewKey,
    UploadView,
)
from netlathe_service.validation.references import get_references

POLL_SECONDS = 0.5
JOB_FILTERS = ("batch", "owner", "search")
Schema = TypeVar("Schema", bound=BaseModel)
ProgressCallback = Callable[[JobView, list[EventView]], None]


def validate_request(schema: type[Schema], fields: Any) -> Schema:
    """Return `fields` parsed as `schema`. Raise `InputError` if they are invalid."""
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from None


def _convert_paths(job: Any) -> Any:
    """Return the job's fields with each path object as a string."""
    if not isinstance(job, Mapping):
        return job
    return {
        name: str(value) if isinstance(value, PurePath) else value for name, value in job.items()
    }


class BaseClient(ApiCalls):
    """A client without its transport. Subclasses execute the API calls and transfer files."""

    has_embedded_worker = False

    @abstractmethod
    def _get_max_upload_bytes(self) -> int:
        """Return the service's size limit for one upload."""

    @abstractmethod
    def _send_file(self, path: Path, digest: str, name: str) -> UploadView:
        """Store the file at `path`, whose SHA-256 is `digest`, as an upload."""

    @abstractmethod
    def _fetch_result(self, job_id: str, directory: Path) -> None:
        """Copy the job's result into the new `directory`."""

    def upload(self, path: str | Path) -> str:
        """Upload a file or a directory, unless the server has it, and return its reference."""
        from netlathe_service.clients.local_files import package_for_upload

        with package_for_upload(Path(path)) as upload_path, upload_path.open("rb") as file:
            size_bytes = upload_path.stat().st_size
            max_bytes = self._get_max_upload_bytes()
            if size_bytes > max_bytes:
                raise TooLarge(
                    f"{path} has {size_bytes:,} bytes and the server's upload limit is "
                    f"{max_bytes:,}: put it under one of the server's NETLATHE_DATA_ROOTS"
                )
            digest = file_digest(file, "sha256").hexdigest()
            name = Path(path).resolve().name[:200].encode(errors="replace").decode()
            try:
                return self._get_upload(digest).reference
            except NotFound:
                return self._send_file(upload_path, digest, name).reference

    def _resolve_reference(self, reference: str) -> str:
        """Return the reference to submit, after uploading a local path if the service needs it."""
        path = get_local_path(reference)
        if path is None:
            return reference
        if path.exists():
            return str(path.resolve()) if self.has_embedded_worker else self.upload(path)
        if path.is_absolute() and not self.has_embedded_worker:
            return str(path)  # it may exist under the server's data roots
        raise InputError(
            f"{path} does not exist: give a path, or a name like timm:resnet18 or sample:digits"
        )

    def _resolve_references(self, jobs: Sequence[JobRequest]) -> list[JobRequest]:
        references = {reference for job in jobs for reference in get_references(job).values()}
        resolved = {value: self._resolve_reference(value) for value in sorted(references)}
        return [
            job.model_copy(
                update={field: resolved[value] for field, value in get_references(job).items()}
            )
            for job in jobs
        ]

    def _build_request(self, model: str | Path, dataset: str | Path, fields: Any) -> JobRequest:
        fields = _convert_paths({"model": model, "dataset": dataset, **fields})
        return self._resolve_references([validate_request(JobRequest, fields)])[0]

    def submit(
        self,
        model: str | Path,
        dataset: str | Path,
        *,
        idempotency_key: str | None = None,
        **fields: Any,
    ) -> JobView:
        """Queue a job with any job fields, and return it. Local paths are uploaded."""
        return self._submit_job(self._build_request(model, dataset, fields), idempotency_key)

    def extend(
        self, job_id: str, minutes: float, *, idempotency_key: str | None = None, **fields: Any
    ) -> JobView:
        """Queue a job that continues a succeeded job's search for `minutes` more, and return it.

        `fields` are `goal`, `candidates`, `name` and `priority`. Omitted goal fields keep the
        parent's values.
        """
        request = validate_request(ExtendRequest, {"minutes": minutes, **fields})
        return self._extend_job(job_id, request, idempotency_key)

    def submit_batch(
        self,
        jobs: Sequence[Mapping[str, Any]],
        name: str | None = None,
        idempotency_key: str | None = None,
    ) -> BatchAccepted:
        """Queue all of `jobs`, or none if one is invalid, and return the batch."""
        fields = {"jobs": list(map(_convert_paths, jobs)), "name": name}
        batch = validate_request(BatchRequest, fields)
        batch = batch.model_copy(update={"jobs": self._resolve_references(batch.jobs)})
        return self._submit_batch(batch, idempotency_key)

    def inspect(self, model: str | Path, dataset: str | Path, **fields: Any) -> Inspection:
        """Return a worker's inspection of a model and a dataset. Nothing is trained."""
        request = self._submit_inspection(self._build_request(model, dataset, fields))
        while request.state in ACTIVE_STATES:
            time.sleep(POLL_SECONDS)
            request = self._get_inference_request(request.id)
        if not request.inspection:
            raise (InputError if request.bad_input else NetlatheError)(request.error)
        return request.inspection

    def jobs(self, state: str | None = None, **filters: str | None) -> Iterator[JobView]:
        """Yield jobs, newest first. The other filters are `batch`, `owner` and `search`."""
        if state is not None and state not in get_args(JobState):
            raise InputError(f"unknown state {state!r}: use one of {', '.join(get_args(JobState))}")
        for name, value in filters.items():
            if name not in JOB_FILTERS:
                raise InputError(f"unknown filter {name!r}: use state, {', '.join(JOB_FILTERS)}")
            if value == "":
                raise InputError(f"the filter {name!r} is empty: give a value or omit it")
        states = [cast(JobState, state)] if state else []
        cursor = None
        while True:
            page = self._list_jobs(states, cursor, **filters)
            yield from page.items
            if page.next is None:
                return
            cursor = page.next

    def events(self, job_id: str, after: int = 0) -> list[EventView]:
        """Return the job's events whose IDs are above `after`, oldest first."""
        feed = self._list_events(job_id, after)
        return feed.items + (self.events(job_id, feed.cursor) if feed.more else [])

    def wait(self, job_id: str, watch: ProgressCallback | None = None, after: int = 0) -> JobView:
        """Return the job once it has ended. Each poll calls `watch(job, new_events)`."""
        while True:
            job = self.job(job_id)
            if watch:
                events = self.events(job_id, after)
                after = events[-1].id if events else after
                watch(job, events)
            if job.ended:
                return job
            time.sleep(POLL_SECONDS)

    def wait_batch(
        self, batch_id: str, watch: Callable[[BatchView], None] = lambda batch: None
    ) -> BatchView:
        """Return the batch once all its jobs have ended. Each poll calls `watch(batch)`."""
        while True:
            batch = self.batch(batch_id)
            watch(batch)
            if batch.ended:
                return batch
            time.sleep(2 * POLL_SECONDS)

    def download(
        self, job_id: str, out: str | Path, *, input_paths: Sequence[Path] | None = None
    ) -> Path:
        """Write the job's result to the directory `out`, replacing an earlier result there.

        Raises, and leaves `out` as it was, if the stored result is incomplete or if writing would
        change a file of the user's or one of `input_paths`, by default the job's inputs.
        """
        from netlathe.output.directory import stage_result
        from netlathe.output.integrity import verify_result
        from netlathe_service.clients.job_inputs import find_input_paths

        self.report(job_id)  # raises unless the job has a result
        output_directory = Path(out)
        if input_paths is None:
            input_paths = find_input_paths([self.job(job_id).spec], output_directory)
        with stage_result(output_directory, input_paths) as staging_directory:
            self._fetch_result(job_id, staging_directory)
            verify_result(staging_directory)
        return output_directory

    def create_key(self, owner: str, admin: bool = False) -> NewKey:
        """Create an API key and return it with its secret."""
        return self._create_key(validate_request(KeyRequest, {"owner": owner, "admin": admin}))
