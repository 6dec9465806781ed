"""The database schema. Times are Unix times on the database's clock."""

from secrets import token_hex
from typing import Annotated, Any, ClassVar, get_args

from sqlalchemy import (
    JSON,
    BigInteger,
    CheckConstraint,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Text,
    UniqueConstraint,
    column,
    false,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from netlathe_service.schemas import JobState, StepState
from netlathe_service.store.database import Now


def generate_id() -> str:
    """Return a random ID for a job, a batch or a key."""
    return token_hex(8)


Json = dict[str, Any]
SerialKey = Annotated[int, mapped_column(primary_key=True)]
PublicId = Annotated[str, mapped_column(unique=True, default=generate_id)]
CreationTime = Annotated[float, mapped_column(default=Now())]
OwnerForeignKey = Annotated[str, mapped_column(ForeignKey("owners.name"))]
JobForeignKey = Annotated[str, mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"))]


class Table(DeclarativeBase):
    """The declarative base class of all tables."""

    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "ck": "ck_%(table_name)s_%(constraint_name)s",
        }
    )
    type_annotation_map: ClassVar = {
        int: BigInteger().with_variant(Integer, "sqlite"),
        float: Double,
        str: Text,
        JobState: Text,
        StepState: Text,
        Json: JSON(none_as_null=True),
        list[str]: JSON(none_as_null=True),
    }


class Owner(Table):
    """A user or team. Its row is locked to serialize its submissions."""

    __tablename__ = "owners"

    name: Mapped[str] = mapped_column(primary_key=True)
    last_claim_at: Mapped[float] = mapped_column(
        default=0
    )  # when one of its steps was last claimed


class Key(Table):
    """An API key, stored as a digest."""

    __tablename__ = "keys"

    id: Mapped[PublicId] = mapped_column(primary_key=True, unique=False)
    digest: Mapped[str] = mapped_column(unique=True)
    owner: Mapped[OwnerForeignKey]
    admin: Mapped[bool]
    created_at: Mapped[CreationTime]
    revoked_at: Mapped[float | None]


class Upload(Table):
    """An uploaded file. Its ID is its SHA-256."""

    __tablename__ = "uploads"
    __table_args__ = (UniqueConstraint("owner", "id"),)

    number: Mapped[SerialKey]
    id: Mapped[str]
    owner: Mapped[OwnerForeignKey]
    name: Mapped[str | None]
    bytes: Mapped[int]
    created_at: Mapped[CreationTime]
    used_at: Mapped[CreationTime]


class Batch(Table):
    """A group of jobs that were submitted together."""

    __tablename__ = "batches"
    __table_args__ = (Index(None, "owner", "number"),)

    number: Mapped[SerialKey]
    id: Mapped[PublicId]
    owner: Mapped[OwnerForeignKey]
    name: Mapped[str | None]
    created_at: Mapped[CreationTime]


class Job(Table):
    """A job or an inference request. Every change to it or its steps locks this row first."""

    __tablename__ = "jobs"
    __table_args__ = (
        CheckConstraint(column("state").in_(get_args(JobState)), name="state"),
        Index(None, "owner", "number"),
        Index(None, "state", "number"),
        Index(None, "owner", "state", "priority", "number"),
        Index(None, "batch", "number"),
        Index(None, "ended_at"),
    )

    number: Mapped[SerialKey]
    id: Mapped[PublicId]
    owner: Mapped[OwnerForeignKey]
    batch: Mapped[str | None] = mapped_column(ForeignKey("batches.id"))
    # Set for an extension. Not a foreign key: the extension outlives its parent.
    parent_job_id: Mapped[str | None] = mapped_column(index=True)
    name: Mapped[str | None]
    is_inference_request: Mapped[bool] = mapped_column(server_default=false())
    priority: Mapped[int]
    queue: Mapped[str]
    spec: Mapped[Json]
    state: Mapped[JobState] = mapped_column(default="queued")
    seconds_used: Mapped[float] = mapped_column(default=0)  # the sum over its finished steps
    error: Mapped[str | None]
    bad_input: Mapped[bool] = mapped_column(default=False)
    outcome: Mapped[Json | None]
    result_prefix: Mapped[str | None]
    # The server's data roots at submission. None, for a command's own job, allows any path.
    data_roots: Mapped[list[str] | None]
    # New steps count attempts from here, so that none repeats the lease of a rolled-back step.
    attempt_offset: Mapped[int] = mapped_column(server_default="0")
    rollback_count: Mapped[int] = mapped_column(server_default="0")
    created_at: Mapped[CreationTime]
    started_at: Mapped[float | None]
    ended_at: Mapped[float | None]


