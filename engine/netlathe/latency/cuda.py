"""Time bundles and single layers in PyTorch on a GPU: float32, channels-last, as a CUDA graph.

Without the CUDA graph, Python overhead dominates a small model's latency at any width.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from netlathe.errors import InputError
from netlathe.export.bundle import read_bundle
from netlathe.export.runtime import MIN_ROUNDS, time_interleaved
from netlathe.latency.base_meter import LatencyMeter
from netlathe.latency.latency_model import WidthPair
from netlathe.latency.timing import get_input_shape
from netlathe.surgery.batch_norm import fold_norms
from netlathe.target import Geometry, Target

WARMUP_RUNS = 3
LAYER_REPEATS = 10  # runs of a single layer in one CUDA graph, to amortize the launch


class CudaMeter(LatencyMeter):
    """A meter that times PyTorch on this machine's GPU."""

    channel_multiple = 8  # required by tensor cores

    def __init__(self, target: Target) -> None:
        if not torch.cuda.is_available():
            raise InputError(
                "target.runtime is cuda, but PyTorch detects no GPU: run the job on a machine that "
                "has one, or set target.runtime to onnxruntime"
            )
        self._batch_size = target.batch
        self.hardware = (
            f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, CUDA graph, float32, "
            f"batch {target.batch}"
        )

    def measure_latencies_ms(
        self, onnx_paths: Sequence[Path], max_rounds: int, seconds: float
    ) -> list[float]:
        """Return the median latency of the bundle in each ONNX file's directory."""
        networks = [fold_norms(read_bundle(path.parent).network)[0] for path in onnx_paths]
        timers = [
            _CudaGraphTimer(network, (self._batch_size, *network.input_shape))
            for network in networks
        ]
        return time_interleaved(timers, max_rounds, seconds)

    def measure_layers_ms(self, geometry: Geometry, widths: Sequence[WidthPair]) -> list[float]:
        """Return the latency of one layer of this geometry at each (input, output) width."""
        return [
            self._measure_layer_ms(geometry, in_channels or out_channels, out_channels)
            for in_channels, out_channels in widths
        ]

    def _measure_layer_ms(self, geometry: Geometry, in_channels: int, out_channels: int) -> float:
        layer = _build_layer(geometry, in_channels, out_channels)
        input_shape = get_input_shape(geometry, in_channels, self._batch_size)
        timer = _CudaGraphTimer(layer, input_shape, LAYER_REPEATS)
        return time_interleaved([timer], MIN_ROUNDS, 0)[0] / LAYER_REPEATS


class _CudaGraphTimer:
    """A captured CUDA graph. It keeps the module and the input alive for the graph's pointers."""

    def __init__(
        self, module: nn.Module, input_shape: Sequence[int], repeat_count: int = 1
    ) -> None:
        self._module = module.eval().to("cuda", memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._input = torch.ones(*input_shape, device="cuda")
        if len(input_shape) == 4:
            self._input = self._input.contiguous(memory_format=torch.channels_last)
        self._graph = torch.cuda.CUDAGraph()
        _run_module(self._module, self._input, WARMUP_RUNS)
        with torch.cuda.graph(self._graph):
            _run_module(self._module, self._input, repeat_count)

    def __call__(self) -> float:
        """Return the seconds of one replay on the GPU's clock, which a busy CPU does not affect."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000


@torch.no_grad()
def _run_module(module: Callable[[Tensor], Tensor], inputs: Tensor, repeat_count: int) -> None:
    for _ in range(repeat_count):
        module(inputs)


def _build_layer(geometry: Geometry, in_channels: int, out_channels: int) -> nn.Module:
    if geometry.kind == "linear":
        return nn.Linear(in_channels, out_channels)
    if geometry.kind == "activation":
        return nn.Sigmoid()
    kernel_height, kernel_width = geometry.kernel
    kernel_size = (kernel_height, kernel_width)
    stride = (geometry.stride[0], geometry.stride[1])
    padding = ((kernel_height - 1) // 2, (kernel_width - 1) // 2)
    if geometry.kind == "pool":
        return nn.MaxPool2d(kernel_size, stride, padding)
    groups = in_channels if geometry.kind == "depthwise" else 1
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, groups=groups)
