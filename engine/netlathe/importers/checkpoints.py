"""Load a saved state dict into its architecture. No code in the checkpoint runs."""

import re
import warnings
from collections import OrderedDict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from netlathe.errors import InputError
from netlathe.importers.architecture import ModuleBuilder
from netlathe.model_files import PACK_HINT

# The keys under which trainers store weights. EMA weights come first: trainers evaluate those.
_STATE_DICT_KEYS = (
    *("state_dict_ema", "ema_state_dict", "model_ema", "ema"),
    *("state_dict", "model_state_dict", "model", "net"),
)
_EMA_PREFIX = re.compile(r"(^|[._])(ema|averaged|swa)[._]")
_AUXILIARY_HEAD = re.compile(r"(aux\d|AuxLogits|aux_classifier)\.")
_MAX_REPORTED_MISMATCHES = 3

StateDict = dict[str, Tensor]


def load_checkpoint(path: Path, *builders: ModuleBuilder) -> nn.Module:
    """Return the first variant of an architecture that matches the checkpoint, with its weights."""
    state_dict = read_state_dict(path)
    errors = []
    for build_module in builders:
        try:
            return _build_from_state_dict(state_dict, build_module)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _build_from_state_dict(state_dict: StateDict, build_module: ModuleBuilder) -> nn.Module:
    with torch.device("meta"):
        two_class = build_module(2).state_dict()
        three_class = build_module(3).state_dict()
    # The head's tensors are those whose shape depends on the class count.
    head_keys = [key for key in two_class if two_class[key].shape != three_class[key].shape]
    state_dict = _rename_head_keys(_strip_key_prefix(state_dict, two_class), two_class, head_keys)
    class_count = 2
    for key in head_keys:
        if key in state_dict and state_dict[key].dim():
            # A ratio, because a detector's head has a row for each class and anchor.
            class_count = 2 * len(state_dict[key]) // len(two_class[key])
            break
    module = build_module(class_count)
    _adapt_stem_to_grayscale(module, state_dict)
    return _load_state_dict(module, state_dict)


def load_weights(path: Path, module: nn.Module) -> nn.Module:
    """Load a checkpoint into a module that already has its tensor shapes, and return the module."""
    return _load_state_dict(module, _strip_key_prefix(read_state_dict(path), module.state_dict()))


def read_state_dict(path: Path) -> StateDict:
    """Return the tensors of a safetensors or `torch.save` file, at any depth of nesting."""
    format_error = InputError(f"{path.name!r} is not a checkpoint of plain tensors: {PACK_HINT}")
    try:
        checkpoint = load_file(path) if is_safetensors(path) else _unpickle_checkpoint(path)
    except Exception as error:  # unpickling a file of another format can raise any exception
        raise format_error from error
    while isinstance(checkpoint, Mapping):
        nested_keys = [key for key in _STATE_DICT_KEYS if isinstance(checkpoint.get(key), Mapping)]
        if nested_keys:
            checkpoint = checkpoint[nested_keys[0]]
            continue
        tensors = {
            str(key): value for key, value in checkpoint.items() if isinstance(value, Tensor)
        }
        if not tensors:
            break
        return {key: tensor for key, tensor in tensors.items() if not key.endswith("n_averaged")}
    raise format_error


