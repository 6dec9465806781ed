"""Which models and datasets a job may reference over HTTP: never an arbitrary path or URL."""

from collections.abc import Sequence
from pathlib import Path

from netlathe.data.files import is_data_yaml, is_manifest
from netlathe.errors import InputError
from netlathe.references import (
    HUB_SCHEMES,
    Scheme,
    get_scheme,
    parse_dataset_reference,
    parse_model_reference,
)
from netlathe.spec import JobSpec
from netlathe_service.errors import BadField

DATASET_FIELDS = ("dataset", "holdout_dataset")
REFERENCE_FIELDS = ("model", *DATASET_FIELDS)


def get_references(spec: JobSpec, is_extension: bool = False) -> dict[str, str]:
    """Return the references that the job reads, by field name.

    An extension reads its models from its parent's result, not from `spec.model`.
    """
    fields = DATASET_FIELDS if is_extension else REFERENCE_FIELDS
    return {field: getattr(spec, field) for field in fields if getattr(spec, field)}


def is_hub_reference(reference: str) -> bool:
    """Return True if `reference` names a model or dataset that the engine downloads itself."""
    return get_scheme(reference) in HUB_SCHEMES


def _is_under_root(reference: str, root: str) -> bool:
    if get_scheme(root) is Scheme.S3:
        has_prefix = f"{reference}/".startswith(root.rstrip("/") + "/")
        return has_prefix and ".." not in reference.split("/")
    path = Path(reference)
    if not path.is_absolute() or not path.resolve().is_relative_to(Path(root).resolve()):
        return False
    if is_manifest(path) or is_data_yaml(path):  # these also expose the images of their directory
        return _is_under_root(str(path.parent), root)
    return True


def _validate_reference(field: str, reference: str, data_roots: Sequence[str]) -> None:
    is_dataset = field in DATASET_FIELDS
    if field == "arch" and not is_hub_reference(reference):
        raise InputError(f"{reference!r} is not a name like timm:resnet18")
    if is_hub_reference(reference) or get_scheme(reference) is Scheme.UPLOAD:
        parse_reference = parse_dataset_reference if is_dataset else parse_model_reference
        parse_reference(reference)
    elif not any(_is_under_root(reference, root) for root in data_roots):
        example = "sample:digits" if is_dataset else "timm:resnet18.a1_in1k"
        raise InputError(
            f"{reference!r} is not a name like {example}, an upload:ID, or under one of the "
            "server's NETLATHE_DATA_ROOTS: check the spelling, or upload the file"
        )


def validate_references(
    spec: JobSpec, data_roots: Sequence[str], field_prefix: str = "", is_extension: bool = False
) -> None:
    """Raise `BadField` unless each reference is a hub name, an upload, or under `data_roots`."""
    references = get_references(spec, is_extension)
    if spec.arch and not is_extension:
        references = {"arch": spec.arch} | references
    for field, reference in references.items():
        try:
            _validate_reference(field, reference, data_roots)
        except InputError as error:
            raise BadField(field_prefix + field, str(error)) from None
