"""The error of a cost table's latency estimates, against measurements of finished jobs' models.

    python benchmarks/cost_table.py MODEL.onnx RESULT... [--threads N] [--batch N]

The table is measured on this machine, from MODEL.onnx only. Each RESULT is an output directory,
whose subdirectories hold a model.onnx.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from netlathe.latency.device import MAX_TIMING_ROUNDS, TIMING_SECONDS, measure_cost_table
from netlathe.latency.meters import LatencyMeter, create_latency_meter
from netlathe.target import Target


def compare_latencies(result_directory: Path, target: Target, estimator: LatencyMeter):
    """Print each model's measured and estimated latencies, and the estimates' relative error."""
    paths = sorted(result_directory.glob("*/model.onnx"))
    meter = create_latency_meter(target)
    measurements_ms = {
        "isolated": [meter.measure_latencies_ms([path], MAX_TIMING_ROUNDS, 1)[0] for path in paths],
        "interleaved": meter.measure_latencies_ms(paths, MAX_TIMING_ROUNDS, TIMING_SECONDS),
    }
    estimates_ms = estimator.measure_latencies_ms(paths, 0, 0)
    print("| model | isolated, ms | interleaved, ms | estimated, ms |")
    for path, *latencies_ms in zip(paths, *measurements_ms.values(), estimates_ms, strict=True):
        print(f"| {path.parent.name} | {' | '.join(f'{ms:.3f}' for ms in latencies_ms)} |")
    for mode, measured_ms in measurements_ms.items():
        errors = abs(np.divide(estimates_ms, measured_ms) - 1)
        summary = f"median error {np.median(errors):.0%}, maximum {errors.max():.0%}"
        print(f"{result_directory}, {mode}: {summary}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--batch", type=int, default=1)
    args = parser.parse_args()
    target = Target(threads=args.threads, batch=args.batch)
    start_time = time.perf_counter()
    table = measure_cost_table(args.model, target)
    size_kb = len(table.model_dump_json()) / 1000
    print(f"{table.hardware}: {size_kb:.0f} kB in {time.perf_counter() - start_time:.1f} s")
    for result_directory in args.results:
        compare_latencies(result_directory, target, create_latency_meter(Target(costs=table)))


if __name__ == "__main__":
    main()
