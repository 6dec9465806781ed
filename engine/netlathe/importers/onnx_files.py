"""Import an ONNX file as a trainable network.

ONNX Runtime first constant-folds the file's shape arithmetic for one input size. The remaining
graph is interpreted in PyTorch, captured like any module, and verified against ONNX Runtime.
"""

import json
import math
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
import onnxruntime as ort
import torch
from google.protobuf.message import Message
from pydantic import TypeAdapter
from torch import Tensor

from netlathe.data.preprocessing import Preprocessing
from netlathe.errors import InputError
from netlathe.export.bundle import Bundle
from netlathe.export.runtime import create_session_options, open_session
from netlathe.graph.capture import FLOAT32_ROUNDING, capture_network, summarize_error
from netlathe.graph.network import Network, SourceImplementation
from netlathe.graph.summary import check_parameter_count
from netlathe.graph.verification import attach_reference, verify_on_inputs
from netlathe.importers.architecture import parse_preprocessing
from netlathe.importers.onnx_module import OnnxModule
from netlathe.importers.onnx_rewrites import (
    dequantize_graph,
    has_box_decoding,
    remove_box_decoding,
    replace_strided_views,
)
from netlathe.tasks import TASKS
from netlathe.tasks.ssdlite import convert_to_anchor_rows

MAX_INPUT_ELEMENTS = 2**26
# The relative error that rounding explains, by input element type.
_ROUNDING_ERRORS = {onnx.TensorProto.FLOAT: FLOAT32_ROUNDING, onnx.TensorProto.FLOAT16: 3e-3}
_MISMATCH_MESSAGE = (
    "the outputs of the imported ONNX model differ from ONNX Runtime's: pass the PyTorch model "
    "that it was exported from"
)
_STANDARD_DOMAINS = ("", "ai.onnx")
_QUANTIZED_OPERATOR = re.compile("Quantize|Dequantize|QLinear|Integer")


class _InputLayout(NamedTuple):
    shape: list[int]  # as NCHW
    channels_last: bool  # the file takes NHWC
    is_size_assumed: bool  # the file's height or width is dynamic


def read_onnx(content: bytes, max_params: float = math.inf) -> Bundle:
    """Return a serialized ONNX model as a bundle. Raise InputError if it cannot be trained."""
    try:
        model = _parse_model(content, max_params)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        settings: dict[str, Any] = {}
        labels = []
        anchors = None
        if _is_netlathe_export(metadata):
            settings = json.loads(metadata["preprocessing"])
            if "intensity_range" in metadata:
                settings["intensity_range"] = json.loads(metadata["intensity_range"])
            labels = TypeAdapter(list[str]).validate_json(metadata["labels"])
            if model.producer_name == "onnx.quantize":
                dequantize_graph(model.graph)
            if "task" in metadata and has_box_decoding(model.graph):
                anchors = remove_box_decoding(model.graph)
        _check_operators(model)
        layout = _set_static_input_shape(model)
        network = _convert_model(model, layout, max_params)
        if anchors is not None:
            reference = network.reference
            network = convert_to_anchor_rows(network, anchors)
            network.reference = reference
    except (InputError, MemoryError):
        raise
    except Exception as error:  # protobuf, ONNX, ONNX Runtime and PyTorch have no common base class
        raise InputError(
            f"cannot read the ONNX model ({summarize_error(error)}): export it again, or pass the "
            "PyTorch model that it was exported from"
        ) from error
    preprocessing = parse_preprocessing(settings | {"input_size": network.input_shape})
    assumed = ("input_size",) if layout.is_size_assumed else ()
    return Bundle(network, labels, preprocessing, _read_task(metadata), assumed)


def _is_netlathe_export(metadata: dict[str, str]) -> bool:
    """Other tools use the same metadata keys, with values in other formats."""
    return "labels" in metadata and metadata.get("preprocessing", "").startswith("{")


def _read_task(metadata: dict[str, str]) -> str:
    """Another tool's "detection" or "segmentation" does not imply netlathe's output format."""
    accepted_tasks = TASKS if _is_netlathe_export(metadata) else ["multilabel"]
    return metadata["task"] if metadata.get("task") in accepted_tasks else "classification"


def _walk_messages(message: Message) -> Iterator[Message]:
    """Yield `message` and every message nested in it, including subgraphs and functions."""
    yield message
    if isinstance(message, onnx.TensorProto):
        return
    for field, value in message.ListFields():
        if field.message_type:
            children = [value] if isinstance(value, Message) else value
            for child in children:
                yield from _walk_messages(child)


def _parse_model(content: bytes, max_params: float) -> onnx.ModelProto:
    """Return the model with its functions inlined. Reject one that ONNX Runtime must not load."""
    model = onnx.load_model_from_string(content)
    tensors = [item for item in _walk_messages(model) if isinstance(item, onnx.TensorProto)]
    if any(tensor.external_data or tensor.data_location for tensor in tensors):
        raise InputError(
            "the ONNX model stores its weights in other files (external data): export it with "
            "external_data=False, or convert it to a bundle with `netlathe pack`"
        )
    check_parameter_count(sum(math.prod(tensor.dims) for tensor in tensors), max_params)
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def _check_operators(model: onnx.ModelProto) -> None:
    """Reject untrainable operators, and ONNX Runtime's custom ones, some of which open files."""
    nodes = [item for item in _walk_messages(model) if isinstance(item, onnx.NodeProto)]
    for node in nodes:
        if _QUANTIZED_OPERATOR.search(node.op_type):
            raise InputError(
                "the ONNX model is quantized (int8), and cannot be trained: pass the float model "
                "that it was quantized from"
            )
        if node.op_type == "NonMaxSuppression":
            raise InputError(
                "the ONNX model is a detector that ends in non-maximum suppression, and cannot be "
                "trained: pass torchvision's SSD, a detector that netlathe exported, or a "
                "classifier"
            )
        if node.domain not in _STANDARD_DOMAINS:
            raise InputError(
                f"the ONNX model uses {node.domain}.{node.op_type}, which is not a standard "
                "operator: pass the file as it was exported, before any graph optimization"
            )


