"""Routes for inference requests (`/errands`): inspections and predictions, which workers run."""

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from netlathe_service.api.dependencies import BackendDependency, CallerDependency, PathParameter
from netlathe_service.api.downloads import FILE_RESPONSE, send_file
from netlathe_service.api.uploads import FILE_BODY, receive_file
from netlathe_service.schemas import InferenceRequestView, JobRequest
from netlathe_service.store import inference_requests

router = APIRouter(tags=["errands"])


@router.post("/inspections", status_code=202)
def inspect_job(
    job: JobRequest, backend: BackendDependency, caller: CallerDependency
) -> InferenceRequestView:
    """Queue an inspection, which reports how a job's model and dataset load, without training."""
    return backend.submit_inspection(caller, job.to_spec())


@router.post(
    "/jobs/{job_id}/models/{name}/predictions",
    status_code=202,
    openapi_extra=FILE_BODY,
    name="predict",
)
async def submit_prediction(
    job_id: PathParameter,
    name: PathParameter,
    request: Request,
    backend: BackendDependency,
    caller: CallerDependency,
) -> InferenceRequestView:
    """Queue a prediction by one of a job's models. The image is the body or the field `file`."""
    async with receive_file(request, backend) as image:
        return await run_in_threadpool(backend.submit_prediction, caller, job_id, name, image.path)


@router.get("/errands/{errand_id}", name="get_errand")
def get_inference_request(
    errand_id: PathParameter, backend: BackendDependency, caller: CallerDependency
) -> InferenceRequestView:
    """Return an inspection or prediction. An invalid model, dataset or image makes it `failed`."""
    return inference_requests.get_request(backend.db, caller, errand_id)


@router.get("/errands/{errand_id}/files/{path:path}", **FILE_RESPONSE)
def download_sample(
    errand_id: PathParameter,
    path: PathParameter,
    backend: BackendDependency,
    caller: CallerDependency,
) -> StreamingResponse:
    """Return an image of an inspection's `samples`, or a prediction's `drawn` or `mask`."""
    return send_file(
        backend.storage, inference_requests.get_result_prefix(backend.db, caller, errand_id), path
    )