def is_safetensors(path: Path) -> bool:
    """Return True if the file has a JSON header after its 8-byte length field."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


class _ObjectPlaceholder:
    """Replaces a trainer's settings, paths and NumPy scalars, whose classes are not imported."""

    def __init__(self, *args: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


class _DictPlaceholder:
    """Replaces a dict subclass, whose items may include the state dict."""

    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()


def _unpickle_checkpoint(path: Path) -> Any:
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        global_names = (
            torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zipfile(path) else []
        )
        placeholders = [
            (_DictPlaceholder if name.lower().endswith("dict") else _ObjectPlaceholder, name)
            for name in global_names
        ]
        with torch.serialization.safe_globals([*placeholders]):
            return torch.load(file, "cpu", weights_only=True)


def _strip_key_prefix(state_dict: StateDict, expected_keys: Collection[str]) -> StateDict:
    """Remove the prefix that DataParallel, torch.compile or Lightning added to the keys."""
    first_key = next(iter(expected_keys), "")
    prefixes = [
        key.removesuffix(first_key) for key in state_dict if f".{key}".endswith(f".{first_key}")
    ]

    def rank_prefix(prefix: str) -> tuple[int, bool]:
        match_count = sum(prefix + key in state_dict for key in expected_keys)
        return match_count, bool(_EMA_PREFIX.search(prefix))

    prefix = max(prefixes, key=rank_prefix, default="")
    if _EMA_PREFIX.search(prefix):
        copy_keys = {other + key for other in prefixes if other != prefix for key in expected_keys}
        state_dict = {key: tensor for key, tensor in state_dict.items() if key not in copy_keys}
    state_dict = {key.removeprefix(prefix): tensor for key, tensor in state_dict.items()}
    return {
        key: tensor
        for key, tensor in state_dict.items()
        if key in expected_keys or not _AUXILIARY_HEAD.match(key)
    }


def _rename_head_keys(
    state_dict: StateDict, expected_keys: Collection[str], head_keys: list[str]
) -> StateDict:
    """Match a linear head that was moved into, or out of, a `Sequential` with a dropout."""

    def strip_indices(key: str) -> str:
        return re.sub(r"(\.\d+)+(?=\.\w+$)", "", key)

    unexpected_keys = [key for key in state_dict if key not in expected_keys]
    missing_keys = {strip_indices(key): key for key in head_keys if key not in state_dict}
    if sorted(map(strip_indices, unexpected_keys)) != sorted(missing_keys):
        return state_dict
    new_keys = {key: missing_keys[strip_indices(key)] for key in unexpected_keys}
    return {new_keys.get(key, key): tensor for key, tensor in state_dict.items()}


def _adapt_stem_to_grayscale(module: nn.Module, state_dict: StateDict) -> None:
    """Reduce an RGB convolution to one input channel if the checkpoint's weight has one."""
    for name, conv in module.named_modules():
        if isinstance(conv, nn.Conv2d) and (conv.in_channels, conv.groups) == (3, 1):
            grayscale_weight = conv.weight[:, :1].detach().clone()
            saved_weight = state_dict.get(f"{name}.weight")
            if saved_weight is not None and saved_weight.shape == grayscale_weight.shape:
                conv.in_channels = 1
                conv.weight = nn.Parameter(grayscale_weight)


def _list_mismatches(state_dict: StateDict, expected_state_dict: StateDict) -> list[str]:
    mismatches = [
        f"lacks {key!r}"
        for key in expected_state_dict
        if key not in state_dict and "num_batches_tracked" not in key
    ]
    mismatches += [f"has an extra {key!r}" for key in state_dict if key not in expected_state_dict]
    for key, expected in expected_state_dict.items():
        if key in state_dict and (shape := state_dict[key].shape) != expected.shape:
            mismatches.append(f"has {key!r} as {list(shape)}, not {list(expected.shape)}")
    return mismatches


def _load_state_dict(module: nn.Module, state_dict: StateDict) -> nn.Module:
    expected_state_dict = module.state_dict()
    if mismatches := _list_mismatches(state_dict, expected_state_dict):
        summary = ", ".join(mismatches[:_MAX_REPORTED_MISMATCHES])
        if len(mismatches) > _MAX_REPORTED_MISMATCHES:
            summary += f", and {len(mismatches) - _MAX_REPORTED_MISMATCHES} more"
        raise InputError(
            f"the checkpoint does not match the architecture: it {summary}. "
            f"Check the architecture; if you modified it, {PACK_HINT}"
        )
    module.load_state_dict(expected_state_dict | state_dict)
    return module
