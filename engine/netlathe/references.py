"""The syntax of model and dataset references. Parsing accesses neither files nor the network.

models     timm:NAME, torchvision:NAME, hf:OWNER/NAME[@REVISION]
datasets   sample:NAME, torchvision:NAME, hf:[OWNER/]NAME[/SUBSET][@REVISION]
both       upload:ID, s3://BUCKET[/KEY], or a local path
"""

import re
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from netlathe.errors import InputError


class Scheme(Enum):
    """The kind of location that a reference names. The value is the reference's prefix."""

    TIMM = "timm:"
    TORCHVISION = "torchvision:"
    HUGGING_FACE = "hf:"
    SAMPLE = "sample:"
    UPLOAD = "upload:"
    S3 = "s3://"
    PATH = ""  # last, because every string has this prefix


# The schemes that the engine resolves by name, without a user's files.
HUB_SCHEMES = frozenset({Scheme.TIMM, Scheme.TORCHVISION, Scheme.HUGGING_FACE, Scheme.SAMPLE})


@dataclass(frozen=True)
class Reference:
    """A parsed model or dataset reference."""

    scheme: Scheme
    name: str  # a model or dataset name, OWNER/NAME, an upload ID, BUCKET/KEY, or a path
    subset: str | None = None  # of a Hugging Face dataset
    revision: str | None = None  # of a Hugging Face repository

    def __str__(self) -> str:
        subset = f"/{self.subset}" if self.subset else ""
        revision = f"@{self.revision}" if self.revision else ""
        return f"{self.scheme.value}{self.name}{subset}{revision}"


# No colon: timm resolves "hf-hub:" and "local-dir:" names to locations that a server must not read.
_WORD = r"\w[\w.-]*"
_NAME = f"(?P<name>{_WORD})"
_REVISION = f"(@(?P<revision>{_WORD}))?"

# For each scheme: the pattern of the text after the prefix, and an example of that text.
_Syntax = dict[Scheme, tuple[str, str]]
_FILE_SYNTAX: _Syntax = {
    Scheme.UPLOAD: (r"(?P<name>\w+)", "ID"),
    # fsspec reads `a::b` as a chain of file systems, in which `b` may be any path or URL.
    Scheme.S3: ("(?!.*::)(?P<name>[^/].*)", "bucket/prefix, with no `::` in it"),
    Scheme.PATH: ("(?P<name>.*)", ""),
}
_MODEL_SYNTAX: _Syntax = _FILE_SYNTAX | {
    Scheme.TIMM: (_NAME, "resnet18.a1_in1k"),
    Scheme.TORCHVISION: (_NAME, "resnet18"),
    Scheme.HUGGING_FACE: (f"(?P<name>{_WORD}/{_WORD}){_REVISION}", "microsoft/resnet-50"),
}
_DATASET_SYNTAX: _Syntax = _FILE_SYNTAX | {
    Scheme.SAMPLE: (_NAME, "digits"),
    Scheme.TORCHVISION: (_NAME, "cifar10"),
    Scheme.HUGGING_FACE: (
        f"(?P<name>{_WORD}(/{_WORD})?)(/(?P<subset>{_WORD}))?{_REVISION}",
        "uoft-cs/cifar10",
    ),
}

# The JSON Schema pattern of a field that takes hub models only. It matches every hub model that
# `parse_model_reference` accepts. `/NAME` is optional for every hub, as in stored job specs.
HUB_MODEL_PATTERN = f"^((timm|torchvision):{_WORD}(/{_WORD})?|hf:{_WORD}(/{_WORD})?(@{_WORD})?)$"


def get_scheme(reference: str) -> Scheme:
    """Return the scheme of `reference` by its prefix, without validating the rest."""
    return next(scheme for scheme in Scheme if reference.startswith(scheme.value))


def get_local_path(reference: str) -> Path | None:
    """Return the path that `reference` names, with `~` expanded, or None for another scheme."""
    return Path(reference).expanduser() if get_scheme(reference) is Scheme.PATH else None


def get_upload_id(reference: str) -> str | None:
    """Return the ID in `upload:ID`, or None for another scheme."""
    if get_scheme(reference) is not Scheme.UPLOAD:
        return None
    return reference.removeprefix(Scheme.UPLOAD.value)


def format_upload_reference(upload_id: str) -> str:
    """Return the reference of the upload `upload_id`."""
    return Scheme.UPLOAD.value + upload_id


def parse_model_reference(reference: str) -> Reference:
    """Return the parts of a model reference. Raise InputError if it is malformed."""
    return _parse_reference(reference, "model", _MODEL_SYNTAX, Scheme.TIMM)


def parse_dataset_reference(reference: str) -> Reference:
    """Return the parts of a dataset reference. Raise InputError if it is malformed."""
    return _parse_reference(reference, "dataset", _DATASET_SYNTAX, Scheme.SAMPLE)


def _parse_reference(
    reference: str, kind: str, syntax: _Syntax, example_scheme: Scheme
) -> Reference:
    scheme = get_scheme(reference)
    if scheme in syntax:
        pattern, _ = syntax[scheme]
        if match := re.fullmatch(pattern, reference.removeprefix(scheme.value), re.DOTALL):
            return Reference(scheme, **match.groupdict())
        example_scheme = scheme
    _, example = syntax[example_scheme]
    raise InputError(
        f"{reference!r} is not a valid {kind} reference: "
        f"use one like {example_scheme.value}{example}"
    )
