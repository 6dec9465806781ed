"""The planner's cost model: each node's latency, parameters or multiply-adds at any widths."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from netlathe.cache import Cache
from netlathe.graph.coupling import ChannelCoupling
from netlathe.graph.layers import get_channel_counts
from netlathe.graph.network import Network
from netlathe.graph.operators import POOL_OPERATORS
from netlathe.graph.summary import count_output_positions
from netlathe.latency.grid_cache import GridCache, MeasuredGrid
from netlathe.latency.latency_model import (
    Calibration,
    compute_interpolation_weights,
    fit_calibration,
    pad_input_widths,
    pad_output_widths,
)
from netlathe.latency.layer_shape import (
    LayerShape,
    collect_width_pairs,
    make_activation_shape,
    make_linear_shape,
)
from netlathe.latency.meters import create_latency_meter
from netlathe.spec import Cost
from netlathe.surgery.resize import RESIZE_NODE
from netlathe.target import DEFAULT_TARGET, Geometry, Target

CALL_MS = 0.02  # the approximate overhead of one call to the runtime
MAX_FETCH_MS_PER_BYTE = 5e-7  # 2 GB/s
BYTES_PER_WEIGHT = 4
# The weight of the parameter fraction beside the latency fraction in the allocation's objective:
# of two plans with about the same latency, the smaller is better.
SIZE_WEIGHT = 0.1
DEFAULT_CHANNEL_MULTIPLE = 4  # for the costs other than latency
# The runtime fuses other elementwise operators, such as ReLU, into the preceding convolution.
_UNFUSED_OPERATORS = {
    "aten.mul.Tensor",
    *(f"aten.{name}.default" for name in ("gelu", "hardswish", "mish", "sigmoid", "silu")),
}

# The last axis of a cost array: the fraction of the parent's cost, and the allocation's objective.
COST_FRACTION, OBJECTIVE = 0, 1

Widths = np.ndarray | int
# A function of two widths in factored form: input_factors[input] . output_factors[output].
_Factors = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class LayerCost:
    """The cost of a layer at any widths up to those of `shape`."""

    shape: LayerShape
    input_factors: np.ndarray  # (input widths of one group, 2, terms)
    output_factors: np.ndarray  # (output widths of one group, terms)

    def evaluate_at(
        self, in_channels: Widths, out_channels: Widths, split_groups: Widths = 1
    ) -> np.ndarray:
        """Return the cost array of shape (..., 2) for the broadcast arguments."""
        groups = np.asarray(self.shape.groups * split_groups)
        input_factors = self.input_factors[in_channels // groups if self.shape.in_channels else 0]
        output_factors = self.output_factors[out_channels // groups]
        return groups[..., None] * np.einsum("...ct,...t->...c", input_factors, output_factors)


class CostModel:
    """The cost model of a parent network and of networks derived from it.

    Costs are fractions of the parent's cost. For the cost "latency", layers are timed on `target`
    unless `cache` covers them, and `latency_ms`, the parent's measured latency, calibrates their
    sum; 0 leaves it uncalibrated.
    """

    def __init__(
        self,
        parent: Network,
        cost: Cost,
        cache: Cache,
        latency_ms: float = 0.0,
        target: Target = DEFAULT_TARGET,
    ) -> None:
        self.cost = cost
        self.channel_multiple = DEFAULT_CHANNEL_MULTIPLE
        self._grid_cache: GridCache | None = None
        if cost == "latency":
            meter = create_latency_meter(target)
            self.channel_multiple = meter.channel_multiple
            self._grid_cache = GridCache(cache, meter, target)

        layers = list(get_layer_shapes(parent, ChannelCoupling(parent)).values())
        layer_sum = _sum_costs(layers, self._factorize_costs(layers, cost))
        weight_count = round(_sum_costs(layers, self._factorize_costs(layers, "params")))
        weight_bytes = BYTES_PER_WEIGHT * weight_count
        calibration = Calibration()
        if cost == "latency" and latency_ms:
            calibration = fit_calibration(
                latency_ms, layer_sum, weight_bytes, CALL_MS, MAX_FETCH_MS_PER_BYTE
            )
        total = calibration.estimate_latency_ms(layer_sum, weight_bytes)
        # The multiply-adds of attention, whose channels are pinned.
        pinned_macs = sum(parent.operator_macs.values()) if cost == "macs" else 0
        total += pinned_macs

        self.fixed_fraction = (calibration.fixed_ms + pinned_macs) / total  # no edit reduces it
        self._layer_coefficients = np.full(2, calibration.layer_scale / total)
        # The allocation needs a sum over layers, so the fetch time is replaced by its linear bound.
        fetch_fraction = calibration.fetch_ms / weight_count / total
        self._weight_coefficients = np.full(2, fetch_fraction)
        if cost == "latency":
            self._weight_coefficients[OBJECTIVE] += SIZE_WEIGHT / weight_count

    def estimate_layers(self, layers: Collection[LayerShape]) -> dict[LayerShape, LayerCost]:
        """Return each layer's cost function. Pass all at once: a call may write to the cache."""
        cost_factors = self._factorize_costs(layers, self.cost)
        weight_factors = self._factorize_costs(layers, "params")
        factors = {}
        for geometry, (cost_inputs, cost_outputs) in cost_factors.items():
            weight_inputs, weight_outputs = weight_factors[geometry]
            input_terms = [
                cost_inputs[:, None] * self._layer_coefficients[:, None],
                weight_inputs[:, None] * self._weight_coefficients[:, None],
            ]
            output_terms = [cost_outputs, weight_outputs]
            factors[geometry] = np.concatenate(input_terms, -1), np.concatenate(output_terms, -1)
        return {layer: LayerCost(layer, *factors[layer.geometry]) for layer in layers}

    def _factorize_costs(
        self, layers: Collection[LayerShape], cost: Cost
    ) -> dict[Geometry, _Factors]:
        """Return the uncalibrated cost of one group of each geometry, up to its largest widths."""
        grids = {}
        if cost == "latency" and self._grid_cache:
            grids = self._grid_cache.get_grids(layers)
        factors = {}
        for geometry, pairs in collect_width_pairs(layers).items():
            inputs, outputs = (np.arange(max(axis) + 1) for axis in zip(*pairs, strict=True))
            if cost == "latency":
                factors[geometry] = self._factorize_grid(grids[geometry], inputs, outputs)
            else:
                factors[geometry] = _factorize_count(geometry, cost, inputs, outputs)
        return factors

    def _factorize_grid(
        self, grid: MeasuredGrid, inputs: np.ndarray, outputs: np.ndarray
    ) -> _Factors:
        # Timing noise must not make a wider layer faster.
        latencies_ms = np.maximum.accumulate(grid.latencies_ms, axis=1)
        inputs = pad_input_widths(inputs, self.channel_multiple)
        outputs = pad_output_widths(outputs, self.channel_multiple)
        return (
            compute_interpolation_weights(grid.inputs, inputs) @ latencies_ms,
            compute_interpolation_weights(grid.outputs, outputs),
        )


