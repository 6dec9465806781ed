"""The FastAPI application: the API's and the dashboard's routes, and the middleware."""

from fastapi import Depends, FastAPI
from prometheus_client import CollectorRegistry

from netlathe import __version__
from netlathe_service.api import (
    batches,
    downloads,
    inference_requests,
    jobs,
    keys,
    operations,
    uploads,
)
from netlathe_service.api.content_headers import ContentHeadersMiddleware
from netlathe_service.api.dependencies import authenticate_caller
from netlathe_service.api.errors import register_error_handlers
from netlathe_service.api.middleware import BodyLimitMiddleware, ETagMiddleware, MetricsMiddleware
from netlathe_service.api.request_validation import reject_ignored_input
from netlathe_service.dashboard import routes as dashboard
from netlathe_service.orchestration.backend import Backend
from netlathe_service.schemas import ErrorBody


def create_app(backend: Backend) -> FastAPI:
    """Return the application, which serves the state of `backend`."""
    app = FastAPI(
        title="netlathe",
        summary="Restructure a pretrained CNN for a dataset, and measure accuracy and latency.",
        version=__version__,
        redoc_url=None,
        responses={
            "4XX": {"model": ErrorBody, "description": "The cause of the error, and its fix"},
            "5XX": {"model": ErrorBody, "description": "A 503 may be retried"},
        },
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.backend, app.state.metrics = backend, CollectorRegistry()
    dependencies = [Depends(authenticate_caller), Depends(reject_ignored_input)]
    for resource in (jobs, downloads, inference_requests, batches, uploads, keys, operations):
        app.include_router(resource.router, prefix="/api/v1", dependencies=dependencies)
    app.include_router(operations.probe_router, dependencies=[Depends(reject_ignored_input)])
    app.include_router(dashboard.router)
    register_error_handlers(app)
    app.add_middleware(ContentHeadersMiddleware)
    app.add_middleware(BodyLimitMiddleware, max_upload_bytes=backend.settings.max_upload_bytes)
    app.add_middleware(ETagMiddleware)
    app.add_middleware(MetricsMiddleware, registry=app.state.metrics)
    return app
