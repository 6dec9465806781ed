"""The schemas of the API's requests and responses, which the server and the client share."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field
from pydantic.json_schema import SkipJsonSchema

from netlathe.pipeline.step_types import StepKind
from netlathe.plan import StrictModel
from netlathe.report import AnalysisReport, DataReport, GoalStatus, Inspection, Prediction
from netlathe.spec import Goal, JobSpec, Limits, Metric

JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]
StepState = Literal["ready", "running", "succeeded", "failed", "cancelled"]
ACTIVE_STATES: tuple[JobState, ...] = ("queued", "running")
MAX_QUEUE_POSITION = 100

Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f-\x9f]+$")]
# An owner's name is also a directory name in the storage and the cache.
OwnerName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9._@-]{0,63}$")]
Priority = Annotated[
    int, Field(ge=-100, le=100, description="Among an owner's jobs, a higher priority runs first")
]
Item = TypeVar("Item")


class JobRequest(JobSpec):
    """A job spec, with the job's name and its priority in the queue."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "model": "timm:resnet18.a1_in1k",
                    "dataset": "sample:digits",
                    "image_size": 32,
                    "goal": {"minimize": "latency", "max_accuracy_drop": 0.01},
                    "budget": {"minutes": 2, "candidates": 4},
                }
            ]
        }
    )

    name: Name | None = None
    priority: Priority = 0

    def to_spec(self) -> JobSpec:
        """Return the request without `name` and `priority`."""
        return JobSpec(**{field: getattr(self, field) for field in JobSpec.model_fields})


class ExtendRequest(StrictModel):
    """A request to continue the search of a job that has succeeded, in a new job."""

    minutes: float = Field(gt=0, le=10_080, description="The additional time budget", examples=[5])
    goal: Goal | None = Field(None, description="Omitted fields keep the parent's values")
    candidates: int | None = Field(None, ge=1, le=100, description="The number of new candidates")
    name: Name | None = Field(None, description="By default, the parent's")
    priority: Priority | None = Field(None, description="By default, the parent's")

    def merge_goal(self, parent_goal: Goal | None) -> Goal | None:
        """Return `parent_goal` with the goal fields that this request sets explicitly."""
        overrides = self.goal.model_dump(exclude_unset=True) if self.goal else {}
        if not overrides:
            return parent_goal
        if overrides.keys() & {"minimize", "max_accuracy_drop"}:
            overrides.setdefault("maximize", None)  # an inherited `maximize` would disable them
        return (parent_goal or Goal()).model_copy(update=overrides)


class BatchRequest(StrictModel):
    """Jobs that are queued atomically."""

    jobs: list[JobRequest] = Field(min_length=1)
    name: Name | None = None


class KeyRequest(StrictModel):
    """A request for a new API key."""

    owner: OwnerName = Field(examples=["ada"])
    admin: bool = False


class ModelMetrics(BaseModel):
    """A model's scores and costs."""

    name: str
    val_score: float
    test_score: float | None
    latency_ms: float
    params: int
    macs: int
    peak_activation_bytes: int | None = None


class JobOutcome(BaseModel):
    """The summary of a succeeded job's report."""

    metric: Metric
    goal_met: bool
    goal_status: GoalStatus | None = Field(None, description="Null for a job of release 0.1.0")
    baseline: ModelMetrics
    recommended: ModelMetrics


class RunningStep(BaseModel):
    """A running step and its progress."""

    step: str
    phase: str
    fraction: float


class JobView(BaseModel):
    """A job's spec, state and progress."""

    id: str
    name: str | None
    owner: str
    batch: str | None
    parent_job_id: str | None = Field(
        None, description="The job that this one extends, which may have been deleted since"
    )
    priority: int
    state: JobState
    spec: JobSpec
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    progress: float = Field(description="The fraction of the budget used; 1 after success")
    seconds_left: float | None = Field(description="Remaining run time, without queueing")
    activity: list[RunningStep]
    place_in_queue: int | None = Field(
        description=(
            f"The 1-based position among the owner's queued jobs, at most {MAX_QUEUE_POSITION}"
        )
    )
    no_worker: bool = Field(description="The job is active, and no live worker reads its queue")
    error: str | None
    bad_input: bool = Field(description="The job failed on invalid input, so a retry will not help")
    outcome: JobOutcome | None

    @property
    def ended(self) -> bool:
        """Whether the job has succeeded, failed or been cancelled."""
        return self.state not in ACTIVE_STATES

    @property
    def goal_missed(self) -> bool:
        """Whether the job sets a goal, and its outcome's `goal_met` is false."""
        return self.spec.goal is not None and self.outcome is not None and not self.outcome.goal_met

    @property
    def needs_holdout(self) -> bool:
        """Whether it failed for lack of `holdout_dataset` or `assume_no_train_overlap`."""
        if not self.bad_input or self.spec.holdout_dataset or self.spec.assume_no_train_overlap:
            return False
        return "assume_no_train_overlap" in (self.error or "").replace("-", "_")


