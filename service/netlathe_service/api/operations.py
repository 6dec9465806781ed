"""Routes for operators: health, readiness, metrics, workers and limits."""

import logging

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest

from netlathe import __version__
from netlathe_service.api.dependencies import BackendDependency, authenticate_caller, require_admin
from netlathe_service.api.middleware import MAX_REQUEST_BYTES
from netlathe_service.errors import Unavailable
from netlathe_service.schemas import LimitsView, WorkerView
from netlathe_service.store import job_views, workers

probe_router = APIRouter(tags=["operations"])
router = APIRouter(tags=["operations"], dependencies=[Depends(authenticate_caller)])

logger = logging.getLogger(__name__)


@probe_router.get("/healthz", name="health")
async def get_health() -> dict[str, str]:
    """Return 200 while the process is running. Needs no key."""
    return {"status": "ok", "version": __version__}


@probe_router.get("/readyz", name="readiness")
def get_readiness(backend: BackendDependency) -> dict[str, str]:
    """Return 200 if the database, storage and broker are reachable, else 503. Needs no key."""
    checks = {
        "database": backend.db.require_current_schema,
        "storage": backend.storage.ensure_root_exists,
        "broker": backend.broker.check_connection,
    }
    for component, check in checks.items():
        try:
            check()
        except Exception as error:
            logger.warning("The %s is not ready: %s", component, error)
            raise Unavailable(f"the {component} is not ready: see the server's log") from None
    return {"status": "ready"}


@probe_router.get(
    "/metrics",
    name="metrics",
    dependencies=[Depends(require_admin)],
    response_class=PlainTextResponse,
)
def get_metrics(request: Request, backend: BackendDependency) -> Response:
    """Return metrics in the Prometheus text format. Needs an admin key."""
    registry = CollectorRegistry()
    job_gauge = Gauge("netlathe_jobs", "Jobs stored", ("queue", "state"), registry=registry)
    for labels, count in job_views.count_jobs(backend.db).items():
        job_gauge.labels(*labels).set(count)
    live_workers = workers.list_workers(backend.db)
    Gauge("netlathe_workers", "Live workers", registry=registry).set(len(live_workers))
    slot_count = sum(len(worker.slots) for worker in live_workers)
    Gauge("netlathe_slots", "Slots of live workers", registry=registry).set(slot_count)
    busy_slot_count = sum(worker.busy for worker in live_workers)
    Gauge("netlathe_slots_busy", "Slots that run a step", registry=registry).set(busy_slot_count)
    text = generate_latest(registry) + generate_latest(request.app.state.metrics)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@router.get("/workers")
def list_workers(backend: BackendDependency) -> list[WorkerView]:
    """Return the live workers."""
    return workers.list_workers(backend.db)


@router.get("/limits")
def get_limits(backend: BackendDependency) -> LimitsView:
    """Return this server's limits on requests and jobs."""
    settings = backend.settings
    return LimitsView(
        **dict(settings.limits),
        upload_bytes=settings.max_upload_bytes,
        request_bytes=MAX_REQUEST_BYTES,
        batch_jobs=settings.max_batch_jobs,
        queued_jobs=settings.max_queued_jobs,
    )
