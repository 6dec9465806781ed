"""Latency targets, cost tables and peak memory."""

import math
from typing import get_args

import numpy as np
import pytest
import torch
from pydantic import ValidationError

import netlathe
from netlathe.errors import InputError
from netlathe.export.quantization import quantize_onnx
from netlathe.latency.device import measure_cost_table
from netlathe.latency.meters import create_latency_meter
from netlathe.latency.onnx_graph import OnnxGraph
from netlathe.latency.table_meter import interpolate_grids
from netlathe.latency.timing import detect_vector_width
from netlathe.target import CostTable, Geometry, Grid, LayerKind, Target
from support.tiny_models import create_tiny_job
from tests.onnx_models import write_onnx_model

HAS_GPU = torch.cuda.is_available()


def compute_synthetic_ms(geometry, inputs, outputs):
    """Return the latencies on a synthetic device that takes a nanosecond per multiply-add."""
    ms_per_channel_pair = math.prod(geometry.kernel + geometry.output) / 1e6
    return ms_per_channel_pair * np.outer(np.maximum(inputs, 1), outputs)


def make_synthetic_table(**overrides):
    grids = []
    for kind in get_args(LayerKind):
        for size in (4, 10):
            inputs = [16, 64] if kind in ("conv", "linear") else [0]
            outputs = [16, 32, 64]
            geometry = Geometry(kind, (3, 3), (1, 1), (size, size))
            latencies_ms = compute_synthetic_ms(geometry, inputs, outputs)
            grids.append(Grid.from_latencies(geometry, inputs, outputs, latencies_ms))
    fields = {"hardware": "a test device", "threads": 200, "batch": 2, "step": 16, "call_ms": 1}
    return CostTable(**fields | {"weight_bytes": 1, "grids": grids} | overrides)


@pytest.mark.parametrize(
    "geometry",
    [
        Geometry("conv", (3, 3), (1, 1), (4, 4)),
        Geometry("conv", (3, 3), (1, 1), (7, 5)),
        Geometry("conv", (7, 7), (2, 2), (56, 56)),
        Geometry("conv", (1, 1), (1, 1), (1, 1), int8=True),
        Geometry("depthwise", (5, 5), (1, 1), (8, 8)),
    ],
)
def test_table_estimates_measured_and_unmeasured_geometries(geometry):
    inputs = [3, 16, 48, 256] if geometry.kind == "conv" else [0]
    outputs = [8, 48, 64, 512]
    estimated_ms = interpolate_grids(make_synthetic_table().grids, geometry, inputs, outputs)
    assert estimated_ms == pytest.approx(compute_synthetic_ms(geometry, inputs, outputs), rel=1e-3)


def test_estimate_is_interpolated_between_feature_map_sizes():
    large = Geometry("conv", (3, 3), (1, 1), (40, 40))
    slow_grid = Grid.from_latencies(large, [16], [16], 3 * compute_synthetic_ms(large, [16], [16]))
    medium = large._replace(output=(20, 20))
    estimated_ms = interpolate_grids([*make_synthetic_table().grids, slow_grid], medium, [16], [16])
    assert estimated_ms == pytest.approx(2 * compute_synthetic_ms(medium, [16], [16]), rel=1e-3)


def test_table_calibration_applies_to_model_estimates(tmp_path):
    path = write_onnx_model(tmp_path / "model.onnx", 32)

    def estimate_ms(**overrides):
        table = make_synthetic_table(**overrides)
        return create_latency_meter(Target(costs=table)).measure_latencies_ms([path], 0, 0)[0]

    layer_sum_ms = estimate_ms() - 1
    calibrated_ms = estimate_ms(scale=0.5, fetch_ms=6, weight_bytes=2 * path.stat().st_size)
    assert calibrated_ms == pytest.approx(1 + layer_sum_ms / 2 + 6 / 4)


def test_target_inherits_threads_and_batch_from_its_table():
    table = make_synthetic_table()
    for costs in (table, table.model_dump(mode="json")):
        target = Target(costs=costs)
        assert (target.threads, target.batch) == (200, 2)
        assert Target.model_validate_json(target.model_dump_json()) == target


def make_invalid_grid_fields(**grid_overrides):
    table = make_synthetic_table().model_dump()
    return {"costs": table | {"grids": [table["grids"][0] | grid_overrides, *table["grids"]]}}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"costs": make_synthetic_table(), "batch": 1}, "for threads 200 and batch 2"),
        ({"costs": make_synthetic_table(), "runtime": "cuda"}, "leave them out"),
        ({"costs": make_synthetic_table().model_dump() | {"grids": []}}, "no activation layer"),
        (make_invalid_grid_fields(outputs=[16, 16, 64]), "not the increasing channel counts"),
        (make_invalid_grid_fields(inputs=[0, 64]), "not the increasing channel counts"),
        (make_invalid_grid_fields(ms=[[1, 1, 1]]), "a row for each input"),
    ],
)
def test_invalid_target_is_rejected(fields, message):
    with pytest.raises(ValidationError, match=message):
        Target(**fields)


