"""Bundles: a model serialized as `model.json` and `model.safetensors`. Loading runs no code."""

import math
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load as load_tensors
from safetensors.torch import save as save_tensors

from netlathe.data.preprocessing import Preprocessing
from netlathe.errors import InputError, format_validation_error
from netlathe.graph.layers import build_layer, describe_layer
from netlathe.graph.network import INPUT, LAYER, Network, Node, Ref
from netlathe.graph.summary import check_parameter_count
from netlathe.model_files import GRAPH_FILENAME, WEIGHTS_FILENAME

# Version 2 adds `assumed`, `preprocessing.intensity_range` and the layer kind "conv_transpose".
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Bundle:
    """A network with the labels, preprocessing and task that are required to use it."""

    network: Network
    labels: list[str]
    preprocessing: Preprocessing
    task: str = "classification"
    assumed: tuple[str, ...] = ()  # the fields of `preprocessing` that the source did not state


class _StoredNode(BaseModel):
    name: str
    op: str
    args: dict[str, Any]
    kind: str | None = None  # the layer type; None for an operator without weights
    settings: dict[str, Any] = {}


class _StoredVersion(BaseModel):
    format_version: int


class _StoredBundle(_StoredVersion):
    labels: list[str]
    preprocessing: Preprocessing
    task: str = "classification"
    assumed: tuple[str, ...] = ()
    nodes: list[_StoredNode]  # in topological order
    outputs: list[str]


def save_bundle(bundle: Bundle, directory: Path) -> None:
    """Write `model.json` and `model.safetensors` into `directory`, which is created if missing."""
    network = bundle.network
    nodes = []
    for name, node in network.nodes.items():
        kind, settings = (
            describe_layer(network.layers_by_name[name]) if node.op == LAYER else (None, {})
        )
        args = {key: _encode_argument(value) for key, value in node.args.items()}
        nodes.append(_StoredNode(name=name, op=node.op, args=args, kind=kind, settings=settings))
    stored = _StoredBundle(
        format_version=FORMAT_VERSION,
        labels=bundle.labels,
        preprocessing=bundle.preprocessing,
        task=bundle.task,
        assumed=bundle.assumed,
        nodes=nodes,
        outputs=network.outputs,
    )
    tensors = {key: value.cpu().contiguous() for key, value in network.layers.state_dict().items()}
    directory.mkdir(parents=True, exist_ok=True)
    (directory / GRAPH_FILENAME).write_text(stored.model_dump_json(indent=1), encoding="utf-8")
    (directory / WEIGHTS_FILENAME).write_bytes(save_tensors(tensors))


def read_bundle(directory: Path, max_params: float = math.inf) -> Bundle:
    """Return the bundle in `directory`. Raise InputError if it is invalid or over `max_params`."""
    try:
        text = (directory / GRAPH_FILENAME).read_text(encoding="utf-8-sig")
        version = _StoredVersion.model_validate_json(text).format_version
        if version > FORMAT_VERSION:
            raise InputError(
                f"the bundle has format_version={version}, and the latest supported version is "
                f"{FORMAT_VERSION}: upgrade netlathe"
            )
        stored = _StoredBundle.model_validate_json(text)
        with torch.device("meta"):
            parameter_count = sum(tensor.numel() for tensor in _build_network(stored).parameters())
        check_parameter_count(parameter_count, max_params)
        network = _build_network(stored)
        network.layers.load_state_dict(load_tensors((directory / WEIGHTS_FILENAME).read_bytes()))
        network.tensor_specs  # noqa: B018  (validates the graph with one forward pass)
    except (
        FileNotFoundError,
        NotADirectoryError,
        SafetensorError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        cause = format_validation_error(error) if isinstance(error, ValidationError) else error
        raise InputError(
            f"{directory.name!r} is not a valid bundle ({cause}): pass a directory that contains "
            f"the {GRAPH_FILENAME} and {WEIGHTS_FILENAME} that netlathe wrote"
        ) from error
    return Bundle(network.eval(), stored.labels, stored.preprocessing, stored.task, stored.assumed)


def load(path: str | PathLike[str]) -> Network:
    """Return the bundle in the directory `path` as a trainable module, in eval mode.

    As on a timm model, its `pretrained_cfg` holds its preprocessing, `label_names` and `task`.
    """
    bundle = read_bundle(Path(path))
    config: Any = bundle.preprocessing.model_dump()
    config |= {"label_names": bundle.labels, "task": bundle.task}
    bundle.network.pretrained_cfg = config
    return bundle.network


def _build_network(stored: _StoredBundle) -> Network:
    nodes: dict[str, Node] = {}
    for entry in stored.nodes:
        args = {key: _decode_argument(value) for key, value in entry.args.items()}
        node = Node(entry.name, entry.op, args)
        if node.name in nodes or any(name != INPUT and name not in nodes for name in node.inputs):
            raise ValueError(f"node {node.name!r} is duplicated or not in topological order")
        nodes[node.name] = node
    layers = {
        node.name: build_layer(node.kind, node.settings) for node in stored.nodes if node.kind
    }
    return Network(nodes.values(), layers, stored.outputs, stored.preprocessing.input_size)


def _encode_argument(value: Any) -> Any:
    if isinstance(value, list):
        return [_encode_argument(item) for item in value]
    if isinstance(value, Ref):
        return {"node": value.name}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return value


def _decode_argument(value: Any) -> Any:
    match value:
        case list():
            return [_decode_argument(item) for item in value]
        case {"node": name}:
            return Ref(name)
        case {"dtype": name} if isinstance(getattr(torch, name), torch.dtype):
            return getattr(torch, name)
        case {"float": text}:
            return float(text)
    return value