def _factorize_count(
    geometry: Geometry, cost: Cost, inputs: np.ndarray, outputs: np.ndarray
) -> _Factors:
    """Return the weight count or the multiply-adds of one group."""
    count = math.prod(geometry.kernel)
    if cost == "macs":
        count *= math.prod(geometry.output)
    if not geometry.has_weights:
        count = 0
    if geometry.kind == "depthwise":
        inputs = np.ones_like(inputs)
    return count * inputs[:, None], outputs[:, None]


def _sum_costs(layers: Collection[LayerShape], factors: dict[Geometry, _Factors]) -> float:
    total = 0.0
    for layer in layers:
        input_factors, output_factors = factors[layer.geometry]
        in_channels, out_channels = layer.group_widths
        total += layer.groups * float(input_factors[in_channels] @ output_factors[out_channels])
    return total


def get_layer_shapes(network: Network, coupling: ChannelCoupling) -> dict[str, LayerShape]:
    """Return the shapes of the nodes that have a cost, in execution order."""
    shapes = {name: _get_layer_shape(network, coupling, name) for name in network.nodes}
    return {name: shape for name, shape in shapes.items() if shape}


def _get_layer_shape(network: Network, coupling: ChannelCoupling, name: str) -> LayerShape | None:
    node, layer = network.nodes[name], network.layers_by_name.get(name)
    output_shape = network.sample_shapes.get(name, torch.Size())
    if isinstance(layer, nn.Linear):
        return make_linear_shape(count_output_positions(network, name), *get_channel_counts(layer))
    if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
        geometry = Geometry("conv", layer.kernel_size, layer.stride, tuple(output_shape[1:]))
        if layer.transposed:  # it has the multiply-adds of a stride-1 convolution on its input
            input_size = tuple(network.sample_shapes[node.inputs[0]][1:])
            geometry = Geometry("conv", layer.kernel_size, (1, 1), input_size)
        if layer.groups == layer.in_channels > 1:
            return LayerShape(geometry._replace(kind="depthwise"), 0, layer.out_channels)
        return LayerShape(geometry, layer.in_channels, layer.out_channels, layer.groups)
    if len(output_shape) != 3:
        return None
    if node.op in POOL_OPERATORS:
        kernel_size = tuple(node.args["kernel_size"] * 2)[:2]
        stride = tuple(node.args["stride"] * 2)[:2] or kernel_size
        geometry = Geometry("pool", kernel_size, stride, tuple(output_shape[1:]))
        return LayerShape(geometry, 0, output_shape[0])
    if node.op in _UNFUSED_OPERATORS or name == RESIZE_NODE:
        sizes = list(output_shape)
        layout = coupling.layouts.get(name)
        channel_count = sizes.pop(layout.axis - 1 if layout else 0)  # `axis` counts the batch
        return make_activation_shape(tuple(sizes), channel_count)
    return None
