"""The HTML fragment with the progress or the result of an inspection or a prediction."""

from typing import Any

from fastapi import APIRouter

from netlathe_service.api.dependencies import BackendDependency, CallerDependency, PathParameter
from netlathe_service.rendering.templating import render_template
from netlathe_service.schemas import ACTIVE_STATES
from netlathe_service.store import inference_requests

router = APIRouter()


@router.get("/errands/{request_id}")
def get_inference_fragment(
    request_id: PathParameter, backend: BackendDependency, caller: CallerDependency
) -> dict[str, Any]:
    """Return the fragment, and whether the inference request has ended."""
    inference = inference_requests.get_request(backend.db, caller, request_id)
    return {
        "html": render_template("parts/inference_request.html", {"inference": inference}),
        "ended": inference.state not in ACTIVE_STATES,
        "needs_holdout": inference.inspection.needs_holdout if inference.inspection else None,
    }
