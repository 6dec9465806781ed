"""The messages between a worker and its child process, as one JSON object per line."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from netlathe.context import Event
from netlathe.pipeline.step_types import AnyStepResult, Step
from netlathe.report import Inspection, Prediction
from netlathe.spec import JobSpec, Limits

STOP_COMMAND = "stop"


class StepRequest(BaseModel):
    """A step or an inference request to run. Every path is local."""

    job_id: str
    spec: JobSpec
    step: Step | Literal["inspect", "predict"]
    finished: list[AnyStepResult]
    inputs: dict[str, Path]  # outputs of steps, or an inference request's files
    output_directory: Path
    temporary_directory: Path
    cache_directory: Path
    cache_bytes: int
    checkpoint_path: Path
    checkpoint_seconds: float
    oom_retry_count: int
    limits: Limits
    path_aliases: dict[str, str]  # replacements for the server's paths in messages to the user


class ChildReady(BaseModel):
    """The child has finished its imports, and accepts requests."""

    type: Literal["ready"] = "ready"


class StepSucceeded(BaseModel):
    """The result of a step, an inspection or a prediction."""

    type: Literal["done"] = "done"
    result: AnyStepResult | None = None
    inspection: Inspection | None = None
    prediction: Prediction | None = None


class StepFailed(BaseModel):
    """The step ended without a result."""

    type: Literal["failed"] = "failed"
    cause: Literal["bad_input", "interrupted", "disk_full", "out_of_memory", "crash"]
    reason: str


Reply = Event | StepSucceeded | StepFailed
REPLY_ADAPTER: TypeAdapter[Reply | ChildReady] = TypeAdapter(
    Annotated[Reply | ChildReady, Field(discriminator="type")]
)
