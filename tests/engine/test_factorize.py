"""Low-rank factorization of convolutions into inverted residual blocks."""

import pytest
import torch
from torch import nn

from netlathe.errors import InputError
from netlathe.graph.capture import capture_network
from netlathe.graph.summary import count_macs
from netlathe.plan import Invert, Narrow, Volterra
from netlathe.surgery.apply import apply_edits, edit_structure
from netlathe.surgery.channel_importance import order_channels
from netlathe.surgery.low_rank_factorization import LowRankFactorization, SecondMoments
from netlathe.surgery.parent import ParentStatistics
from support.tiny_models import generate_smooth_images
from tests.engine.output_error import compute_output_error


def reconstruct_weight(factors):
    return torch.einsum("or,ir,tr->oit", *factors)


def test_factorization_recovers_low_rank_weight():
    torch.manual_seed(0)
    weight = reconstruct_weight([torch.randn(n, 5) for n in (24, 16, 9)])
    factorization = LowRankFactorization(
        weight, SecondMoments(*(torch.eye(n) for n in (24, 16, 9)))
    )
    assert (
        reconstruct_weight(factorization.compute_factors(8)) - weight
    ).norm() < 0.02 * weight.norm()


def test_factorization_prioritizes_sensitive_outputs_and_losses_bound_error():
    torch.manual_seed(0)
    weight = torch.randn(32, 16, 9)
    fisher = torch.diag((torch.arange(32) < 4).float())
    factorization = LowRankFactorization(weight, SecondMoments(fisher, torch.eye(16), torch.eye(9)))
    error = (reconstruct_weight(factorization.compute_factors(24)) - weight).square().sum((1, 2))
    assert error[:4].mean() < 0.25 * error[4:].mean()
    assert error[:4].sum() / 2 < factorization.losses[24] < factorization.losses[0] / 2
    assert factorization.losses[-1] == 0


@pytest.fixture
def parent(get_tiny_network, device):
    return ParentStatistics(
        get_tiny_network("residual").to(device), generate_smooth_images(256).to(device)
    )


def compute_error(parent, network):
    return compute_output_error(network, parent.network, generate_smooth_images(128, seed=1))


@pytest.mark.parametrize(
    ("edit", "expected_groups"),
    [
        (Invert(layer="mix.0", channels=192, linear=True), [1, 192, 1]),
        (Invert(layer="mix.0", expansion=8), [1, 384, 1]),
        (Invert(layer="mix.0", channels=32, linear=True, depthwise=False), [1, 1]),
        (Invert(layer="middle.shortcut.0", channels=64), [1, 1]),
        (Invert(layer="stem.0", channels=27, linear=True, depthwise=False), [1, 1]),
    ],
)
def test_block_of_sufficient_rank_approximates_outputs(parent, edit, expected_groups):
    network = apply_edits(parent, [edit], {})
    block = [
        layer
        for name, layer in network.weighted_layers.items()
        if name.partition(":")[0] == edit.layer
    ]
    assert [layer.groups for layer in block] == expected_groups
    assert any("relu6" in name for name in network.nodes) != edit.linear
    assert compute_error(parent, network) < (0.1 if edit.linear else 0.15)  # ReLU6 clips the tails
    with pytest.raises(InputError, match="not yet inverted"):
        apply_edits(ParentStatistics(network, parent.images), [edit], {})


def test_factorized_stem_supports_volterra_and_further_pruning(parent):
    stem = Invert(layer="stem.0", channels=27, linear=True, depthwise=False)
    factorized = ParentStatistics(
        apply_edits(parent, [stem, Volterra(layer="stem.0:expand")], {}), parent.images
    )
    pruned = apply_edits(factorized, [Narrow(layer="stem.0:expand", channels=24)], {})
    assert compute_error(parent, factorized.network) < 0.1 and compute_error(parent, pruned) < 0.5


def test_pruned_linear_block_is_factorized_again(parent):
    def factorize_at_rank(rank):
        return apply_edits(parent, [Invert(layer="mix.0", channels=rank, linear=True)], {})

    high_rank = ParentStatistics(factorize_at_rank(96), parent.images)
    channel_orders = order_channels(high_rank.network, [high_rank.images]).orders
    pruned = apply_edits(high_rank, [Narrow(layer="mix.0:expand", channels=32)], channel_orders)
    assert compute_error(parent, pruned) < 1.2 * compute_error(parent, factorize_at_rank(32))


def test_factorization_has_lower_error_and_fewer_macs_than_pruning(parent):
    channel_orders = order_channels(parent.network, [parent.images]).orders
    pruned = apply_edits(parent, [Narrow(layer="middle.branch.0.0", channels=6)], channel_orders)
    edits = [Invert(layer=f"middle.branch.{n}.0", channels=24, linear=True) for n in (0, 1)]
    inverted = apply_edits(parent, edits, channel_orders)
    assert count_macs(inverted) < count_macs(pruned)
    assert compute_error(parent, inverted) < compute_error(parent, pruned)


def test_depthwise_convolution_pruned_to_one_channel_cannot_be_factorized():
    convolutions = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 8, 1, groups=4), nn.Conv2d(8, 8, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    network = capture_network(nn.Sequential(*convolutions, *head).eval(), (3, 8, 8))
    with pytest.raises(InputError, match="cannot invert '1'"):
        edit_structure(network, [Narrow(layer="0", channels=1), Invert(layer="1")], {})
