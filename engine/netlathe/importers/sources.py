"""Load a source model from its reference, with its labels, task and preprocessing."""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import BadZipFile, ZipFile

import torch
from torch import nn

from netlathe.archives import extract_archive, is_archive
from netlathe.confinement import check_tree_allowed
from netlathe.data.preprocessing import Preprocessing
from netlathe.errors import InputError
from netlathe.export.bundle import Bundle, read_bundle
from netlathe.graph.capture import summarize_error
from netlathe.graph.network import Network
from netlathe.graph.summary import check_parameter_count, count_params
from netlathe.importers.architecture import Architecture, parse_preprocessing
from netlathe.importers.checkpoints import is_safetensors, load_checkpoint, read_state_dict
from netlathe.importers.hubs import find_architecture
from netlathe.importers.onnx_files import read_onnx
from netlathe.importers.repositories import CONFIG_FILENAME, resolve_repository_model
from netlathe.importers.torchvision_ssd import capture_ssd, is_ssd
from netlathe.model_files import GRAPH_FILENAME, ONNX_FILENAME, PACK_HINT
from netlathe.references import Scheme, get_scheme
from netlathe.remote import download_objects
from netlathe.spec import Limits, PreprocessingChanges

_HUB_SYNTAX = "timm:NAME, torchvision:NAME or hf:OWNER/NAME"
_MODEL_HINT = (
    f"pass {_HUB_SYNTAX}; an ONNX file; a checkpoint with its arch; "
    "or the directory of a bundle, a timm model or a transformers model"
)


@dataclass(frozen=True)
class Source:
    """The user's model as a module, with the metadata that its files provide."""

    module: nn.Module
    preprocessing: Preprocessing
    labels: list[str] | None = None  # in output order; None if the source states none
    task: str = "classification"
    # The model.onnx of a result. In int8, or with class thresholds, it differs from `module`.
    exported_onnx: bytes | None = None


def list_assumed_settings(
    source: Source, changes: PreprocessingChanges, has_image_size: bool
) -> list[str]:
    """Return the preprocessing settings that neither the source nor the user states."""
    stated = source.preprocessing.model_fields_set | set(changes.model_dump(exclude_none=True))
    if has_image_size:
        stated.add("input_size")
    return [name for name in source.preprocessing.get_transform_arguments() if name not in stated]


def compute_network_digest(network: Network) -> str:
    """Return the SHA-256 of the network's graph and weights, for use in cache keys."""
    hasher = hashlib.sha256(ascii((network.nodes, network.layers)).encode())
    for tensor in network.state_dict().values():
        hasher.update(tensor.cpu().flatten().view(torch.uint8).numpy())
    return hasher.hexdigest()


def create_source_from_module(module: nn.Module) -> Source:
    """Return `module` as a source, with the metadata of its `pretrained_cfg` if it has one."""
    config = getattr(module, "pretrained_cfg", None) or {}
    labels = config.get("label_names")
    if is_ssd(module):
        return Source(*capture_ssd(module), labels, "detection")
    return Source(module, parse_preprocessing(config), labels, config.get("task", Source.task))


def create_source_from_bundle(bundle: Bundle, onnx_content: bytes | None = None) -> Source:
    """Return `bundle` as a source. `onnx_content` is the same model's exported file."""
    labels = bundle.labels or None
    exported_onnx = onnx_content if labels else None
    stated = bundle.preprocessing.model_fields_set - set(bundle.assumed)
    preprocessing = Preprocessing.model_construct(stated, **bundle.preprocessing.model_dump())
    return Source(bundle.network, preprocessing, labels, bundle.task, exported_onnx)


def load_source(reference: str, arch: str | None, limits: Limits) -> Source:
    """Return the model that `reference` names. `arch` is the architecture of a checkpoint."""
    if architecture := find_architecture(reference):
        _reject_arch(arch, reference)
        return _load_pretrained_source(architecture, reference, limits)
    if get_scheme(reference) is Scheme.S3:
        with TemporaryDirectory() as temporary_directory:
            local_path = Path(temporary_directory, "model")
            download_objects(reference, local_path, limits.unpacked_bytes)
            # The temporary copy is outside the allowed roots.
            unconfined_limits = limits.model_copy(update={"allowed_roots": None})
            return load_source(str(local_path), arch, unconfined_limits)
    path = Path(reference).expanduser()
    check_tree_allowed(path, limits.allowed_roots)
    if not path.exists():
        raise InputError(f"the model {reference!r} does not exist: {_MODEL_HINT}")
    if path.is_file() and is_onnx(path):
        _reject_arch(arch, path.name)
        content = path.read_bytes()
        return create_source_from_bundle(read_onnx(content, limits.model_params), content)
    if path.is_dir() or (is_archive(path) and not list_torch_records(path)):
        _reject_arch(arch, path.name)
        return _load_directory_source(path, limits)
    if arch is None:
        raise _make_missing_arch_error(path)
    return _load_checkpoint_source(path, arch, limits)


