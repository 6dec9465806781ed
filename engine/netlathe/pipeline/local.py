"""Run a whole job in this process."""

import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from pydantic import ValidationError
from torch import nn

from netlathe.context import Event, StepContext
from netlathe.errors import InputError, NetlatheError, format_validation_error
from netlathe.home import get_home_directory
from netlathe.output.directory import check_output_directory, create_output_directory, stage_result
from netlathe.output.layout import REPORT_JSON, read_report_file
from netlathe.output.manifest import write_result_manifest
from netlathe.pipeline.artifacts import ArtifactStore
from netlathe.pipeline.runner import run_step, warm_up
from netlathe.pipeline.scheduler import get_remaining_seconds, schedule_next_steps
from netlathe.pipeline.step_types import PARENT_INPUT
from netlathe.report import Report
from netlathe.search.state import SearchState
from netlathe.spec import Goal, JobSpec

PathLike = str | os.PathLike[str]


def refine(
    model: PathLike | nn.Module,
    dataset: PathLike,
    *,
    out: PathLike,
    on_event: Callable[[Event], None] = lambda event: None,
    **job_fields: Any,
) -> Report:
    """Refine a model for a dataset, write the result to the directory `out`, and return its report.

    An earlier result in `out` is replaced. If that would change an input or a file of the user's,
    `InputError` is raised before the job runs. A module is not modified, and is assumed to expect
    ImageNet's normalization unless it has timm's `pretrained_cfg`.
    """
    if isinstance(holdout_dataset := job_fields.get("holdout_dataset"), os.PathLike):
        job_fields["holdout_dataset"] = os.fspath(holdout_dataset)
    module = model if isinstance(model, nn.Module) else None
    name = f"module:{type(model).__name__}" if isinstance(model, nn.Module) else os.fspath(model)
    try:
        spec = JobSpec(model=name, dataset=os.fspath(dataset), **job_fields)
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from None
    return _run_job(spec, Path(out), on_event, module)


def extend(
    result: PathLike,
    *,
    minutes: float,
    out: PathLike,
    goal: Goal | Mapping[str, Any] | None = None,
    candidates: int | None = None,
    on_event: Callable[[Event], None] = lambda event: None,
) -> Report:
    """Continue the search whose result directory is `result` for `minutes` more.

    The new result in `out` has the earlier models too. `goal` replaces the earlier job's.
    """
    parent_report = read_report_file(Path(result, REPORT_JSON))
    if parent_report is None:
        raise InputError(f"result={os.fspath(result)!r} has no {REPORT_JSON}: give a job's `out`")
    try:
        new_goal = None if goal is None else Goal.model_validate(goal)
        spec = parent_report.spec.extend(minutes, new_goal, candidates)
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from None
    return _run_job(spec, Path(out), on_event, parent_directory=Path(result))


def run_steps(
    spec: JobSpec, directory: Path, context: StepContext, parent_directory: Path | None = None
) -> SearchState:
    """Run all of a job's steps, each into its own subdirectory of `directory`."""
    state = SearchState(is_extension=parent_directory is not None)
    step_directories = {PARENT_INPUT: parent_directory} if parent_directory else {}
    while steps := schedule_next_steps(spec, state, get_remaining_seconds(spec, state)):
        step = steps[0]
        inputs = {name: step_directories[name] for name in step.needs}
        step_directories[step.name] = directory / step.name
        step_directories[step.name].mkdir()
        artifacts = ArtifactStore(inputs, step_directories[step.name])
        run_step(spec, state, step, artifacts, context).update_state(state)
    return state


def _run_job(
    spec: JobSpec,
    output_directory: Path,
    on_event: Callable[[Event], None],
    module: nn.Module | None = None,
    parent_directory: Path | None = None,
) -> Report:
    references = parent_directory or spec.model, spec.dataset, spec.holdout_dataset
    input_paths = [Path(reference).expanduser() for reference in references if reference]
    check_output_directory(output_directory, spec, input_paths)
    create_output_directory(output_directory)
    warm_up()
    home = get_home_directory() / "library"
    home.mkdir(parents=True, exist_ok=True)
    context = StepContext(cache_directory=home / "cache", emit=on_event, module=module)
    with TemporaryDirectory(dir=home, ignore_cleanup_errors=True) as directory:
        run_steps(spec, Path(directory), context, parent_directory)
        _write_result(Path(directory, "finalise"), output_directory, input_paths, home)
    return Report.model_validate_json((output_directory / REPORT_JSON).read_bytes())


def _write_result(
    source: Path, output_directory: Path, input_paths: list[Path], home: Path
) -> None:
    """Copy the result to `output_directory`. If that fails, keep it under `home` and raise."""
    # Copies, not hard links: the user may change these files, and the cache shares some of them.
    try:
        with stage_result(output_directory, input_paths) as staging_directory:
            shutil.copytree(source, staging_directory)
    except (InputError, OSError) as error:
        recovery_directory = Path(mkdtemp(dir=home, prefix="result-"))
        shutil.copytree(source, recovery_directory, dirs_exist_ok=True)
        write_result_manifest(recovery_directory)
        error_type = InputError if isinstance(error, InputError) else NetlatheError
        raise error_type(f"{error} The job's result is in {recovery_directory}") from error