def _fold_constants(model: onnx.ModelProto) -> tuple[ort.InferenceSession, onnx.GraphProto]:
    """Return a session of the model, and the constant-folded graph that it runs."""
    with TemporaryDirectory() as temporary_directory:
        options = create_session_options()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        # These would add reshapes and transposes that hard-code channel counts.
        options.add_session_config_entry(
            "optimization.disable_specified_optimizers", "MatMulAddFusion;TransposeOptimizer"
        )
        options.optimized_model_filepath = str(Path(temporary_directory, "folded.onnx"))
        session = open_session(model.SerializeToString(), options)
        return session, onnx.load(options.optimized_model_filepath, load_external_data=False).graph


def _convert_model(model: onnx.ModelProto, layout: _InputLayout, max_params: float) -> Network:
    """Return the model as a captured network, verified against ONNX Runtime."""
    element_type = model.graph.input[0].type.tensor_type.elem_type
    batch_size, *image_shape = layout.shape
    _name_nodes(model.graph)
    session, graph = _fold_constants(model)
    # Folding can create large constants.
    check_parameter_count(sum(math.prod(tensor.dims) for tensor in graph.initializer), max_params)
    replace_strided_views(graph)
    opset = next(entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS)
    module = OnnxModule(graph, opset, batch_size, layout.channels_last)

    def run_session(images: Tensor) -> list[Tensor]:
        feed = (images.permute(0, 2, 3, 1) if layout.channels_last else images).numpy()
        feed = feed.astype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
        # The file's batch size is fixed, so the last batch is padded with repeated images.
        padded_count = math.ceil(len(feed) / batch_size) * batch_size
        batch_outputs = [
            session.run(module.output_names, {module.input_name: feed[indices % len(feed)]})
            for indices in np.arange(padded_count).reshape(-1, batch_size)
        ]
        outputs = [np.concatenate(arrays) for arrays in zip(*batch_outputs, strict=True)]
        return [torch.from_numpy(output[: len(feed)]).float() for output in outputs]

    noise = torch.randn(2, *image_shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        module(noise)  # before `capture_network`, which attributes any error to the image size
    layer_names = {path: name.partition("/")[0] for path, name in module.node_names.items()}
    network = capture_network(module, image_shape, layer_names)
    rounding_error = _ROUNDING_ERRORS[element_type]
    reference = SourceImplementation(
        run_session, network.input_shape, network.outputs, rounding_error, _MISMATCH_MESSAGE
    )
    verify_on_inputs(network, reference, noise, "unit noise")
    attach_reference(network, reference)
    return network


def _set_static_input_shape(model: onnx.ModelProto) -> _InputLayout:
    """Set each dynamic input dimension to its default, and return the input's layout."""
    graph = model.graph
    initializer_names = {tensor.name for tensor in graph.initializer}
    inputs = [entry for entry in graph.input if entry.name not in initializer_names]
    tensor = inputs[0].type.tensor_type
    if len(inputs) != 1 or len(tensor.shape.dim) != 4 or tensor.elem_type not in _ROUNDING_ERRORS:
        raise InputError(
            "the ONNX model does not take one batch of float images: export it with a single "
            "four-dimensional float32 or float16 input"
        )
    sizes = [max(dim.dim_value, 0) for dim in tensor.shape.dim]  # 0 if dynamic
    channels_last = sizes[1] not in (1, 3) and sizes[3] in (1, 3)
    axes = (0, 3, 1, 2) if channels_last else (0, 1, 2, 3)
    for axis, default_size in zip(axes, (1, *Preprocessing().input_size), strict=True):
        tensor.shape.dim[axis].dim_value = sizes[axis] or default_size
    shape = [tensor.shape.dim[axis].dim_value for axis in axes]
    if math.prod(shape) > MAX_INPUT_ELEMENTS:
        raise InputError(
            f"the ONNX model's input shape {shape} exceeds {MAX_INPUT_ELEMENTS:,} elements: "
            "export it with a batch size of 1"
        )
    # Initializers that are also listed as inputs would not be folded.
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in initializer_names:
            del graph.input[index]
    model.ir_version = max(model.ir_version, 4)
    del graph.value_info[:]
    for output in graph.output:
        output.type.tensor_type.ClearField("shape")
    return _InputLayout(shape, channels_last, not all(sizes[axis] for axis in axes[2:]))


def _name_nodes(graph: onnx.GraphProto) -> None:
    """Name each node `LAYER/INDEX`, where LAYER is the name that its layer had in PyTorch."""
    for index, node in enumerate(graph.node):
        weight_name = next((name for name in node.input if name.endswith(".weight")), "")
        # The TorchScript exporter renames folded weights, but its nodes are /layer1/layer1.0/Conv.
        scopes = node.name.strip("/").split("/")
        path = [outer for outer, inner in pairwise(scopes) if not inner.startswith(f"{outer}.")]
        name = weight_name.removesuffix(".weight") or ".".join(path) or node.op_type.lower()
        if graph.input[0].name == "images":  # netlathe's export; a detector's network is wrapped
            name = re.sub(r"^(network\.)?layers\.", "", name)
        node.name = f"{name.replace('/', '.')}/{index}"