def list_torch_records(path: Path) -> set[str]:
    """Return the member names that identify a zip file as one of PyTorch's formats."""
    names = set()
    with suppress(BadZipFile), ZipFile(path) as archive:
        names = {name.partition("/")[2] for name in archive.namelist()}
    return names & {"data.pkl", "constants.pkl", "archive_format"}


def is_onnx(path: Path) -> bool:
    """Return True if the file starts with ONNX's `ir_version` field. Uploads have no suffix."""
    with path.open("rb") as file:
        return file.read(1) == b"\x08" and not is_safetensors(path)


def _reject_arch(arch: str | None, model_name: str) -> None:
    if arch:
        raise InputError(
            f"arch={arch!r} applies only to a checkpoint file, and {model_name} is not one: "
            "omit arch"
        )


def _make_missing_arch_error(path: Path) -> InputError:
    try:
        read_state_dict(path)
    except InputError:
        return InputError(f"{path.name!r} is not a model by itself: {_MODEL_HINT}. Or {PACK_HINT}")
    return InputError(
        f"{path.name!r} contains only weights: set arch to {_HUB_SYNTAX}. Or {PACK_HINT}"
    )


@contextmanager
def _guard_model_loading(architecture: Architecture, name: str, limits: Limits) -> Iterator[None]:
    """Check the parameter limit before allocating, and convert exceptions to InputError."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about initial weights, which are replaced
            with torch.device("meta"):
                parameter_count = count_params(architecture.build_untrained(2))
            check_parameter_count(parameter_count, limits.model_params)
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the libraries and hub clients have no common base class
        raise InputError(
            f"cannot load {name} ({summarize_error(error)}): check the connection to its hub, or "
            "pass its weights as a checkpoint with arch"
        ) from error


def _create_source(module: nn.Module, preprocessing: Preprocessing) -> Source:
    return create_source_from_module(module) if is_ssd(module) else Source(module, preprocessing)


def _load_pretrained_source(architecture: Architecture, name: str, limits: Limits) -> Source:
    with _guard_model_loading(architecture, name, limits):
        source = _create_source(architecture.load_pretrained(), architecture.preprocessing)
    return replace(source, labels=architecture.labels, task=architecture.task)


def _load_checkpoint_source(path: Path, arch: str, limits: Limits) -> Source:
    architecture = find_architecture(arch)
    if architecture is None:
        raise InputError(f"arch={arch!r} is not an architecture: set it to {_HUB_SYNTAX}")
    # A checkpoint stores no preprocessing, so the architecture's settings count as assumed.
    preprocessing = Preprocessing.model_construct(set(), **architecture.preprocessing.model_dump())
    with _guard_model_loading(architecture, arch, limits):
        module = load_checkpoint(path, architecture.build_untrained, *architecture.variants)
        return _create_source(module, preprocessing)


def _load_directory_source(path: Path, limits: Limits) -> Source:
    """Load a bundle, a timm model or a transformers model from a directory or an archive."""
    name = repr(path.name)
    with TemporaryDirectory() as temporary_directory:
        if path.is_dir():
            directory = path
        else:
            directory = Path(temporary_directory)
            extract_archive(path, directory, limits)
        directory = _find_model_directory(directory, name)
        if (directory / GRAPH_FILENAME).is_file():
            content = (
                (directory / ONNX_FILENAME).read_bytes()
                if (directory / ONNX_FILENAME).is_file()
                else None
            )
            return create_source_from_bundle(read_bundle(directory, limits.model_params), content)
        paths = {entry.name: entry for entry in directory.iterdir() if entry.is_file()}
        return _load_pretrained_source(resolve_repository_model(name, paths.get), name, limits)


def _find_model_directory(directory: Path, name: str) -> Path:
    """Descend through single subdirectories until one contains a model."""
    while not _contains_model(directory):
        subdirectories = [
            entry for entry in directory.iterdir() if entry.is_dir() and entry.name[0] not in "._"
        ]
        if len(subdirectories) != 1 or subdirectories[0].is_symlink():
            contents = "several models" if any(map(_contains_model, subdirectories)) else "no model"
            raise InputError(f"{name} contains {contents}: {_MODEL_HINT}")
        [directory] = subdirectories
    return directory


def _contains_model(directory: Path) -> bool:
    return (directory / GRAPH_FILENAME).is_file() or (directory / CONFIG_FILENAME).is_file()
