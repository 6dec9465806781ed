"""Time and peak memory of the public layers, against a naive implementation of each.

    python benchmarks/layers.py [--device cuda]

Volterra: forward and backward, against unfolding the patches and forming 45 products of each.
Inverted residual: inference with channel slices, against inference without them.
"""

import argparse
import time
from functools import partial

import torch
import torch.nn.functional as F
from torch.profiler import profile

from netlathe.layers import InvertedResidual, VolterraConv2d
from netlathe.pipeline.runner import keep_freed_memory

BATCH_SIZE = 16
ROUND_COUNT = 9
WARMUP_ROUND_COUNT = 2
# Input channels, output channels, image size, stride.
VOLTERRA_SHAPES = [
    (3, 32, 64, 2),
    (3, 64, 32, 1),
    (16, 16, 32, 1),
    (32, 32, 16, 1),
    (64, 64, 16, 1),
]


def forward_unfolded(layer: VolterraConv2d, x):
    patches = F.unfold(x, 3, padding=1, stride=layer.stride).unflatten(1, (-1, 9))
    i, j = torch.triu_indices(9, 9, device=x.device)
    products = (patches[:, :, i] * patches[:, :, j]).flatten(1, 2)
    linear = F.conv2d(x, layer.weight, layer.bias, layer.stride, 1)
    return linear + (layer.quadratic.flatten(1) @ products).view(linear.shape)


def measure_peak_megabytes(function, device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        function()
        return (torch.cuda.max_memory_allocated() - initial_bytes) / 1e6
    with profile(profile_memory=True) as trace:
        function()
    events = [
        event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"
    ]
    events.sort(key=lambda event: event.start_ns())
    return torch.tensor([event.nbytes() for event in events]).cumsum(0).max().item() / 1e6


def compare_implementations(name, run_optimized, run_naive, device):
    """Print a table row with the median time and the peak memory of both functions."""
    functions = (run_optimized, run_naive)
    seconds = torch.empty(ROUND_COUNT, len(functions))
    for round_index in range(ROUND_COUNT):
        for function_index, function in enumerate(functions):
            start_time = time.perf_counter()
            function().flatten()[0].item()  # synchronizes the device
            seconds[round_index, function_index] = time.perf_counter() - start_time
    optimized_ms, naive_ms = (1000 * seconds[WARMUP_ROUND_COUNT:].median(0).values).tolist()
    cells = [name, f"{optimized_ms:.2f}", f"{naive_ms:.2f}", f"{naive_ms / optimized_ms:.1f}x"]
    cells += [f"{measure_peak_megabytes(function, device):.1f}" for function in functions]
    print(f"| {' | '.join(cells)} |", flush=True)


def benchmark_volterra(in_channels, out_channels, image_size, stride, device):
    layer = VolterraConv2d(in_channels, out_channels, 3, stride, 1, device=device)
    shape = (BATCH_SIZE, in_channels, image_size, image_size)
    # A stem's input is the image, which needs no gradient.
    x = torch.randn(shape, device=device, requires_grad=in_channels > 3)
    inputs = [tensor for tensor in (x, *layer.parameters()) if tensor.requires_grad]

    def compute_gradient(forward):
        return torch.autograd.grad(forward(layer, x).square().sum(), inputs)[-1]

    compare_implementations(
        f"Volterra {in_channels} to {out_channels}, {image_size} px, stride {stride}",
        partial(compute_gradient, VolterraConv2d.forward),
        partial(compute_gradient, forward_unfolded),
        device,
    )


@torch.no_grad()
def benchmark_inverted_residual(x, slice_count, device):
    sliced_block = InvertedResidual(16, 24, 2, slices=slice_count).to(device).eval()
    unsliced_block = InvertedResidual(16, 24, 2, slices=1).to(device).eval()
    name = f"Inverted residual 16 to 24, 112 px, {slice_count} slices"
    compare_implementations(name, partial(sliced_block, x), partial(unsliced_block, x), device)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    keep_freed_memory()
    print("| layer | ms | naive, ms | speedup | peak MB | naive, peak MB |")
    for shape in VOLTERRA_SHAPES:
        benchmark_volterra(*shape, device)
    x = torch.randn(1, 16, 112, 112, device=device)
    for slice_count in (2, 4):
        benchmark_inverted_residual(x, slice_count, device)


if __name__ == "__main__":
    main()