class IdempotencyRecord(Table):
    """The job or batch that a request with an idempotency key created; deleted with it."""

    __tablename__ = "idempotency_keys"

    owner: Mapped[OwnerForeignKey] = mapped_column(primary_key=True)
    key: Mapped[str] = mapped_column(primary_key=True)
    digest: Mapped[str]
    job: Mapped[JobForeignKey | None] = mapped_column(index=True)
    batch: Mapped[str | None] = mapped_column(
        ForeignKey("batches.id", ondelete="CASCADE"), index=True
    )


class StepRow(Table):
    """A step of a job, with its lease and its result."""

    __tablename__ = "steps"
    __table_args__ = (
        CheckConstraint(column("state").in_(get_args(StepState)), name="state"),
        CheckConstraint("(state = 'running') = (lease_expires_at IS NOT NULL)", name="lease"),
        UniqueConstraint("job", "name"),
        Index(None, "state", "job"),
    )

    number: Mapped[SerialKey]
    job: Mapped[JobForeignKey]
    name: Mapped[str]
    definition: Mapped[Json]
    state: Mapped[StepState] = mapped_column(default="ready")
    attempt: Mapped[int] = mapped_column(default=0)
    crash_count: Mapped[int] = mapped_column(default=0)
    oom_retry_count: Mapped[int] = mapped_column(default=0)
    worker: Mapped[str | None]
    lease_expires_at: Mapped[float | None]
    phase: Mapped[str] = mapped_column(default="")
    fraction: Mapped[float] = mapped_column(default=0)
    seconds: Mapped[float] = mapped_column(default=0)
    checkpoint: Mapped[str | None]
    result: Mapped[Json | None]
    error: Mapped[str | None]


class Model(Table):
    """A baseline or candidate. Its metrics are provisional until the job has succeeded."""

    __tablename__ = "models"
    __table_args__ = (UniqueConstraint("job", "name"),)

    number: Mapped[SerialKey]
    job: Mapped[JobForeignKey]
    name: Mapped[str]
    metrics: Mapped[Json]
    storage_prefix: Mapped[str]


class Event(Table):
    """An entry of a job's event log."""

    __tablename__ = "events"
    __table_args__ = (Index(None, "job", "id"),)

    id: Mapped[SerialKey]
    job: Mapped[JobForeignKey]
    at: Mapped[CreationTime]
    step: Mapped[str | None]
    level: Mapped[str]
    text: Mapped[str]


class CurvePointRow(Table):
    """A point of a model's training curve."""

    __tablename__ = "curve_points"
    __table_args__ = (Index(None, "job", "id"),)

    id: Mapped[SerialKey]
    job: Mapped[JobForeignKey]
    model: Mapped[str]
    epoch: Mapped[float]
    loss: Mapped[float | None]
    learning_rate: Mapped[float]


class WorkerRow(Table):
    """A registered worker and its last heartbeat."""

    __tablename__ = "workers"

    name: Mapped[str] = mapped_column(primary_key=True)
    queues: Mapped[str]  # separated by spaces
    slots: Mapped[list[str]]
    started_at: Mapped[CreationTime]
    seen_at: Mapped[float]
    heartbeat_expires_at: Mapped[float]
