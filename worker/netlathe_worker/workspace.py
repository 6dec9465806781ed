"""A step's local files: staging before it runs, and deletion after it."""

import shutil
from contextlib import suppress
from pathlib import Path

from netlathe import remote
from netlathe.errors import InputError
from netlathe.output.integrity import IncompleteResultError
from netlathe.pipeline.step_types import PARENT_INPUT
from netlathe.references import Scheme, get_scheme, get_upload_id
from netlathe_service.artifacts import layout
from netlathe_service.artifacts.storage import delete_path
from netlathe_service.artifacts.stored_results import verify_stored_sizes
from netlathe_service.errors import NotFound
from netlathe_service.orchestration.backend import Backend
from netlathe_service.store import job_details, job_views, uploads
from netlathe_service.store.inference_requests import InferenceRequest
from netlathe_service.store.keys import ADMIN
from netlathe_service.store.leases import Lease, StepInputs
from netlathe_service.validation.references import get_references
from netlathe_worker.outputs import remove_output
from netlathe_worker.protocol import StepRequest


def stage_request(backend: Backend, lease: Lease, inputs: StepInputs) -> StepRequest:
    """Create the attempt's directories, fetch its inputs, and return the request for the child."""
    settings, storage = backend.settings, backend.storage
    output_directory = storage.get_local_path(lease.output_prefix)
    checkpoint_path = storage.get_local_path(lease.checkpoint_key)
    cache_directory = settings.cache_directory / inputs.owner
    temporary_directory = get_temporary_directory(backend, lease)
    for directory in (
        output_directory,
        checkpoint_path.parent,
        cache_directory,
        temporary_directory,
    ):
        directory.mkdir(parents=True, exist_ok=True)
    delete_path(checkpoint_path)  # after a restore, an unrecorded attempt may have left one
    if inputs.checkpoint_key:
        with suppress(FileNotFoundError):  # training then restarts
            shutil.copyfile(storage.fetch_files(inputs.checkpoint_key), checkpoint_path)
    step = inputs.step
    # Later steps read neither the model nor the dataset, and report the original references.
    references = {}
    if step.kind in ("prepare", "inspect"):
        references = get_references(inputs.spec, is_extension=inputs.parent_job_id is not None)
    local_references = {
        field: _stage_reference(backend, lease, inputs, field) for field in references
    }
    path_aliases = {local_references[field]: reference for field, reference in references.items()}
    staged_paths = [path for path, reference in path_aliases.items() if path != reference]
    input_paths = {name: storage.fetch_files(key) for name, key in inputs.input_keys.items()}
    if inputs.parent_job_id and step.kind == "prepare":
        parent_directory = _stage_parent_result(backend, inputs.parent_job_id, temporary_directory)
        input_paths[PARENT_INPUT] = parent_directory
        staged_paths.append(str(parent_directory))
    allowed_roots = _get_allowed_roots(backend, inputs, staged_paths)
    path_aliases |= {str(temporary_directory): "<temporary>", str(cache_directory): "<cache>"}
    return StepRequest(
        job_id=lease.job,
        spec=inputs.spec.model_copy(update=local_references),
        step=step.kind if isinstance(step, InferenceRequest) else step,
        finished=inputs.finished,
        inputs=input_paths,
        output_directory=output_directory,
        temporary_directory=temporary_directory,
        cache_directory=cache_directory,
        cache_bytes=settings.cache_bytes,
        checkpoint_path=checkpoint_path,
        checkpoint_seconds=settings.checkpoint_seconds,
        oom_retry_count=inputs.oom_retry_count,
        limits=settings.limits.model_copy(update={"allowed_roots": allowed_roots}),
        path_aliases=path_aliases | {str(storage.get_local_path(layout.JOBS_PREFIX)): "<jobs>"},
    )


def get_temporary_directory(backend: Backend, lease: Lease) -> Path:
    """Return a path in the job's mirror directory, which is removed even after a worker crash."""
    return backend.storage.mirror_directory / f"{lease.output_prefix}.tmp"


