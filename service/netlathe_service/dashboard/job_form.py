"""The new-job and extension forms: their values, their validation, and equivalent commands.

Each input is named by its field's dotted path in the job, such as `budget.minutes`.
"""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from netlathe.spec import Goal, JobSpec
from netlathe_service.errors import BadField
from netlathe_service.schemas import JobRequest
from netlathe_service.validation import references
from netlathe_service.validation.field_parsing import (
    CLASS_MINIMUM_FIELDS,
    format_field,
    get_option_name,
    unflatten_fields,
)

MINIMIZE = "goal.minimize"
MAXIMIZE = "goal.maximize"
MAX_DROP = "goal.max_accuracy_drop"
MINUTES = "budget.minutes"
OPERATIONS = "operations"
HOLDOUT = "holdout_dataset"
NO_OVERLAP = "assume_no_train_overlap"
EXTENSION_FIELDS = (
    *(MINIMIZE, MAX_DROP, MAXIMIZE, "goal.max_latency_ms", "goal.max_params", "goal.max_macs"),
    *(*CLASS_MINIMUM_FIELDS, MINUTES, "budget.candidates"),
)
# The fields that are options of `netlathe refine`.
OPTION_FIELDS = (
    *(HOLDOUT, NO_OVERLAP, "name", "arch", *EXTENSION_FIELDS),
    *("target.runtime", "target.threads", "target.batch"),
    *("image_size", "preprocessing.mean", "preprocessing.std", "task", "metric", "group_by"),
    *("ignore_index", "strategy", OPERATIONS, "fence", "compare_with", "training.stretch_split"),
    *("training.volterra", "training.disturb_label", "training.augmentation"),
    *("training.max_epochs", "seed", "device", "priority"),
)
FIELDS = ("model", "dataset", *OPTION_FIELDS)
DEMO_JOB: dict[str, Any] = JobRequest.model_json_schema()["examples"][0] | {"name": "Demo: digits"}

FormData = Mapping[str, Sequence[str]]


@dataclass
class ParsedForm:
    """The API request body that a form describes, or else its error messages by field."""

    body: dict[str, Any] | None = None
    errors: dict[str, str] = field(default_factory=dict)


def _get_field_info(path: str) -> FieldInfo:
    schema: Any = JobRequest
    for name in path.split("."):
        info = schema.model_fields[name]
        schema = next(iter(get_args(info.annotation)), info.annotation)  # unwraps `Goal | None`
    return info


def get_default(path: str) -> Any:
    """Return a field's default value."""
    return _get_field_info(path).default