def test_peak_memory_counts_simultaneously_live_tensors(tmp_path):
    def compute_peak(width, batch_size=1):
        return OnnxGraph(
            write_onnx_model(tmp_path / "model.onnx", width)
        ).compute_peak_activation_bytes(batch_size)

    assert compute_peak(4) == 4 * (3 * 16 * 16 + 4 * 8 * 8)  # the stem; its ReLU is in place
    assert compute_peak(32) == 4 * 3 * 32 * 8 * 8  # the sum, the branch and the shortcut
    assert compute_peak(32, batch_size=5) == 5 * compute_peak(32)


def test_int8_model_has_int8_layers_and_a_quarter_of_the_memory(tmp_path):
    float_path = write_onnx_model(tmp_path / "float.onnx", 64)
    int8_path = tmp_path / "int8.onnx"
    images = np.random.default_rng(0).standard_normal((2, 3, 16, 16), np.float32)
    quantize_onnx(float_path, [images], int8_path)
    assert (
        OnnxGraph(int8_path).compute_peak_activation_bytes()
        == OnnxGraph(float_path).compute_peak_activation_bytes() / 4
    )
    for path, is_int8 in ((float_path, False), (int8_path, True)):
        layers = [layer for layer in OnnxGraph(path).list_layer_shapes() if layer.in_channels]
        assert [layer.group_widths for layer in layers] == [(3, 64), (64, 64), (64, 5)]
        assert {layer.geometry.int8 for layer in layers} == {is_int8}


def test_vector_width_matches_torch_cpu_capability():
    capability = torch.backends.cpu.get_cpu_capability()
    assert detect_vector_width() in {"AVX512": [16], "AVX2": [8]}.get(capability, [8, 16])


def test_measured_table_covers_resized_inverted_and_quantized_layers(tmp_path):
    table = measure_cost_table(write_onnx_model(tmp_path / "model.onnx", 32), Target(batch=16))
    grids = {
        (grid.kind, grid.kernel, grid.stride, grid.output, grid.int8): grid for grid in table.grids
    }
    assert grids["conv", (3, 3), (2, 2), (6, 6), False].inputs[0] == 3
    assert grids["conv", (1, 1), (1, 1), (8, 8), True].outputs[-1] == 9 * 32 / 2
    assert ("depthwise", (3, 3), (1, 1), (4, 4), False) in grids
    assert table.hardware.endswith("batch 16, one thread")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"threads": 256}, "256 threads"),
        pytest.param(
            {"runtime": "cuda"},
            "detects no GPU",
            marks=pytest.mark.skipif(HAS_GPU, reason="a GPU is available"),
        ),
    ],
)
def test_unavailable_target_is_rejected_before_loading_inputs(tmp_path, target, message):
    with pytest.raises(InputError, match=message):
        netlathe.refine("missing.pt", "missing.zip", out=tmp_path / "out", target=target)


def run_job(target, directory, **overrides):
    job = create_tiny_job(directory) | {"budget": {"minutes": 5, "candidates": 1}, "target": target}
    job["training"]["max_epochs"] = 1
    return netlathe.refine(out=directory / "out", **job | overrides)


def test_job_with_a_cost_table_reports_its_estimates(tmp_path):
    target = Target(costs=make_synthetic_table())
    report = run_job(target, tmp_path, operations=["narrow"])
    assert report.hardware == "estimated, not timed, from the cost table of a test device"
    onnx_paths = [tmp_path / "out" / model.onnx for model in report.models]
    expected_ms = create_latency_meter(target).measure_latencies_ms(onnx_paths, 0, 0)
    assert [model.latency_ms for model in report.models] == expected_ms
    baseline, pruned = report.models
    assert 1 < pruned.latency_ms < baseline.latency_ms
    assert baseline.peak_activation_bytes == OnnxGraph(onnx_paths[0]).compute_peak_activation_bytes(
        2
    )


@pytest.mark.skipif(not HAS_GPU, reason="no GPU")
def test_cuda_job_is_timed_on_the_gpu_and_has_no_int8_model(tmp_path):
    operations = ["narrow", "invert", "quantize"]
    report = run_job({"runtime": "cuda", "batch": 4}, tmp_path, operations=operations)
    assert report.hardware.startswith(torch.cuda.get_device_name())
    assert [model.name for model in report.models] == ["baseline", "c1"]
    assert all(model.latency_ms > 0 for model in report.models)
