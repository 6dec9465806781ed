"""A step's execution context, and the events that it emits."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from netlathe.spec import Limits


class Progress(BaseModel):
    """The completed fraction of a step's phase. Emitted at most a few times a second."""

    type: Literal["progress"] = "progress"
    phase: str
    fraction: float


class Message(BaseModel):
    """A line for the job's event log."""

    type: Literal["message"] = "message"
    text: str
    level: Literal["info", "warning"] = "info"


class CurvePoint(BaseModel):
    """A model's mean training loss over one stage of its schedule."""

    type: Literal["curve"] = "curve"
    model: str
    epoch: float
    loss: float
    learning_rate: float


class Checkpointed(BaseModel):
    """`StepContext.checkpoint` has been replaced by a newer, complete file."""

    type: Literal["checkpointed"] = "checkpointed"


Event = Annotated[Progress | Message | CurvePoint | Checkpointed, Field(discriminator="type")]


@dataclass(frozen=True)
class StepContext:
    """What the caller of a step provides: its cache, checkpoint, limits and callbacks."""

    cache_directory: Path  # a local directory of the job's owner, kept between jobs
    checkpoint_path: Path | None = (
        None  # training resumes from this file if it exists, and rewrites it
    )
    checkpoint_seconds: float = 15.0
    cache_bytes: int = 20 * 2**30
    job_id: str | None = None  # recorded in cache entries, so that they are deleted with the job
    oom_retry_count: int = 0  # how often this step has been killed for lack of memory
    limits: Limits = field(default_factory=Limits)
    module: Any = None  # the source model, if the job runs in its caller's process
    emit: Callable[[Event], None] = lambda event: None
    should_stop: Callable[[], bool] = lambda: False  # true: checkpoint, then raise Interrupted
