"""Every setting of the service. Each is read from the variable `NETLATHE_<NAME>`."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from netlathe.errors import InputError, format_validation_error
from netlathe.home import get_home_directory
from netlathe.references import Scheme, get_scheme
from netlathe.spec import Limits

GIB = 2**30


class Settings(BaseSettings):
    """The service's configuration. docs/deployment.md describes each field."""

    model_config = SettingsConfigDict(
        env_prefix="NETLATHE_", env_nested_delimiter="__", env_ignore_empty=True, frozen=True
    )

    home: Path = Field(default_factory=get_home_directory)
    database_url: str | None = None
    broker_url: str | None = None
    storage_url: str | None = None
    api_key: str | None = Field(None, repr=False)
    data_roots: Annotated[list[str], NoDecode] = []

    lease_seconds: float = Field(30, ge=1)
    checkpoint_seconds: float = Field(15, gt=0)
    stop_seconds: float = Field(20, ge=0)
    stall_seconds: float = Field(3600, gt=0)
    max_crashes: int = Field(4, ge=1)
    cache_bytes: int = Field(20 * GIB, ge=0)
    keep_days: float | None = Field(None, gt=0)

    max_upload_bytes: int = Field(20 * GIB, ge=1)
    max_batch_jobs: int = Field(2_000, ge=1)
    max_queued_jobs: int = Field(20_000, ge=1)
    limits: Limits = Limits()

    @field_validator("home")
    @classmethod
    def _resolve_home(cls, home: Path) -> Path:
        return home.expanduser().resolve()

    @field_validator("broker_url")
    @classmethod
    def _validate_broker_url(cls, url: str | None) -> str | None:
        # kombu treats a URL without a scheme as an AMQP host, and retries it indefinitely.
        if url and not url.startswith(("redis://", "rediss://", "redis+socket://", "memory://")):
            raise ValueError("it must start with redis:// or rediss://")
        return url

    @field_validator("data_roots", mode="before")
    @classmethod
    def _split_data_roots(cls, roots: Any) -> Any:
        if isinstance(roots, str):
            return [root.strip() for root in roots.split(",") if root.strip()]
        return roots

    @field_validator("data_roots")
    @classmethod
    def _make_roots_absolute(cls, roots: list[str]) -> list[str]:
        # Jobs record them, and a worker has another working directory.
        return [
            root if get_scheme(root) is Scheme.S3 else str(Path(root).absolute()) for root in roots
        ]

    @property
    def cache_directory(self) -> Path:
        """The parent of this host's caches, one per owner."""
        return self.home / "cache"

    @property
    def mirror_directory(self) -> Path:
        """This host's copies of files in S3, and its running steps' temporary files."""
        return self.home / "mirror"

    @property
    def embedded(self) -> bool:
        """With no broker, the process that accepts jobs also runs them."""
        return self.broker_url is None


def read_settings() -> Settings:
    """Return the settings from the environment. Raise `InputError` if one is invalid."""
    try:
        return Settings()
    except ValidationError as error:
        raise InputError(
            f"a NETLATHE_ variable is wrong: {format_validation_error(error)}"
        ) from None
