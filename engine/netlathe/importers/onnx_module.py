"""A PyTorch module that interprets a constant-folded ONNX graph, so that it can be captured."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from netlathe.errors import InputError
from netlathe.importers.onnx_operations import (
    OPERATORS,
    OPERATORS_WITH_SETTINGS,
    OPSET_DEPENDENT_OPERATORS,
)

FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)


def find_required_nodes(graph: onnx.GraphProto, outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """Return the nodes that `outputs` depend on, in topological order."""
    nodes = []
    required_tensors = set(outputs)
    for node in reversed(graph.node):
        if required_tensors.intersection(filter(None, node.output)):
            nodes.append(node)
            required_tensors.update(node.input)
    return nodes[::-1]


def _select_outputs(graph: onnx.GraphProto) -> list[str]:
    """Return the float outputs that can be imported. The first one must be among them."""
    output_names: list[str] = []
    for output in graph.output:
        nodes = find_required_nodes(graph, [output.name])
        if not nodes or output.type.tensor_type.elem_type not in FLOAT_TYPES:
            continue
        unsupported_operators = sorted({node.op_type for node in nodes} - OPERATORS.keys())
        if not unsupported_operators:
            output_names.append(output.name)
        elif not output_names:
            raise InputError(
                f"the ONNX model uses {', '.join(unsupported_operators)}, which netlathe cannot "
                "train: pass the PyTorch model that it was exported from"
            )
    if not output_names:
        raise InputError("the ONNX model has no float output: export it with its logits")
    return output_names


class OnnxModule(nn.Module):
    """An ONNX graph that takes NCHW images at any batch size, and returns its float outputs."""

    def __init__(
        self, graph: onnx.GraphProto, opset: int, batch_size: int, channels_last: bool
    ) -> None:
        super().__init__()
        self.input_name = graph.input[0].name
        self.output_names = _select_outputs(graph)
        self.channels_last = channels_last
        nodes = find_required_nodes(graph, self.output_names)
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self.steps = nn.ModuleList(
            _NodeModule(node, constants, opset, batch_size) for node in nodes
        )
        # The ONNX node's name, by submodule path.
        self.node_names = {f"steps.{index}": node.name for index, node in enumerate(nodes)}

    def forward(self, images: Tensor) -> list[Tensor]:
        tensors = {self.input_name: images.permute(0, 2, 3, 1) if self.channels_last else images}
        for step in self.steps:
            tensors |= step(tensors)
        return [tensors[name] for name in self.output_names]


class _NodeModule(nn.Module):
    """One ONNX node. Its float constants are parameters, and its other constants are settings."""

    def __init__(
        self, node: onnx.NodeProto, constants: dict[str, np.ndarray], opset: int, batch_size: int
    ) -> None:
        super().__init__()
        self.op_type = node.op_type
        self.input_names = list(node.input)
        self.output_names = list(node.output)
        self.attributes: dict[str, Any] = {}
        for attribute in node.attribute:
            value = helper.get_attribute_value(attribute)
            self.attributes[attribute.name] = value.decode() if isinstance(value, bytes) else value
        if self.op_type == "Reshape":
            self.attributes["batch_size"] = batch_size
        if self.op_type in OPSET_DEPENDENT_OPERATORS:
            self.attributes["opset"] = opset
        if self.op_type == "Split":
            self.attributes["num_outputs"] = len(self.output_names)
        self.weights = nn.ParameterDict()
        self.settings: dict[str, Any] = {"": None}  # "" is the name of an omitted optional input
        for index, name in enumerate(self.input_names):
            if (array := constants.get(name)) is None:
                continue
            if self.op_type in OPERATORS_WITH_SETTINGS or array.dtype.kind != "f" or not array.ndim:
                self.settings[name] = array.tolist()
            else:
                tensor = torch.from_numpy(array.astype(np.float32))
                self.weights[str(index)] = nn.Parameter(tensor, requires_grad=array.size > 1)

    def forward(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        constants = {self.input_names[int(index)]: weight for index, weight in self.weights.items()}
        constants |= self.settings
        inputs = [
            constants[name] if name in constants else tensors[name] for name in self.input_names
        ]
        outputs = OPERATORS[self.op_type](*inputs, **self.attributes)
        if not isinstance(outputs, tuple | list):
            outputs = [outputs]
        return dict(zip(self.output_names, outputs, strict=False))
