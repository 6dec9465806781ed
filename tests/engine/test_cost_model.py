"""The latency model, the cache of measured layer latencies, and the planner's cost model."""

import pytest
import torch

from netlathe.cache import Cache
from netlathe.latency.cost_model import CostModel
from netlathe.latency.grid_cache import GridCache
from netlathe.latency.latency_model import fit_calibration
from netlathe.latency.layer_shape import LayerShape
from netlathe.latency.timing import OnnxRuntimeMeter
from netlathe.search.allocation import Allocator
from netlathe.surgery.batch_norm import fold_norms
from netlathe.target import Geometry, Target

CONV = Geometry("conv", (3, 3), (1, 1), (4, 4))
DEPTHWISE = CONV._replace(kind="depthwise")


class RecordingMeter(OnnxRuntimeMeter):
    """The real meter, with a record of the layers that it has timed."""

    def __init__(self, target):
        super().__init__(target)
        self.timed_layers = []

    def measure_layers_ms(self, geometry, widths):
        self.timed_layers += [LayerShape(geometry, *pair) for pair in widths]
        return super().measure_layers_ms(geometry, widths)


@pytest.fixture
def request_grids(tmp_path):
    """A function that acts as a new step: it returns the grids, and the layers that it timed."""

    def run_step(*layers, batch_size=1):
        target = Target(batch=batch_size)
        meter = RecordingMeter(target)
        grids = GridCache(Cache(tmp_path, 10**6), meter, target).get_grids(layers)
        return grids, meter.timed_layers

    return run_step


def test_narrower_layers_reuse_the_cached_grids(request_grids):
    grids, timed_layers = request_grids(LayerShape(CONV, 96, 96), LayerShape(DEPTHWISE, 0, 96))
    assert {layer.geometry for layer in timed_layers} == {CONV, DEPTHWISE}
    assert request_grids(LayerShape(CONV, 40, 80)) == ({CONV: grids[CONV]}, [])


def test_only_uncovered_widths_and_geometries_are_timed(request_grids, tmp_path):
    original = request_grids(LayerShape(CONV, 96, 96))[0][CONV]
    layers = LayerShape(CONV, 48, 112), LayerShape(DEPTHWISE, 0, 32)
    grids, timed_layers = request_grids(*layers)
    assert {layer.out_channels for layer in timed_layers if layer.geometry == CONV} == {112}
    assert [row[:-1] for row in grids[CONV].latencies_ms] == original.latencies_ms
    assert request_grids(*layers) == (grids, [])
    assert len(list(tmp_path.glob("entries/*"))) == 1


def test_grids_are_not_shared_between_targets(request_grids):
    layer = LayerShape(CONV, 32, 32)
    _, timed_layers = request_grids(layer)
    assert request_grids(layer, batch_size=2)[1] == timed_layers


@pytest.mark.parametrize(
    ("measured_ms", "expected_half_size_ms"),
    [
        (5, 1 + 2),  # faster than its layers, which are scaled down
        (13, 1 + 5 + 2 / 4),  # 2 ms of fetching weights
        (21, 1 + 5 + 4 / 4 + 6),  # fetching is limited to 4 ms, and the other 6 ms are fixed
    ],
)
def test_calibration_reproduces_the_measured_latency(measured_ms, expected_half_size_ms):
    calibration = fit_calibration(measured_ms, 10, 1000, call_ms=1, max_fetch_ms_per_byte=0.004)
    assert calibration.estimate_latency_ms(10, 1000) == pytest.approx(measured_ms)
    assert calibration.estimate_latency_ms(5, 500) == pytest.approx(expected_half_size_ms)


@pytest.mark.parametrize("latency_ms", [0, 0.01, 100])
def test_unedited_network_costs_one_after_its_grids_are_extended(
    get_tiny_network, tmp_path, latency_ms
):
    network = fold_norms(get_tiny_network("residual"))[0]
    cost_model = CostModel(network, "latency", Cache(tmp_path, 10**6), latency_ms)
    # Inverted blocks are wider than the network's layers, and this loss rules all of them out.
    term_losses = {"block.branch.0.0": torch.ones(8)}
    allocation = next(Allocator(network, {}, cost_model, ["invert"], (), term_losses).trace_path())
    assert (allocation.edits, allocation.cost_fraction) == ((), pytest.approx(1))
