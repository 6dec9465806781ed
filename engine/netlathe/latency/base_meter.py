"""The interface that each runtime implements to report latencies."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from netlathe.latency.latency_model import WidthPair
from netlathe.target import Geometry


class LatencyMeter(ABC):
    """A source of model and layer latencies for one target."""

    hardware: str  # what the latencies apply to, and whether they are measured or estimated
    channel_multiple: int  # the runtime pads channel counts to a multiple of it

    @abstractmethod
    def measure_latencies_ms(
        self, onnx_paths: Sequence[Path], max_rounds: int, seconds: float
    ) -> list[float]:
        """Return each model's latency for one batch, timed for `max_rounds` or about `seconds`."""

    @abstractmethod
    def measure_layers_ms(self, geometry: Geometry, widths: Sequence[WidthPair]) -> list[float]:
        """Return the latency of one layer of this geometry at each (input, output) width."""
