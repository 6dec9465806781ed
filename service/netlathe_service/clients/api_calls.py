"""The API calls of a client, each defined once for both transports.

A method's decorator and signature define its HTTP request, which `Client` sends. Its body is
what `LocalClient` runs instead. Calling the FastAPI application in process would make the bodies
unnecessary, but would import FastAPI in every local command. The bodies import the store late,
because an HTTP client must not wait for SQLAlchemy either.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from inspect import signature
from typing import TYPE_CHECKING, Any, TypeVar, cast

from netlathe.report import Report
from netlathe_service.schemas import (
    BatchAccepted,
    BatchRequest,
    BatchView,
    EventView,
    ExtendRequest,
    Feed,
    InferenceRequestView,
    JobRequest,
    JobState,
    JobView,
    KeyRequest,
    KeyView,
    NewKey,
    Page,
    UploadView,
)

if TYPE_CHECKING:
    from netlathe_service.orchestration.backend import Backend
    from netlathe_service.store.keys import Caller

Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass(frozen=True)
class Endpoint:
    """An HTTP method and a path template under /api/v1, with the equivalent in-process call."""

    http_method: str
    path: str
    handler: Callable[..., Any]


def define_endpoint(http_method: str, path: str) -> Callable[[Method], Method]:
    """Return a decorator that passes a method's calls to `ApiCalls._call_endpoint`."""

    def decorate_handler(handler: Method) -> Method:
        @wraps(handler)
        def dispatch_call(client: "ApiCalls", *args: Any, **kwargs: Any) -> Any:
            arguments = signature(handler).bind(client, *args, **kwargs).arguments
            del arguments["self"]
            return client._call_endpoint(Endpoint(http_method, path, handler), arguments)

        return cast(Method, dispatch_call)

    return decorate_handler


class ApiCalls(ABC):
    """One method per API route.

    Over HTTP, a parameter fills the path placeholder of its name. `body` is sent as JSON,
    `idempotency_key` as a header, and any other parameter in the query string.
    """

    # Set by LocalClient, the only subclass that runs the methods' bodies.
    _backend: "Backend"
    _caller: "Caller"

    @abstractmethod
    def _call_endpoint(self, endpoint: Endpoint, arguments: dict[str, Any]) -> Any:
        """Execute one call and return its result."""

    @define_endpoint("GET", "jobs/{job_id}")
    def job(self, job_id: str) -> JobView:
        """Return a job's state, progress and outcome."""
        from netlathe_service.store import job_views

        backend = self._backend
        return backend.run_with_retry(lambda: job_views.get_job(backend.db, self._caller, job_id))

    @define_endpoint("POST", "jobs/{job_id}/cancel")
    def cancel(self, job_id: str) -> JobView:
        """Cancel a job and return it."""
        from netlathe_service.store import jobs

        jobs.cancel_job(self._backend.db, self._caller, job_id)
        return self.job(job_id)

    @define_endpoint("POST", "jobs/{job_id}/retry")
    def retry(self, job_id: str) -> JobView:
        """Requeue a failed or cancelled job and return it."""
        return self._backend.retry_job(self._caller, job_id)

    @define_endpoint("DELETE", "jobs/{job_id}")
    def delete(self, job_id: str) -> None:
        """Delete a job that has ended, with its files."""
        self._backend.delete_job(self._caller, job_id)

    @define_endpoint("GET", "jobs/{job_id}/report")
    def report(self, job_id: str) -> Report:
        """Return the report of a job that has succeeded."""
        from netlathe_service.reporting import results

        return results.get_report(self._backend, self._caller, job_id)

    @define_endpoint("GET", "batches/{batch_id}")
    def batch(self, batch_id: str) -> BatchView:
        """Return a batch's state and its job counts by state."""
        from netlathe_service.store import batches

        backend = self._backend
        return backend.run_with_retry(lambda: batches.get_batch(backend.db, self._caller, batch_id))

    @define_endpoint("POST", "batches/{batch_id}/cancel")
    def cancel_batch(self, batch_id: str) -> BatchView:
        """Cancel a batch's unfinished jobs and return the batch."""
        from netlathe_service.store import jobs

        jobs.cancel_jobs(self._backend.db, self._caller, batch=batch_id)
        return self.batch(batch_id)

    @define_endpoint("GET", "batches/{batch_id}/summary.csv")
    def batch_csv(self, batch_id: str) -> str:
        """Return a batch's summary as CSV text."""
        from netlathe_service.reporting.batch_summary import build_summary_csv

        return build_summary_csv(self._backend.db, self._caller, batch_id)

    @define_endpoint("GET", "keys")
    def keys(self) -> list[KeyView]:
        """Return all API keys, without their secrets."""
        from netlathe_service.store import keys

        return keys.list_keys(self._backend.db)

    @define_endpoint("DELETE", "keys/{key_id}")
    def revoke_key(self, key_id: str) -> None:
        """Revoke an API key."""
        from netlathe_service.store import keys

        keys.revoke_key(self._backend.db, key_id)

    @define_endpoint("POST", "keys")
    def _create_key(self, body: KeyRequest) -> NewKey:
        from netlathe_service.store import keys

        return keys.create_key(self._backend.db, body)

    @define_endpoint("POST", "jobs")
    def _submit_job(self, body: JobRequest, idempotency_key: str | None) -> JobView:
        return self.job(self._backend.submit_request(self._caller, body, idempotency_key))

    @define_endpoint("POST", "jobs/{job_id}/extend")
    def _extend_job(self, job_id: str, body: ExtendRequest, idempotency_key: str | None) -> JobView:
        return self._backend.extend_job(self._caller, job_id, body, idempotency_key)

    @define_endpoint("POST", "batches")
    def _submit_batch(self, body: BatchRequest, idempotency_key: str | None) -> BatchAccepted:
        from netlathe_service.store import batches

        batch_id = self._backend.submit_request(self._caller, body, idempotency_key)
        return batches.get_accepted_batch(self._backend.db, self._caller, batch_id)

    @define_endpoint("POST", "inspections")
    def _submit_inspection(self, body: JobRequest) -> InferenceRequestView:
        return self._backend.submit_inspection(self._caller, body.to_spec())

    @define_endpoint("GET", "errands/{request_id}")
    def _get_inference_request(self, request_id: str) -> InferenceRequestView:
        from netlathe_service.store import inference_requests

        backend = self._backend
        return backend.run_with_retry(
            lambda: inference_requests.get_request(backend.db, self._caller, request_id)
        )

    @define_endpoint("GET", "jobs")
    def _list_jobs(
        self,
        state: list[JobState],
        before: int | None,
        batch: str | None = None,
        owner: str | None = None,
        search: str | None = None,
    ) -> "Page[JobView]":
        from netlathe_service.store import job_views

        return job_views.list_jobs(
            self._backend.db,
            self._caller,
            states=state,
            batch=batch,
            owner=owner,
            search=search,
            before=before,
        )

    @define_endpoint("GET", "jobs/{job_id}/events")
    def _list_events(self, job_id: str, after: int) -> "Feed[EventView]":
        from netlathe_service.store import job_details

        db = self._backend.db
        return self._backend.run_with_retry(
            lambda: job_details.list_events(db, self._caller, job_id, after)
        )

    @define_endpoint("GET", "uploads/{digest}")
    def _get_upload(self, digest: str) -> UploadView:
        from netlathe_service.store import uploads

        return uploads.get_upload(self._backend.db, self._caller.owner, digest)
