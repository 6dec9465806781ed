"""Select a target's latency meter: this CPU, this GPU, or another device's cost table."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from netlathe.latency.base_meter import LatencyMeter
from netlathe.latency.onnx_graph import OnnxGraph
from netlathe.latency.table_meter import CostTableMeter
from netlathe.latency.timing import OnnxRuntimeMeter
from netlathe.target import Target


def create_latency_meter(target: Target) -> LatencyMeter:
    """Return the target's meter. Raise InputError if this machine lacks its cores or GPU."""
    if target.costs:
        return CostTableMeter(target.costs)
    if target.runtime == "cuda":
        # Imported by name because it loads torch, which a device that only measures lacks.
        return import_module("netlathe.latency.cuda").CudaMeter(target)
    return OnnxRuntimeMeter(target)


def measure_target_metrics(
    onnx_paths: Sequence[Path], target: Target, max_rounds: int, seconds: float
) -> list[dict[str, float]]:
    """Return for each model the report fields that depend on the target: latency and memory."""
    meter = create_latency_meter(target)
    memory_peaks = [
        OnnxGraph(path).compute_peak_activation_bytes(target.batch) for path in onnx_paths
    ]
    latencies = meter.measure_latencies_ms(onnx_paths, max_rounds, seconds)
    return [
        {"latency_ms": latency_ms, "peak_activation_bytes": peak_bytes}
        for latency_ms, peak_bytes in zip(latencies, memory_peaks, strict=True)
    ]
