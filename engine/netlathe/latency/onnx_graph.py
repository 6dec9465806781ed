"""Analyze an ONNX file for one image: the layers that take time, and peak activation memory."""

import math
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
from onnx import NodeProto, helper

from netlathe.errors import InputError
from netlathe.export.runtime import create_session_options, open_session
from netlathe.latency.layer_shape import (
    ONE_BY_ONE,
    LayerShape,
    make_activation_shape,
    make_linear_shape,
)
from netlathe.target import Geometry

# Operators whose output shares the memory of their input.
_VIEW_OPS = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "DequantizeLinear"}
# Operators that the runtime fuses into the preceding node.
_FUSED_OPS = {"Relu", "Clip", "QuantizeLinear"}
_SHAPE_OPS = {"Shape", "Size"}


class _TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    element_bytes: int

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.element_bytes


class OnnxGraph:
    """The nodes of an ONNX file that depend on the image, with the shapes of all tensors."""

    def __init__(self, path: Path) -> None:
        try:
            model = onnx.load_model_from_string(path.read_bytes())
            self._output_names = [output.name for output in model.graph.output]
            self._input_name, self._tensors = _trace_tensors(model)
        except MemoryError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            cause = str(getattr(error, "strerror", error)).partition("\n")[0]
            raise InputError(
                f"cannot run {path} ({cause}): give a model.onnx that netlathe wrote"
            ) from error
        self.weight_bytes = path.stat().st_size
        self._producers = {name: node for node in model.graph.node for name in node.output}
        self._nodes: list[NodeProto] = []
        activation_names = {self._input_name}
        for node in model.graph.node:
            if node.op_type not in _SHAPE_OPS and activation_names.intersection(node.input):
                self._nodes.append(node)
                activation_names.update(filter(None, node.output))

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one image: (channels, height, width)."""
        return self._tensors[self._input_name].shape[1:]

    def compute_peak_activation_bytes(self, batch_size: int = 1) -> int:
        """Return the peak activation memory, if each buffer is freed after its last consumer."""
        input_name = self._input_name
        consumer_counts = Counter(name for node in self._nodes for name in node.input)
        buffers = {input_name: input_name}  # by tensor: the tensor that allocated its buffer
        buffer_bytes = {input_name: self._tensors[input_name].size_bytes}
        first_use, last_use = {input_name: 0}, {input_name: 0}
        for index, node in enumerate(self._nodes):
            last_use |= {buffers[name]: index for name in node.input if name in buffers}
            source = node.input[0]
            is_fused = (
                node.op_type in _FUSED_OPS and consumer_counts[source] == 1 and source != input_name
            )
            for name in filter(None, node.output):
                size_bytes = self._tensors[name].size_bytes
                if source in buffers and (is_fused or node.op_type in _VIEW_OPS):
                    buffer = buffers[name] = buffers[source]
                    buffer_bytes[buffer] = min(buffer_bytes[buffer], size_bytes)
                else:
                    buffers[name] = name
                    buffer_bytes[name] = size_bytes
                    first_use[name] = last_use[name] = index
        node_count = len(self._nodes)
        last_use |= {buffers[name]: node_count for name in self._output_names if name in buffers}

        memory_deltas = np.zeros(node_count + 2, np.int64)
        for buffer, size_bytes in buffer_bytes.items():
            memory_deltas[first_use[buffer]] += size_bytes
            memory_deltas[last_use[buffer] + 1] -= size_bytes
        return batch_size * int(memory_deltas.cumsum().max())

    def list_layer_shapes(self) -> list[LayerShape]:
        """Return the shapes of the nodes that take time, in execution order."""
        free_ops = {*_VIEW_OPS, *_FUSED_OPS, "Add"}  # a residual sum is fused too
        return [self._get_layer_shape(node) for node in self._nodes if node.op_type not in free_ops]

    def _get_layer_shape(self, node: NodeProto) -> LayerShape:
        attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        shape = self._tensors[node.output[0]].shape
        stride = tuple(attributes.get("strides", ONE_BY_ONE))
        if node.op_type in ("Conv", "Gemm", "MatMul"):
            return self._get_weighted_shape(node, stride, attributes.get("group", 1))
        if node.op_type in ("MaxPool", "AveragePool") and len(shape) == 4:
            geometry = Geometry("pool", tuple(attributes["kernel_shape"]), stride, shape[2:])
            return LayerShape(geometry, 0, shape[1])
        if node.op_type.startswith(("Reduce", "Global")):
            shape = self._tensors[node.input[0]].shape
        if len(shape) != 4 or not math.prod(shape):
            return make_activation_shape(ONE_BY_ONE, max(math.prod(shape), 1))
        return make_activation_shape(shape[2:], shape[0] * shape[1])

    def _get_weighted_shape(
        self, node: NodeProto, stride: tuple[int, ...], groups: int
    ) -> LayerShape:
        shape = self._tensors[node.output[0]].shape
        weight_producer = self._producers.get(node.input[1])
        int8 = weight_producer is not None and weight_producer.op_type == "DequantizeLinear"
        if node.op_type != "Conv" or len(shape) != 4:
            in_features = self._tensors[node.input[0]].shape[-1]
            return make_linear_shape(math.prod(shape[:-1]), in_features, shape[-1], int8)
        _, group_in_channels, *kernel_size = self._tensors[node.input[1]].shape
        geometry = Geometry("conv", tuple(kernel_size), stride, shape[2:], int8)
        if groups > 1 and group_in_channels == 1:
            return LayerShape(geometry._replace(kind="depthwise"), 0, shape[1])
        return LayerShape(geometry, group_in_channels * groups, shape[1], groups)


def _trace_tensors(model: onnx.ModelProto) -> tuple[str, dict[str, _TensorInfo]]:
    """Run the model once, and return its input's name and all of its tensors.

    ONNX shape inference cannot be used, because it fails on sizes that are computed at run time.
    """
    graph = model.graph
    intermediate_names = {name for node in graph.node for name in node.output if name}
    intermediate_names -= {output.name for output in graph.output}
    graph.output.extend(map(helper.make_empty_tensor_value_info, intermediate_names))
    options = create_session_options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = open_session(model.SerializeToString(), options)
    image_input = session.get_inputs()[0]
    arrays = {image_input.name: np.zeros((1, *image_input.shape[1:]), np.float32)}
    arrays |= zip((output.name for output in graph.output), session.run(None, arrays), strict=True)
    tensors = {weight.name: _TensorInfo(tuple(weight.dims), 0) for weight in graph.initializer}
    for name, array in arrays.items():
        if isinstance(array, np.ndarray):
            tensors[name] = _TensorInfo(array.shape, array.itemsize)
        else:  # an ONNX sequence, which only refers to other tensors
            tensors[name] = _TensorInfo((0,), 0)
    return image_input.name, tensors