class StepView(BaseModel):
    """The state of one step of a job."""

    name: str
    kind: StepKind
    state: StepState
    attempt: int
    worker: str | None
    seconds: float
    error: str | None


class EventView(BaseModel):
    """One entry of a job's event log."""

    id: int
    at: datetime
    step: str | None
    level: Literal["info", "warning", "error"]
    text: str


class CurvePointView(BaseModel):
    """One point of a model's training curve."""

    id: int
    model: str
    epoch: float
    loss: float | None = Field(description="Null where it was not finite")
    learning_rate: float


class IntermediateResults(BaseModel):
    """The results of the `prepare` and `analyse` steps, available before the report."""

    metric: Metric | None = None
    data: DataReport | None = None
    analysis: AnalysisReport | None = None


class InferenceRequestView(BaseModel):
    """An inference request. Once it has succeeded, it has an `inspection` or a `prediction`."""

    id: str
    kind: Literal["inspect", "predict"]
    state: JobState
    phase: str
    no_worker: bool
    error: str | None
    bad_input: bool
    inspection: Inspection | None = None
    prediction: Prediction | None = None


class BatchView(BaseModel):
    """A batch's state, derived from the states of its jobs."""

    id: str
    name: str | None
    owner: str
    created_at: datetime
    state: JobState = Field(description="Once all have ended: failed or cancelled if any job is")
    counts: dict[JobState, int]
    progress: float = Field(description="The fraction of its jobs that have ended")

    @property
    def ended(self) -> bool:
        """Whether none of the batch's jobs is queued or running."""
        return self.state not in ACTIVE_STATES


class BatchAccepted(BatchView):
    """The response to a batch submission."""

    jobs: list[str] = Field(description="The jobs' IDs, in submission order")


class UploadView(BaseModel):
    """An uploaded file."""

    id: str = Field(description="The SHA-256 of its content")
    reference: str = Field(description="The value for a job's `model` or `dataset`")
    name: str | None
    bytes: int
    created_at: datetime


class KeyView(BaseModel):
    """An API key's metadata, without the secret."""

    id: str
    owner: str
    admin: bool
    created_at: datetime
    revoked_at: datetime | None


class NewKey(KeyView):
    """A newly created API key, with its secret."""

    key: str = Field(description="Returned only once; only its hash is stored")


class WorkerView(BaseModel):
    """A live worker and its slots."""

    name: str
    slots: list[str] = Field(examples=[["cuda:0", "cuda:1"]])
    busy: int
    started_at: datetime
    seen_at: datetime


class LimitsView(Limits):
    """The server's limits on requests and jobs."""

    # Set for each job by the worker, and not disclosed
    allowed_roots: SkipJsonSchema[tuple[Path, ...] | None] = Field(None, exclude=True)
    upload_bytes: int
    request_bytes: int
    batch_jobs: int
    queued_jobs: int


class Page(BaseModel, Generic[Item]):
    """One page of a list, newest first."""

    items: list[Item]
    next: int | None = Field(description="Pass it as `before` for the next page")


class Feed(BaseModel, Generic[Item]):
    """The items of an append-only log that follow a cursor, oldest first."""

    items: list[Item]
    cursor: int = Field(description="Pass it as `after` to get only newer items")
    more: bool


class FieldError(BaseModel):
    """A validation error in one field of a request."""

    field: str = Field(examples=["budget.minutes"])
    message: str = Field(examples=["Input should be greater than 0"])


class ErrorDetail(BaseModel):
    """An error's code and message, and the fields that caused it."""

    code: str = Field(examples=["bad_input"])
    message: str = Field(examples=["budget.minutes: Input should be greater than 0"])
    fields: list[FieldError] = []


class ErrorBody(BaseModel):
    """The body of every error response."""

    error: ErrorDetail
