"""Measure and read a device's cost table, for `netlathe measure`. Imports no torch."""

import json
import math
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError

from netlathe.errors import InputError, format_validation_error
from netlathe.latency.latency_model import choose_grid_widths, fit_calibration
from netlathe.latency.layer_shape import (
    ONE_BY_ONE,
    LayerShape,
    collect_width_pairs,
    make_activation_shape,
    make_inverted_shapes,
    make_linear_shape,
)
from netlathe.latency.meters import create_latency_meter
from netlathe.latency.onnx_graph import OnnxGraph
from netlathe.latency.table_meter import sum_layer_latencies_ms
from netlathe.latency.timing import measure_overheads_ms
from netlathe.target import MAX_GRID_COUNT, CostTable, Geometry, Grid, Target

MAX_TIMING_ROUNDS = 100
TIMING_SECONDS = 5.0
RESIZE_SCALES = (1, 0.75, 0.5, 1 / 3)  # of a feature map's height and width, after `resize` edits

SchemaT = TypeVar("SchemaT", bound=BaseModel)


def measure_cost_table(
    onnx_path: Path,
    target: Target,
    report_progress: Callable[[float], None] = lambda fraction: None,
) -> CostTable:
    """Return this machine's cost table for a model's layers and their edited variants."""
    meter = create_latency_meter(target)
    graph = OnnxGraph(onnx_path)
    width_pairs = collect_width_pairs(
        variant for layer in _iter_table_layers(graph) for variant in _iter_variants(layer)
    )
    if len(width_pairs) > MAX_GRID_COUNT:
        raise InputError(
            f"{onnx_path} has {len(width_pairs):,} layer geometries, above a cost table's limit of "
            f"{MAX_GRID_COUNT:,}: measure a simpler model of the same image size"
        )
    call_ms, profiler_ms = measure_overheads_ms(target.threads)
    grids: list[Grid] = []
    for geometry, pairs in width_pairs.items():
        report_progress(len(grids) / len(width_pairs))
        inputs, outputs = choose_grid_widths(pairs, meter.channel_multiple)
        profiled_ms = np.array(meter.measure_layers_ms(geometry, list(product(inputs, outputs))))
        layer_ms = np.maximum(profiled_ms - profiler_ms, profiled_ms / 4)
        grids.append(
            Grid.from_latencies(geometry, inputs, outputs, layer_ms.reshape(len(inputs), -1))
        )

    [measured_ms] = meter.measure_latencies_ms([onnx_path], MAX_TIMING_ROUNDS, TIMING_SECONDS)
    layer_sum_ms = sum_layer_latencies_ms(grids, graph.list_layer_shapes(), meter.channel_multiple)
    calibration = fit_calibration(measured_ms, layer_sum_ms, graph.weight_bytes, call_ms)
    return CostTable(
        hardware=meter.hardware,
        threads=target.threads,
        batch=target.batch,
        step=meter.channel_multiple,
        call_ms=calibration.fixed_ms,
        scale=calibration.layer_scale,
        fetch_ms=calibration.fetch_ms,
        weight_bytes=calibration.weight_bytes,
        grids=tuple(grids),
    )


def _iter_table_layers(graph: OnnxGraph) -> Iterator[LayerShape]:
    """Yield the model's layers, those that `invert` turns them into, and one of every kind."""
    for layer in graph.list_layer_shapes():
        yield layer
        geometry, in_channels, out_channels, groups = layer
        if geometry.kind == "conv" and groups == 1:
            # At this rank, an inverted block has as many weights as the convolution.
            weight_count = math.prod(geometry.kernel) * in_channels * out_channels
            rank = math.ceil(weight_count / (in_channels + out_channels))
            has_depthwise = geometry.kernel != ONE_BY_ONE
            yield from make_inverted_shapes(layer, geometry.input_size, rank, has_depthwise)
    # With these, the table gives an estimate for any other model.
    yield make_activation_shape(graph.input_shape[-2:], 3)
    yield make_linear_shape(1, 64, 64)
    yield LayerShape(Geometry("conv", (3, 3), (1, 1), (8, 8)), 64, 64)
    yield LayerShape(Geometry("depthwise", (3, 3), (1, 1), (8, 8)), 0, 64)
    yield LayerShape(Geometry("pool", (3, 3), (2, 2), (8, 8)), 0, 64)


def _iter_variants(layer: LayerShape) -> Iterator[LayerShape]:
    """Yield the layer at each resize scale, in float32 and, if it has weights, in int8."""
    for scale in RESIZE_SCALES:
        output_size = tuple(math.ceil(size * scale) for size in layer.geometry.output)
        geometry = layer.geometry._replace(output=output_size, int8=False)
        yield layer._replace(geometry=geometry)
        if geometry.has_weights:
            yield layer._replace(geometry=geometry._replace(int8=True))


def read_cost_table(path: Path) -> CostTable:
    """Return the cost table in a JSON file. Raise InputError if it is not one."""
    return read_json_file(CostTable, path, "give the file that `netlathe measure --costs` wrote")


def read_json_file(schema: type[SchemaT], path: Path, hint: str) -> SchemaT:
    """Return a JSON file's validated content, or raise an InputError that ends with `hint`."""
    try:
        return schema.model_validate(json.loads(path.read_bytes()))
    except OSError as error:
        cause = error.strerror
    except ValueError as error:
        cause = (
            format_validation_error(error)[:300]
            if isinstance(error, ValidationError)
            else "it is not JSON"
        )
    raise InputError(f"cannot read {path} ({cause}): {hint}")
