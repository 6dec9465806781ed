"""The latency model that cost tables and the planner's cost model share. Imports no torch.

A layer's latency is interpolated in a grid of measured widths. A network's latency is the sum over
its layers, calibrated against the measured latency of one whole network.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

# The runtime has a separate kernel for inputs of up to this many channels, and does not pad them.
MAX_IMAGE_CHANNELS = 4
# Widths that a grid includes below its largest ones, besides the first multiples of the vector.
GRID_INPUT_WIDTHS = (64, 256)
GRID_OUTPUT_WIDTHS = (64, 128, 512)

WidthPair = tuple[int, int]  # input and output channels; the input is 0 for a per-channel layer


def pad_output_widths(widths: ArrayLike, channel_multiple: int) -> np.ndarray:
    """Return the widths that the runtime computes: the next multiples of `channel_multiple`."""
    return -(-np.asarray(widths) // channel_multiple) * channel_multiple


def pad_input_widths(widths: ArrayLike, channel_multiple: int) -> np.ndarray:
    """Return input widths padded like output widths, except for an image's few channels."""
    is_unpadded = np.asarray(widths) <= MAX_IMAGE_CHANNELS
    return np.where(is_unpadded, widths, pad_output_widths(widths, channel_multiple))


def choose_grid_widths(
    width_pairs: Iterable[WidthPair], channel_multiple: int
) -> tuple[list[int], list[int]]:
    """Return the input and output widths of a grid that covers `width_pairs`."""
    inputs, outputs = zip(*width_pairs, strict=True)
    padded_inputs = pad_input_widths(inputs, channel_multiple).tolist()
    max_input = max(padded_inputs)
    max_output = int(pad_output_widths(max(outputs), channel_multiple))
    grid_inputs = {min(*padded_inputs, channel_multiple), max_input}
    grid_inputs |= {width for width in (channel_multiple, *GRID_INPUT_WIDTHS) if width < max_input}
    grid_outputs = {channel_multiple, 2 * channel_multiple, max_output}
    grid_outputs |= {width for width in GRID_OUTPUT_WIDTHS if width < max_output}
    return sorted(grid_inputs), sorted(grid_outputs)


def compute_interpolation_weights(grid_widths: Sequence[int], widths: ArrayLike) -> np.ndarray:
    """Return weights of shape (widths, grid widths) that interpolate along one axis of a grid.

    Latency is linear between two grid widths, and proportional to the width outside the grid.
    """
    widths = np.asarray(widths)
    if grid_widths[0] == 0:  # the input axis of a per-channel layer
        return np.ones((len(widths), 1))
    clipped = widths.clip(grid_widths[0], grid_widths[-1])
    weights = [np.interp(clipped, grid_widths, row) for row in np.eye(len(grid_widths))]
    return (np.array(weights) * (widths / clipped)).T


@dataclass(frozen=True)
class Calibration:
    """The map from the sum of a network's layer latencies to the network's latency."""

    fixed_ms: float = 0.0  # the call, and whatever else no edit changes
    layer_scale: float = 1.0
    fetch_ms: float = 0.0  # to fetch weights, which a layer timed alone has in the CPU's cache
    weight_bytes: int = 1  # of the network that `fetch_ms` applies to

    def estimate_latency_ms(self, layer_sum_ms: float, weight_bytes: int) -> float:
        """Return the estimated latency of a network."""
        # A smaller network has fewer weights to fetch, and more of them stay in the CPU's cache.
        size_ratio = weight_bytes / self.weight_bytes
        fetch_ms = self.fetch_ms * size_ratio * min(size_ratio, 1)
        return self.fixed_ms + self.layer_scale * layer_sum_ms + fetch_ms


def fit_calibration(
    measured_ms: float,
    layer_sum_ms: float,
    weight_bytes: int,
    call_ms: float,
    max_fetch_ms_per_byte: float = math.inf,
) -> Calibration:
    """Return the calibration under which a network's estimate equals its measured latency.

    A network faster than the sum of its layers scales them down. The excess of a slower one is
    attributed to fetching weights, up to `max_fetch_ms_per_byte`, and the remainder is fixed.
    """
    call_ms = min(call_ms, measured_ms / 2)
    compute_ms = measured_ms - call_ms
    excess_ms = max(compute_ms - layer_sum_ms, 0)
    fetch_ms = min(excess_ms, max_fetch_ms_per_byte * weight_bytes)
    return Calibration(
        fixed_ms=call_ms + excess_ms - fetch_ms,
        layer_scale=min(compute_ms / layer_sum_ms, 1),
        fetch_ms=fetch_ms,
        weight_bytes=weight_bytes,
    )
