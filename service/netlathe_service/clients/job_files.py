"""Job and batch files, in YAML or JSON. Paths are relative to the file's directory."""

import json
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import Field
from ruamel.yaml import YAMLError

from netlathe.errors import InputError
from netlathe.plan import StrictModel
from netlathe.references import get_local_path
from netlathe.yaml_io import load_yaml
from netlathe_service.clients.base import validate_request
from netlathe_service.validation.field_parsing import unflatten_fields
from netlathe_service.validation.references import REFERENCE_FIELDS

MAX_GRID_JOBS = 100_000
Fields = dict[str, Any]


class Grid(StrictModel):
    """The axes whose Cartesian product gives a batch's jobs."""

    models: list[str] = Field(min_length=1)
    datasets: list[str] = Field(min_length=1)
    settings: list[Fields] = Field([{}], min_length=1)


class BatchFile(StrictModel):
    """The schema of a batch file."""

    name: str | None = None
    defaults: Fields = Field({})
    jobs: list[Fields] = Field([])
    grid: Grid | None = None


def merge_fields(base: Fields, overrides: Fields) -> Fields:
    """Merge recursively, so that overriding `budget.minutes` keeps `budget.candidates`."""
    merged_sections = {
        name: merge_fields(base[name], value)
        for name, value in overrides.items()
        if isinstance(value, dict) and isinstance(base.get(name), dict)
    }
    return base | overrides | merged_sections


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> Fields:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{name!r} is given twice in one mapping; keep one")
    return dict(pairs)


def _load_file(path: Path) -> Any:
    try:
        content = path.read_bytes()
        if path.suffix.lower() == ".json":
            return json.loads(content, object_pairs_hook=_reject_duplicate_keys)
        return load_yaml(content)
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}): check the path") from None
    except (ValueError, RecursionError, YAMLError) as error:
        cause = " ".join(str(error).replace('in "<byte string>",', "at").split())
        if "\xa0".encode() in content:
            cause += " (the file contains a no-break space: replace it with a plain space)"
        raise InputError(f"{path} is not valid YAML or JSON in UTF-8: {cause}") from None


def _parse_option_values(job: Fields) -> Fields:
    """Read `image_size: 48x96` and `disturb_label: off` as the command-line options are read."""
    values = {"image_size": job.get("image_size")}
    if isinstance(training := job.get("training"), dict):
        values["training.disturb_label"] = training.get("disturb_label")
    return merge_fields(job, unflatten_fields(values))


def _resolve_relative_paths(job: Fields, directory: Path) -> Fields:
    job = _parse_option_values(job)
    target = job.get("target")
    if isinstance(target, dict) and isinstance(target.get("costs"), str):
        from netlathe.latency.device import read_cost_table

        costs = read_cost_table(directory / Path(target["costs"]).expanduser())
        job = merge_fields(job, {"target": {"costs": costs.model_dump(mode="json")}})
    for name in REFERENCE_FIELDS:
        if isinstance(job.get(name), str) and (path := get_local_path(job[name])):
            job[name] = str(directory / path)
    return job


def read_job(path: Path) -> Fields:
    """Return the fields of a job file."""
    job = _load_file(path)
    if not isinstance(job, dict):
        raise InputError(f"{path} must contain one job's fields, such as `budget: {{minutes: 5}}`")
    return _resolve_relative_paths({str(name): value for name, value in job.items()}, path.parent)


def read_batch(path: Path) -> tuple[str, list[Fields]]:
    """Return the batch's name and its jobs."""
    content = _load_file(path)
    batch = validate_request(
        BatchFile, content if isinstance(content, dict) else {"jobs": content or []}
    )
    jobs = list(batch.jobs)
    if grid := batch.grid:
        job_count = len(grid.models) * len(grid.datasets) * len(grid.settings)
        if job_count > MAX_GRID_JOBS:
            raise InputError(f"the grid in {path} has {job_count:,} jobs: split it")
        for model, dataset, settings in product(grid.models, grid.datasets, grid.settings):
            jobs.append({"model": model, "dataset": dataset} | settings)
    if not jobs:
        raise InputError(f"{path} contains no jobs: give a list of them, `jobs` or `grid`")
    jobs = [_resolve_relative_paths(merge_fields(batch.defaults, job), path.parent) for job in jobs]
    return batch.name or path.stem, jobs
