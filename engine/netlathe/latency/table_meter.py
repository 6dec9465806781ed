"""Estimate latencies from another device's cost table, also for geometries that it lacks."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from netlathe.latency.base_meter import LatencyMeter
from netlathe.latency.latency_model import (
    Calibration,
    WidthPair,
    compute_interpolation_weights,
    pad_input_widths,
    pad_output_widths,
)
from netlathe.latency.layer_shape import LayerShape
from netlathe.latency.onnx_graph import OnnxGraph
from netlathe.target import CostTable, Geometry, Grid


class CostTableMeter(LatencyMeter):
    """A meter that times nothing: it evaluates the latency model on a cost table."""

    def __init__(self, table: CostTable) -> None:
        self.hardware = f"estimated, not timed, from the cost table of {table.hardware}"
        self.channel_multiple = table.step
        self._grids = table.grids
        self._calibration = Calibration(
            table.call_ms, table.scale, table.fetch_ms, table.weight_bytes
        )

    def measure_latencies_ms(
        self, onnx_paths: Sequence[Path], max_rounds: int, seconds: float
    ) -> list[float]:
        """Return each model's estimated latency for one batch."""
        return [self._estimate_model_ms(OnnxGraph(path)) for path in onnx_paths]

    def measure_layers_ms(self, geometry: Geometry, widths: Sequence[WidthPair]) -> list[float]:
        """Return the estimated latency of one layer at each (input, output) width."""
        inputs, outputs = zip(*widths, strict=True)
        latencies = interpolate_grids(self._grids, geometry, inputs, outputs).diagonal()
        return (self._calibration.layer_scale * latencies).tolist()

    def _estimate_model_ms(self, graph: OnnxGraph) -> float:
        layer_sum_ms = sum_layer_latencies_ms(
            self._grids, graph.list_layer_shapes(), self.channel_multiple
        )
        return self._calibration.estimate_latency_ms(layer_sum_ms, graph.weight_bytes)


def sum_layer_latencies_ms(
    grids: Sequence[Grid], layers: Iterable[LayerShape], channel_multiple: int
) -> float:
    """Return the uncalibrated sum of the layers' latencies."""
    total_ms = 0.0
    for layer in layers:
        in_channels, out_channels = layer.group_widths
        inputs = pad_input_widths([in_channels], channel_multiple).tolist()
        outputs = pad_output_widths([out_channels], channel_multiple).tolist()
        total_ms += layer.groups * interpolate_grids(grids, layer.geometry, inputs, outputs).item()
    return total_ms


def interpolate_grids(
    grids: Sequence[Grid], geometry: Geometry, inputs: Sequence[int], outputs: Sequence[int]
) -> np.ndarray:
    """Return latencies in milliseconds, of shape (inputs, outputs), for any geometry.

    They are interpolated between the two most similar grids whose output sizes bracket that of
    `geometry`, in latency per kernel element and output position.
    """

    def compute_distance(grid: Grid) -> tuple[bool, float, bool]:
        kernel_distance = abs(math.log(math.prod(grid.kernel) / math.prod(geometry.kernel)))
        return grid.int8 != geometry.int8, kernel_distance, grid.stride != geometry.stride

    def scale_to_geometry(grid: Grid) -> np.ndarray:
        input_weights = compute_interpolation_weights(grid.inputs, inputs)
        output_weights = compute_interpolation_weights(grid.outputs, outputs)
        scale = math.prod(geometry.kernel + geometry.output) / math.prod(grid.kernel + grid.output)
        return scale * input_weights @ np.array(grid.ms) @ output_weights.T

    same_kind = [grid for grid in grids if grid.kind == geometry.kind]
    min_distance = min(map(compute_distance, same_kind))
    grids_by_size = {
        math.prod(grid.output): grid for grid in same_kind if compute_distance(grid) == min_distance
    }
    sizes = sorted(grids_by_size)
    index = np.interp(math.log(math.prod(geometry.output)), np.log(sizes), range(len(sizes)))
    lower = scale_to_geometry(grids_by_size[sizes[math.floor(index)]])
    upper = scale_to_geometry(grids_by_size[sizes[math.ceil(index)]])
    return lower + index % 1 * (upper - lower)
