"""Channel importance, the allocation path and model selection."""

import pytest
import torch
from torch import nn

from netlathe.cache import Cache
from netlathe.graph.capture import capture_network
from netlathe.graph.summary import count_macs
from netlathe.latency.cost_model import CostModel
from netlathe.latency.timing import detect_vector_width
from netlathe.report import ModelReport
from netlathe.search.allocation import Allocator
from netlathe.search.frontier import explain_unmet_goal, is_on_frontier, recommend_model
from netlathe.search.rewrites import predict_crop_losses, predict_rank_losses
from netlathe.spec import Goal
from netlathe.surgery.apply import edit_structure
from netlathe.surgery.batch_norm import fold_norms
from netlathe.surgery.channel_importance import _select_greedily, order_channels
from netlathe.surgery.factorize import factorize_weight
from netlathe.surgery.parent import ParentStatistics
from support.tiny_models import (
    IMAGE_SIZE,
    build_conv_block,
    build_residual_block,
    generate_smooth_images,
)

ALL_OPERATIONS = ["stretch", "narrow", "split", "drop", "invert"]


def make_model_report(name, score, latency_ms, params=1000):
    sizes = {"params": params, "macs": 1, "file_bytes": 1}
    return ModelReport(name=name, onnx="", latency_ms=latency_ms, val_score=score, **sizes)


def test_greedy_order_matches_explicit_covariance_deflation():
    torch.manual_seed(0)
    s, f = (samples @ samples.mT for samples in torch.randn(2, 3, 12, 30))
    order, gains = _select_greedily(s, f)
    assert 2 * gains.sum() == pytest.approx(float((s * f).sum()), rel=1e-3)
    s, f = s.double(), f.double()
    remaining_channels = list(range(12))
    for channel, gain in zip(order.tolist(), gains.tolist(), strict=True):
        scores = {c: float(((s @ f @ s)[:, c, c] / s[:, c, c]).sum()) for c in remaining_channels}
        assert channel == max(scores, key=scores.get)
        assert 2 * gain == pytest.approx(scores[channel], rel=1e-2)
        s = s - s[:, :, channel, None] * s[:, None, channel] / s[:, channel, channel, None, None]
        remaining_channels.remove(channel)


@torch.no_grad()
@pytest.mark.parametrize(
    ("in_channels", "out_channels", "kernel_size"), [(24, 8, 1), (8, 24, 1), (3, 16, 3)]
)
def test_rank_losses_match_the_full_decomposition(in_channels, out_channels, kernel_size):
    torch.manual_seed(0)
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)
    head = nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(out_channels, 7)
    module = nn.Sequential(nn.Conv2d(3, in_channels, 1), nn.ReLU(), conv, *head)
    parent = ParentStatistics(
        capture_network(module.eval(), (3, IMAGE_SIZE, IMAGE_SIZE)), generate_smooth_images(32)
    )
    inputs = module[:2](parent.images)
    expected = factorize_weight(
        conv, IMAGE_SIZE**2, conv.weight, inputs, parent.fisher["2"], False
    ).losses
    losses = predict_rank_losses(parent)["2"]
    torch.testing.assert_close(losses / expected[0], expected / expected[0], rtol=1e-3, atol=1e-5)


@pytest.fixture
def parent_model(topology, get_tiny_network):
    torch.manual_seed(0)
    return ParentStatistics(get_tiny_network(topology), generate_smooth_images(128))


@pytest.fixture
def trace_path(parent_model, tmp_path):
    """A function that returns each allocation of a path, with the network that it produces."""
    network = parent_model.network
    importance = order_channels(network, [generate_smooth_images(128)])

    def trace_allocations(cost, operations, ignored_layers=(), loss_scale=1):
        cost_model = CostModel(network, cost, Cache(tmp_path, 10**6))
        losses = {name: loss_scale * curve for name, curve in importance.losses.items()}
        curves = predict_rank_losses(parent_model, ignored_layers) if "invert" in operations else {}
        term_losses = {name: loss_scale * curve for name, curve in curves.items()}
        crop_losses = (
            predict_crop_losses(parent_model, ignored_layers) if "narrow" in operations else {}
        )
        allocator = Allocator(
            network, losses, cost_model, operations, ignored_layers, term_losses, crop_losses
        )
        return {
            allocation: edit_structure(network, allocation.edits, importance.orders).network
            for allocation in allocator.trace_path()
        }

    return trace_allocations


