"""Measured layer latencies, cached by hardware, target and layer geometry.

All grids of one target share a cache entry, because every cache operation takes a lock and every
store an fsync. Concurrent steps can overwrite each other's additions, which are then timed again.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import TypeAdapter

from netlathe.cache import Cache, compute_cache_key
from netlathe.latency.base_meter import LatencyMeter
from netlathe.latency.latency_model import choose_grid_widths
from netlathe.latency.layer_shape import LayerShape, collect_width_pairs
from netlathe.target import Geometry, Target

GRIDS_FILENAME = "grids.json"
MAX_CACHED_GRIDS = 2000  # the oldest are discarded


@dataclass(frozen=True)
class MeasuredGrid:
    """The latencies of one layer geometry: `latencies_ms[input index][output index]`."""

    geometry: Geometry
    inputs: list[int]
    outputs: list[int]
    latencies_ms: list[list[float]]


_GRID_LIST = TypeAdapter(list[MeasuredGrid])


class GridCache:
    """The grids of one target, which times only the widths that no earlier call has covered."""

    def __init__(self, cache: Cache, meter: LatencyMeter, target: Target) -> None:
        self._cache = cache
        self._meter = meter
        self._key = compute_cache_key("latency grids", meter.hardware, target.model_dump())

    def get_grids(self, layers: Iterable[LayerShape]) -> dict[Geometry, MeasuredGrid]:
        """Return for each geometry among `layers` a grid that covers their widths."""
        width_pairs = collect_width_pairs(layers)
        has_changed = False
        for geometry, pairs in width_pairs.items():
            cached = self._grids.get(geometry, MeasuredGrid(geometry, [], [], []))
            inputs, outputs = choose_grid_widths(pairs, self._meter.channel_multiple)
            inputs = _extend_axis(cached.inputs, inputs)
            outputs = _extend_axis(cached.outputs, outputs)
            if (inputs, outputs) != (cached.inputs, cached.outputs):
                self._grids[geometry] = self._extend_grid(cached, inputs, outputs)
                has_changed = True
        if has_changed:
            self._store_grids()
        return {geometry: self._grids[geometry] for geometry in width_pairs}

    def _extend_grid(
        self, grid: MeasuredGrid, inputs: list[int], outputs: list[int]
    ) -> MeasuredGrid:
        cached_values = (value for row in grid.latencies_ms for value in row)
        latencies = dict(zip(product(grid.inputs, grid.outputs), cached_values, strict=True))
        missing_pairs = [pair for pair in product(inputs, outputs) if pair not in latencies]
        new_values = self._meter.measure_layers_ms(grid.geometry, missing_pairs)
        latencies.update(zip(missing_pairs, new_values, strict=True))
        rows = [[latencies[in_width, out_width] for out_width in outputs] for in_width in inputs]
        return MeasuredGrid(grid.geometry, inputs, outputs, rows)

    @cached_property
    def _grids(self) -> dict[Geometry, MeasuredGrid]:
        with TemporaryDirectory() as directory:
            if not self._cache.fetch_entry(self._key, Path(directory)):
                return {}
            grids = _GRID_LIST.validate_json(Path(directory, GRIDS_FILENAME).read_bytes())
        return {grid.geometry: grid for grid in grids}

    def _store_grids(self) -> None:
        grids = list(self._grids.values())[-MAX_CACHED_GRIDS:]
        with TemporaryDirectory() as directory:
            Path(directory, GRIDS_FILENAME).write_bytes(_GRID_LIST.dump_json(grids))
            self._cache.store_entry(self._key, Path(directory), replace=True)


def _extend_axis(cached: Sequence[int], required: Sequence[int]) -> list[int]:
    """Add only widths outside the cached range, so that estimates inside it stay the same."""
    outside = [width for width in required if not (cached and cached[0] <= width <= cached[-1])]
    return sorted([*cached, *outside])
