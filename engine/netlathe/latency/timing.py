"""Time models and single layers in ONNX Runtime on this machine's CPU. Imports no torch."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from netlathe.export import runtime
from netlathe.latency.base_meter import LatencyMeter
from netlathe.latency.latency_model import WidthPair
from netlathe.target import Geometry, Target

WARMUP_RUNS = 2
TIMED_RUNS = 6
MAX_TIMED_BATCH_SIZE = 8  # above it, a layer's latency on a CPU is proportional to the batch size
MIN_CHANNEL_MULTIPLE = 8
OVERHEAD_LAYER_COUNT = 32

Arrays = Mapping[str, np.ndarray]


class OnnxRuntimeMeter(LatencyMeter):
    """A meter that times ONNX Runtime on this machine's CPU."""

    def __init__(self, target: Target) -> None:
        runtime.check_thread_count(target.threads)
        self._target = target
        self.hardware = runtime.describe_hardware(target)
        self.channel_multiple = detect_vector_width()

    def measure_latencies_ms(
        self, onnx_paths: Sequence[Path], max_rounds: int, seconds: float
    ) -> list[float]:
        """Return each model's median latency for one batch, timed interleaved."""
        return runtime.measure_latencies_ms(onnx_paths, max_rounds, seconds, self._target)

    def measure_layers_ms(self, geometry: Geometry, widths: Sequence[WidthPair]) -> list[float]:
        """Return the latency of one layer of this geometry at each (input, output) width.

        The times come from the runtime's profiler. They exclude what a network does not pay for
        each layer: the call, and reordering the memory layout of the input and output.
        """
        batch_size = min(self._target.batch, MAX_TIMED_BATCH_SIZE)
        dtype = np.uint8 if geometry.int8 else np.float32
        nodes: list[NodeProto] = []
        weights: dict[str, np.ndarray] = {}
        inputs: dict[str, np.ndarray] = {}
        for index, (in_channels, out_channels) in enumerate(widths):
            in_channels = in_channels or out_channels
            input_name = f"x{index}"
            inputs[input_name] = np.ones(get_input_shape(geometry, in_channels, batch_size), dtype)
            node, node_weights = _make_node(
                geometry, f"n{index}_", input_name, in_channels, out_channels
            )
            nodes.append(node)
            weights |= node_weights

        durations_us: list[list[int]] = [[] for _ in widths]
        for event in self._profile_model(_serialize_model(nodes, inputs, weights), inputs):
            if match := re.fullmatch(r"n(\d+)_.*kernel_time", event["name"]):
                durations_us[int(match[1])].append(event["dur"])
        # The profiler truncates to microseconds, so average the faster runs and add half of one.
        fastest_us = [sorted(runs[WARMUP_RUNS:])[: TIMED_RUNS * 2 // 3] for runs in durations_us]
        batch_scale = self._target.batch / batch_size
        return [(sum(runs) / len(runs) + 0.5) / 1000 * batch_scale for runs in fastest_us]

    def _profile_model(self, model: bytes, inputs: Arrays) -> list[dict[str, Any]]:
        with TemporaryDirectory() as directory:
            options = runtime.create_timing_options(self._target.threads)
            options.enable_profiling = True
            options.profile_file_prefix = str(Path(directory, "profile"))
            session = runtime.open_session(model, options)
            for _ in range(WARMUP_RUNS + TIMED_RUNS):
                session.run(None, inputs)
            return json.loads(Path(session.end_profiling()).read_bytes())


def get_input_shape(geometry: Geometry, in_channels: int, batch_size: int) -> tuple[int, ...]:
    """Return the shape of a batch of inputs to a layer."""
    height, width = geometry.input_size
    if geometry.kind == "linear":
        return (batch_size * height * width, in_channels)
    return (batch_size, in_channels, height, width)


def measure_overheads_ms(thread_count: int) -> tuple[float, float]:
    """Return the latency of a trivial model, and what the profiler adds to each layer's."""
    target = Target(threads=thread_count)
    geometry = Geometry("conv", (1, 1), (1, 1), (2, 2))
    width = detect_vector_width()
    inputs = {"n0_": np.ones(get_input_shape(geometry, width, 1), np.float32)}
    nodes: list[NodeProto] = []
    weights: dict[str, np.ndarray] = {}
    for index in range(OVERHEAD_LAYER_COUNT + 1):
        node, node_weights = _make_node(geometry, f"n{index + 1}_", f"n{index}_", width, width)
        nodes.append(node)
        weights |= node_weights
    models = [_serialize_model(chain, inputs, weights) for chain in (nodes[:1], nodes)]
    call_ms, chain_ms = runtime.measure_latencies_ms(models, 100, 0.5, target)
    layer_ms = (chain_ms - call_ms) / OVERHEAD_LAYER_COUNT
    widths = [(width, width)] * OVERHEAD_LAYER_COUNT
    profiled_ms = float(np.median(OnnxRuntimeMeter(target).measure_layers_ms(geometry, widths)))
    return call_ms, max(profiled_ms - layer_ms, 0)


@cache
def detect_vector_width() -> int:
    """Return the multiple to which ONNX Runtime pads channels: this CPU's vector width."""
    inputs = {"x": np.ones((1, 1, 4, 4), np.float32)}
    node, weights = _make_node(Geometry("conv", (3, 3), (1, 1), (4, 4)), "y", "x", 1, 1)
    with TemporaryDirectory() as directory:
        options = runtime.create_session_options()
        options.optimized_model_filepath = str(Path(directory, "optimized.onnx"))
        runtime.open_session(_serialize_model([node], inputs, weights), options)
        padded_weights = onnx.load(options.optimized_model_filepath).graph.initializer
    return max(MIN_CHANNEL_MULTIPLE, *(tensor.dims[0] for tensor in padded_weights))


def _serialize_model(nodes: list[NodeProto], inputs: Arrays, weights: Arrays) -> bytes:
    """Return a model whose outputs are those of the nodes that have no consumer."""
    element_type = helper.np_dtype_to_tensor_dtype(next(iter(inputs.values())).dtype)
    consumed_names = {name for node in nodes for name in node.input}
    output_names = [node.name for node in nodes if node.name not in consumed_names]
    graph = helper.make_graph(
        nodes,
        "layers",
        [helper.make_tensor_value_info(name, element_type, inputs[name].shape) for name in inputs],
        [helper.make_tensor_value_info(name, element_type, None) for name in output_names],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    return model.SerializeToString()


def _make_node(
    geometry: Geometry, name: str, input_name: str, in_channels: int, out_channels: int
) -> tuple[NodeProto, Arrays]:
    """Return a node of this geometry, whose output is also called `name`, and its weights."""
    kind, kernel = geometry.kind, geometry.kernel
    if kind == "activation":
        return helper.make_node("Sigmoid", [input_name], [name], name), {}
    pads = [(size - 1) // 2 for size in kernel] + [size // 2 for size in kernel]
    attributes: dict[str, Any] = {"kernel_shape": kernel, "strides": geometry.stride, "pads": pads}
    if kind == "pool":
        return helper.make_node("MaxPool", [input_name], [name], name, **attributes), {}
    if kind == "linear":
        op_type = "QLinearMatMul" if geometry.int8 else "Gemm"
        weight_shape: tuple[int, ...] = (in_channels, out_channels)
        attributes = {}
    else:
        op_type = "QLinearConv" if geometry.int8 else "Conv"
        attributes["group"] = in_channels if kind == "depthwise" else 1
        weight_shape = (out_channels, in_channels // attributes["group"], *kernel)
    weights = {
        name + key: array
        for key, array in _make_weights(weight_shape, out_channels, geometry.int8).items()
    }
    return helper.make_node(op_type, [input_name, *weights], [name], name, **attributes), weights


def _make_weights(shape: tuple[int, ...], out_channels: int, int8: bool) -> Arrays:
    """Return a node's constant inputs in order; for int8, as `quantize_onnx` produces them."""
    if not int8:
        return {"w": np.full(shape, 0.01, np.float32)}
    scale, zero_point = np.ones((), np.float32), np.zeros((), np.uint8)
    return {
        "x_scale": scale,
        "x_zero_point": zero_point,
        "w": np.ones(shape, np.int8),
        "w_scale": np.ones(out_channels, np.float32),
        "w_zero_point": np.zeros(out_channels, np.int8),
        "y_scale": scale,
        "y_zero_point": zero_point,
    }