def _list_literals(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if annotation is bool:
        return ["on", "off"]
    return [value for argument in get_args(annotation) for value in _list_literals(argument)]


def list_choices(path: str) -> list[str]:
    """Return the literal values that a field allows."""
    return _list_literals(_get_field_info(path).annotation)


def _get_value(job: Mapping[str, Any], path: str) -> Any:
    section_name, _, name = path.rpartition(".")
    section = (job.get(section_name) or {}) if section_name else job
    return section.get(name)


def list_unsupported_fields(job: Mapping[str, Any]) -> list[str]:
    """Return the paths of the job's fields for which the form has no input."""
    paths = []
    for name, value in job.items():
        paths += [f"{name}.{key}" for key in value] if isinstance(value, dict) else [name]
    return [path for path in paths if path not in FIELDS]


def format_form_values(job: Mapping[str, Any]) -> dict[str, str]:
    """Return the text of each input that the job's fields prefill."""
    values = {path: value for path in FIELDS if (value := _get_value(job, path)) is not None}
    if MAXIMIZE in values:
        values.pop(MINIMIZE, None)
    values[MAX_DROP] = f"{values.get(MAX_DROP, get_default(MAX_DROP)) * 100:.10g}"
    return {path: format_field(path, value) for path, value in values.items()}


def _parse_points(text: str) -> float | None:
    """Return percentage points as a fraction, or None unless they are in [0, 100)."""
    try:
        points = Decimal(text)  # in floating point, 0.7 / 100 is 0.006999999999999999
        return float(points / 100) if 0 <= points < 100 else None
    except InvalidOperation:
        return None


def _read_values(form: FormData, paths: Sequence[str], errors: dict[str, str]) -> dict[str, Any]:
    """Return the raw value of each path, None for an empty input. Add errors to `errors`."""
    values: dict[str, Any] = {path: "".join(form.get(path, ())).strip() or None for path in paths}
    if values[MINIMIZE] in list_choices(MAXIMIZE):  # one <select> has the choices of both fields
        values |= {MAXIMIZE: values[MINIMIZE], MINIMIZE: None, MAX_DROP: None}
    if values[MAX_DROP]:
        values[MAX_DROP] = _parse_points(values[MAX_DROP])
        if values[MAX_DROP] is None:
            errors[MAX_DROP] = "give the allowed drop in points: at least 0, and under 100"
    return values


def _validate_values(values: Mapping[str, Any], errors: dict[str, str]) -> JobRequest | None:
    """Return the job that `values` describe, or None after adding its errors to `errors`."""
    try:
        return JobRequest.model_validate(unflatten_fields(values))
    except ValidationError as error:
        # A union reports one error per member. A type mismatch is the least informative.
        for detail in sorted(error.errors(), key=lambda detail: detail["type"].endswith("_type")):
            location = ".".join(map(str, detail["loc"]))
            path = next((path for path in FIELDS if f"{location}.".startswith(f"{path}.")), "job")
            errors.setdefault(path, detail["msg"].removeprefix("Value error, "))
    except BadField as error:
        errors[error.field] = error.message
    return None


def parse_job_form(form: FormData, data_roots: Sequence[str]) -> ParsedForm:
    """Return the job that the new-job form describes. An empty input keeps its default."""
    errors: dict[str, str] = {}
    values = _read_values(form, FIELDS, errors)
    operations = list(form.get(OPERATIONS, ()))
    values[OPERATIONS] = None if operations == list(get_default(OPERATIONS)) else operations
    if not operations:
        errors[OPERATIONS] = "allow at least one operation"
    for path in ("model", "dataset"):
        if not values[path]:
            errors[path] = f"select a {path}, or upload one"
    if values[HOLDOUT] and values[NO_OVERLAP]:
        errors[NO_OVERLAP] = "clear this checkbox or the holdout dataset: they exclude each other"
        values[NO_OVERLAP] = None

    if request := _validate_values(values, errors):
        try:
            references.validate_references(request, data_roots)
        except BadField as error:
            errors[error.field] = error.message
    if errors or not request:
        return ParsedForm(errors=errors)
    return ParsedForm(request.model_dump(mode="json", exclude_unset=True))


def parse_extension_form(form: FormData, parent_spec: JobSpec) -> ParsedForm:
    """Return the extension request that the form describes. An empty goal input clears a limit."""
    errors: dict[str, str] = {}
    values = _read_values(form, EXTENSION_FIELDS, errors)
    if not values[MINUTES]:
        errors[MINUTES] = "give the additional minutes"
    inputs = {"model": parent_spec.model, "dataset": parent_spec.dataset}
    job = _validate_values(values | inputs, errors)
    if errors or not job:
        return ParsedForm(errors=errors)
    body: dict[str, Any] = {"minutes": job.budget.minutes, "candidates": job.budget.candidates}
    goal = job.goal or Goal()
    if goal != (parent_spec.goal or Goal()):
        body["goal"] = goal.model_dump(mode="json")
    return ParsedForm(body)


def build_commands(job: Mapping[str, Any], server_url: str) -> dict[str, str]:
    """Return the `netlathe refine` and `curl` commands for the job, quoted for a POSIX shell."""
    cli_lines = [shlex.join(["netlathe", "refine", job["model"], job["dataset"]])]
    for path in OPTION_FIELDS:
        option, value = get_option_name(path), _get_value(job, path)
        if path == NO_OVERLAP:  # a flag, which takes no value
            cli_lines += [option] if value else []
        elif value is not None:
            text = format_field(path, value)
            arguments = text.splitlines() if path in CLASS_MINIMUM_FIELDS else [text]
            cli_lines += [shlex.join([option, argument]) for argument in arguments]
    cli_lines.append(shlex.join(["--server", server_url]))
    curl_lines = [
        shlex.join(["curl", f"{server_url}/api/v1/jobs"]),
        '-H "Authorization: Bearer $NETLATHE_API_KEY"',
        "-H 'Content-Type: application/json'",
        shlex.join(["-d", json.dumps(job, ensure_ascii=False)]),
    ]
    return {"cli": " \\\n  ".join(cli_lines), "curl": " \\\n  ".join(curl_lines)}
