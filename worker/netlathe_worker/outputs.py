"""Publish a step's output with a manifest, and check the storage against it before a step runs.

The manifest is written last, so an output is complete if it matches its manifest.
"""

from dataclasses import dataclass

from pydantic import BaseModel, ValidationError

from netlathe.pipeline.step_types import AnyStepResult, Step, StepResult
from netlathe.report import Report
from netlathe_service.artifacts import layout
from netlathe_service.artifacts.storage import Storage
from netlathe_service.store.leases import Lease, StepInputs

FINAL_STEP = "finalise"


class Manifest(BaseModel):
    """The size of each file of a step's output."""

    file_sizes: dict[str, int]
    step_results: list[AnyStepResult] = []  # with a job's result: those of all its steps, in order


@dataclass(frozen=True)
class StoredResult:
    """The job's complete result, which is in the storage but not recorded in the database."""

    attempt: int
    step_results: list[StepResult]
    report: Report


@dataclass(frozen=True)
class MissingInputs:
    """The finished steps whose output is lost or incomplete."""

    step_names: list[str]


@dataclass(frozen=True)
class OutputExists:
    """An attempt that the database has no record of used this attempt's number."""


StorageMismatch = StoredResult | MissingInputs | OutputExists


def publish_output(storage: Storage, key: str, step_results: list[StepResult]) -> None:
    """Store the output under `key` durably, and then its manifest."""
    storage.publish_files(key)
    manifest = Manifest(file_sizes=storage.list_file_sizes(key), step_results=step_results)
    storage.get_local_path(layout.get_manifest_key(key)).write_text(
        manifest.model_dump_json(), encoding="utf-8"
    )
    storage.publish_files(layout.get_manifest_key(key))


def remove_output(storage: Storage, key: str) -> None:
    """Delete the output under `key`, and its manifest."""
    storage.remove_files(layout.get_manifest_key(key))
    storage.remove_files(key)


def find_storage_mismatch(
    storage: Storage, lease: Lease, inputs: StepInputs
) -> StorageMismatch | None:
    """Return why the attempt must not run, or None once its inputs are fetched and complete."""
    if isinstance(inputs.step, Step):
        if result := _find_result(storage, lease.job):
            return result
        missing_names = [
            name for name, key in inputs.input_keys.items() if not _fetch_output(storage, key)
        ]
        if missing_names:
            return MissingInputs(missing_names)
    return OutputExists() if storage.has_key(lease.output_prefix) else None


def _find_result(storage: Storage, job_id: str) -> StoredResult | None:
    names = storage.list_names(layout.get_step_prefix(job_id, FINAL_STEP))
    for attempt in sorted(map(int, filter(str.isdecimal, names)), reverse=True):
        key = layout.get_output_prefix(job_id, FINAL_STEP, attempt)
        manifest = _fetch_manifest(storage, key)
        if manifest and manifest.file_sizes.items() <= storage.list_file_sizes(key).items():
            report = Report.model_validate_json(storage.read_bytes(f"{key}/report.json"))
            return StoredResult(attempt, manifest.step_results, report)
    return None


def _fetch_output(storage: Storage, key: str) -> bool:
    """Fetch a step's output, and return True if the local copy is complete."""
    if not (manifest := _fetch_manifest(storage, key)):
        return False
    try:
        directory, sizes = storage.fetch_files(key), manifest.file_sizes
        return all((directory / name).stat().st_size == size for name, size in sizes.items())
    except FileNotFoundError:
        return False


def _fetch_manifest(storage: Storage, key: str) -> Manifest | None:
    try:
        return Manifest.model_validate_json(
            storage.fetch_files(layout.get_manifest_key(key)).read_bytes()
        )
    except (FileNotFoundError, ValidationError):
        return None
