"""Rewrite the untrainable parts of an exported graph: quantization, box decoding, strided views."""

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from netlathe.importers.onnx_module import find_required_nodes
from netlathe.tasks.suppression import INPUT_NAMES

# Their output is never negative.
_NON_NEGATIVE = {"Relu", "Sigmoid", "HardSigmoid", "Softmax", "ReduceL2"}
# Their output is not negative if no input is.
_SIGN_PRESERVING = {
    *("AveragePool", "GlobalAveragePool", "MaxPool", "ReduceMax", "ReduceMean", "Resize"),
    *("Concat", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
    *("Add", "Div", "Mul", "Identity"),
}


def dequantize_graph(graph: onnx.GraphProto) -> None:
    """Replace each QuantizeLinear and DequantizeLinear pair by float weights or activations.

    The quantizer removes a ReLU or ReLU6 whose clipping equals the int8 range's; it is restored.
    """
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = []
    weight_names: dict[str, str] = {}  # by the output of their DequantizeLinear node
    non_negative = {graph.input[0].name}  # so that no ReLU is inserted after the input
    for node in graph.node:
        node.input[:] = [weight_names.get(name, name) for name in node.input]
        if node.op_type == "DequantizeLinear" and node.input[0] in constants:
            name = weight_names[node.output[0]] = node.input[0].removesuffix("_quantized")
            weight = _dequantize_weight(node, constants)
            if name not in constants:  # a shared weight has a node for each consumer
                constants[name] = weight
                graph.initializer.append(numpy_helper.from_array(weight, name))
            continue
        if node.op_type == "DequantizeLinear":
            node = helper.make_node("Identity", node.input[:1], node.output)
        elif node.op_type == "QuantizeLinear":
            scale, zero_point = (constants[name] for name in node.input[1:])
            if zero_point != np.iinfo(zero_point.dtype).min or node.input[0] in non_negative:
                node = helper.make_node("Identity", node.input[:1], node.output)
            elif np.isclose(scale * 255, 6, rtol=1e-4):
                bound_names = [f"{node.output[0]}_{bound}" for bound in ("min", "max")]
                bounds = np.array([0, 6], np.float32)
                graph.initializer.extend(map(numpy_helper.from_array, bounds, bound_names))
                node = helper.make_node("Clip", [node.input[0], *bound_names], node.output)
                non_negative.update(node.output)
            else:
                node = helper.make_node("Relu", node.input[:1], node.output)
        activations = {name for name in node.input if name and name not in constants}
        has_float_constant = any(
            constants[name].dtype.kind == "f" for name in node.input if name in constants
        )
        is_preserving = node.op_type in _SIGN_PRESERVING and not has_float_constant
        if node.op_type in _NON_NEGATIVE or (is_preserving and activations <= non_negative):
            non_negative.update(node.output)
        nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)


def _dequantize_weight(node: onnx.NodeProto, constants: dict[str, np.ndarray]) -> np.ndarray:
    values, scale, *zero_point = (constants[name].astype(np.float32) for name in node.input)
    axis = next((entry.i for entry in node.attribute if entry.name == "axis"), 1)
    shape = [-1 if dim == axis % values.ndim else 1 for dim in range(values.ndim)]
    if zero_point:  # an optional input
        values = values - zero_point[0].reshape(shape)
    return np.asarray(values * scale.reshape(shape))


def replace_strided_views(graph: onnx.GraphProto) -> None:
    """Replace by one Reshape each Gather that reads all of a flattened tensor in order.

    PyTorch exports global pooling of a channels-last tensor with such a Gather. Its constant
    indices hold for one batch size and one channel count only.
    """
    producers = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        flatten = producers.get(node.input[0]) if node.op_type == "Gather" else None
        if flatten is None or flatten.op_type != "Reshape":
            continue
        if not {node.input[1], flatten.input[1]} <= constants.keys():
            continue
        indices = numpy_helper.to_array(constants[node.input[1]])
        flat_shape = numpy_helper.to_array(constants[flatten.input[1]])
        if flat_shape.size == 1 and np.array_equal(indices.ravel(), np.arange(indices.size)):
            shape = numpy_helper.from_array(np.array(indices.shape), f"{node.output[0]}_shape")
            graph.initializer.append(shape)
            inputs = [flatten.input[0], shape.name]
            node.CopyFrom(helper.make_node("Reshape", inputs, node.output, node.name))


def has_box_decoding(graph: onnx.GraphProto) -> bool:
    """Return True if the graph ends in the box decoding and suppression that netlathe exports."""
    return any(node.op_type == "NonMaxSuppression" for node in graph.node)


def remove_box_decoding(graph: onnx.GraphProto) -> Tensor:
    """Make a detector's graph end in its offset and logit maps, and return its anchors."""
    producers = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}

    def find_sources(name: str, op_type: str) -> list[str]:
        """Follow the data inputs of `name` back to constants or to outputs of `op_type`."""
        node = producers.get(name)
        if node is None or node.op_type == op_type:
            return [name]
        inputs = node.input if node.op_type == "Concat" else node.input[:1]
        return [source for input_name in inputs for source in find_sources(input_name, op_type)]

    [predictions_name] = find_sources(INPUT_NAMES[1], "Concat")
    anchors_name, *map_names = find_sources(predictions_name, "Conv")
    graph.ClearField("output")
    graph.output.extend(
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in map_names
    )
    nodes = find_required_nodes(graph, map_names)
    graph.ClearField("node")
    graph.node.extend(nodes)
    return torch.tensor(numpy_helper.to_array(constants[anchors_name])).reshape(-1, 4)
