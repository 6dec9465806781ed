"""The exceptions that netlathe raises. Each message names the cause and the fix."""

from pydantic import ValidationError


class NetlatheError(Exception):
    """The base class of netlathe's exceptions."""


class InputError(NetlatheError):
    """The job spec, its model or its dataset is invalid. A retry fails in the same way."""


class CandidateError(NetlatheError):
    """One model is unusable: its training diverged, or its export computes different outputs."""


class Interrupted(NetlatheError):
    """The step received a stop request, and has saved its checkpoint."""


def format_validation_error(error: ValidationError) -> str:
    """Return one line that names each invalid field and the reason."""
    messages = []
    for detail in error.errors():
        field_path = ".".join(map(str, detail["loc"]))
        message = detail["msg"].removeprefix("Value error, ")
        if detail["type"] != "value_error" and isinstance(detail["input"], str | int | float):
            message += f", not {detail['input']!r:.60}"
        messages.append(f"{field_path}: {message}" if field_path else message)
    return "; ".join(messages)