def test_each_allocation_applies_and_has_its_predicted_cost(parent_model, trace_path):
    network = parent_model.network
    path = trace_path("macs", ALL_OPERATIONS)
    fractions = [count_macs(edited) / count_macs(network) for edited in path.values()]
    assert fractions == pytest.approx([allocation.cost_fraction for allocation in path])
    pinned_fraction = sum(network.operator_macs.values()) / count_macs(network)
    assert fractions[-1] - pinned_fraction < (fractions[0] - pinned_fraction) / 2


@pytest.mark.parametrize("operation", ["narrow", "split", "drop", "invert"])
def test_only_allowed_operations_are_planned(trace_path, operation):
    allocations = trace_path("params", [operation])
    assert {edit.op for allocation in allocations for edit in allocation.edits} == {operation}


def test_path_is_invariant_to_the_loss_scale(trace_path):
    expected = trace_path("macs", ["narrow"])
    assert list(trace_path("macs", ["narrow"], loss_scale=2**-30)) == list(expected)


def test_latency_plans_use_multiples_of_the_vector_width(trace_path):
    networks = trace_path("latency", ALL_OPERATIONS).values()
    assert {
        network.layers_by_name["mix.0"].out_channels % detect_vector_width() for network in networks
    } == {0}


def test_ignored_layers_keep_their_shape(parent_model, trace_path):
    network = parent_model.network
    ignored_layers = network.match_layers(["block.branch.1", "st*"])
    assert ignored_layers == ["stem.0", "block.branch.1.0"]
    for edited in trace_path("macs", ALL_OPERATIONS, ignored_layers).values():
        assert all(
            str(edited.layers_by_name[name]) == str(network.layers_by_name[name])
            for name in ignored_layers
        )


def test_identical_branches_are_dropped_one_at_a_time(tmp_path):
    torch.manual_seed(0)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 7)
    module = nn.Sequential(
        build_conv_block(3, 32), *(build_residual_block(32) for _ in range(3)), *head
    )
    network = fold_norms(capture_network(module.eval(), (3, IMAGE_SIZE, IMAGE_SIZE)))[0]
    losses = {f"{index}.branch.0.0": torch.linspace(1, 0, 33) for index in (1, 2, 3)}
    cost_model = CostModel(network, "macs", Cache(tmp_path, 10**6))
    path = Allocator(network, losses, cost_model, ["drop"]).trace_path()
    assert [len(allocation.edits) for allocation in path] == [0, 1, 2, 3]


def test_frontier_considers_score_latency_and_size():
    models = [
        make_model_report("baseline", 0.97, 10),
        make_model_report("faster", 0.96, 2),
        make_model_report("dominated", 0.96, 3),
        make_model_report("smaller", 0.90, 5, params=10),
    ]
    assert [model.name for model in models if not is_on_frontier(model, models)] == ["dominated"]
    assert recommend_model(models, Goal()) == (models[1], True)
    assert recommend_model(models, Goal(max_accuracy_drop=0.005)) == (models[0], False)
    assert recommend_model(models, Goal(minimize="params", max_accuracy_drop=0.1)) == (
        models[3],
        True,
    )


def test_accuracy_is_maximized_under_limits_or_the_nearest_model_is_reported():
    models = [
        make_model_report("baseline", 0.97, 10),
        make_model_report("medium", 0.95, 3),
        make_model_report("fast", 0.9, 1),
    ]
    assert recommend_model(models, Goal(maximize="accuracy", max_latency_ms=4)) == (models[1], True)
    goal = Goal(maximize="accuracy", max_latency_ms=0.5)
    assert recommend_model(models, goal) == (models[2], False)
    assert explain_unmet_goal(models[2], models[0], goal).endswith("fast, has 1 ms, over 0.5 ms.")


def test_minimum_class_recall_excludes_a_faster_model():
    models = [
        make_model_report("baseline", 0.97, 10),
        make_model_report("high-recall", 0.965, 3),
        make_model_report("fast", 0.97, 1),
    ]
    for model, recall in zip(models, (0.95, 0.92, 0.6), strict=True):
        model.val_classes = {"crack": (recall, 1.0)}
    assert recommend_model(models, Goal(min_recall={"crack": 0.9})) == (models[1], True)
    assert recommend_model(models, Goal(min_precision={"crack": 0.9})) == (models[2], True)