def _get_allowed_roots(
    backend: Backend, inputs: StepInputs, staged_paths: list[str]
) -> tuple[Path, ...] | None:
    """Return the paths to which the engine must confine its reads, or None for any path."""
    # A prediction reads only the files that the server chose for it.
    if inputs.data_roots is None or inputs.step.kind == "predict":
        return None
    data_roots = inputs.data_roots or backend.settings.data_roots
    local_roots = [root for root in data_roots if get_scheme(root) is not Scheme.S3]
    return tuple(Path(path).resolve() for path in (*local_roots, *staged_paths))


def _stage_reference(backend: Backend, lease: Lease, inputs: StepInputs, field: str) -> str:
    """Return the local path of an upload or S3 reference, or any other reference unchanged."""
    reference: str = getattr(inputs.spec, field)
    try:
        if upload_id := get_upload_id(reference):
            key = layout.get_upload_key(inputs.owner, upload_id)
            backend.storage.fetch_files(key).stat()
            return str(backend.storage.get_local_path(key))
        if get_scheme(reference) is Scheme.S3:
            destination = get_temporary_directory(backend, lease) / field
            remote.download_objects(reference, destination, backend.settings.limits.unpacked_bytes)
            return str(destination)
    except (FileNotFoundError, PermissionError):
        raise InputError(f"{reference} does not exist or may not be read: check it") from None
    return reference


def _stage_parent_result(backend: Backend, parent_job_id: str, temporary_directory: Path) -> Path:
    """Return a local directory with the verified result of the job that is being extended."""
    try:
        prefix = job_details.get_result_prefix(backend.db, ADMIN, parent_job_id)
        verify_stored_sizes(backend.storage, prefix)
    except NotFound:
        raise InputError(
            f"the parent job {parent_job_id} was deleted before this extension copied its "
            "result: submit a new job"
        ) from None
    except IncompleteResultError as error:
        raise InputError(f"cannot extend the parent job {parent_job_id}: {error}") from None
    if not backend.storage.is_remote:
        return backend.storage.get_local_path(prefix)
    # Not into the parent's mirror directory, which `trim_mirror` deletes at any time.
    backend.storage.copy_to_local(prefix, temporary_directory / PARENT_INPUT)
    return temporary_directory / PARENT_INPUT


def delete_attempt_files(backend: Backend, lease: Lease) -> None:
    """Delete a finished step's checkpoints, and the output of its earlier attempts."""
    backend.storage.remove_files(layout.get_checkpoints_prefix(lease.job, lease.step))
    for attempt in range(1, lease.attempt):
        remove_output(backend.storage, layout.get_output_prefix(lease.job, lease.step, attempt))


def delete_intermediate_files(backend: Backend, lease: Lease) -> None:
    """Delete all files of a succeeded job except its result, which `lease` wrote."""
    step_prefix = layout.get_step_prefix(lease.job, lease.step)
    kept_keys = (step_prefix, lease.output_prefix, layout.get_manifest_key(lease.output_prefix))
    for parent in (layout.get_job_prefix(lease.job), step_prefix):
        for name in backend.storage.list_names(parent):
            if f"{parent}/{name}" not in kept_keys:
                backend.storage.remove_files(f"{parent}/{name}")


def trim_mirror(backend: Backend) -> None:
    """Delete this host's copies of ended jobs' files, and of old uploads beyond `cache_bytes`."""
    mirror = backend.storage.mirror_directory
    job_directories = list(mirror.glob(f"{layout.JOBS_PREFIX}/*"))
    active_job_ids = job_views.select_active_ids(
        backend.db, [directory.name for directory in job_directories]
    )
    for directory in job_directories:
        if directory.name not in active_job_ids:
            delete_path(directory)
    upload_paths = [path for path in mirror.glob(f"{layout.UPLOADS_PREFIX}/*/*") if path.is_file()]
    total_bytes = 0
    for path in sorted(upload_paths, key=lambda path: path.stat().st_mtime, reverse=True):
        total_bytes += path.stat().st_size
        if total_bytes > backend.settings.cache_bytes and not uploads.is_in_use(
            backend.db, path.name
        ):
            delete_path(path)
