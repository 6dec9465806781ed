"""Multiply-adds match PyTorch's flop counter on the source module."""

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from netlathe.graph.capture import capture_network
from netlathe.graph.summary import count_macs
from support.tiny_models import IMAGE_SIZE, LambdaModule, build_tiny_module

# Each maps (batch, 8, SIZE, SIZE) to any shape.
MODULE_FACTORIES = {
    "transposed": lambda: nn.ConvTranspose2d(8, 6, 4, stride=2, padding=1, groups=2),
    "conv1d": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(8, 4, 5)),
    "matmul": lambda: LambdaModule(lambda m, x: x.flatten(2).transpose(1, 2) @ x.flatten(2)),
    "einsum": lambda: LambdaModule(lambda m, x: torch.einsum("bchw,bdhw->bcd", x, x)),
    "multihead": lambda: LambdaModule(
        lambda m, x: m.attention(*[x.flatten(2).transpose(1, 2)] * 3)[0],
        attention=nn.MultiheadAttention(8, 2, batch_first=True),
    ),
}


def count_expected_macs(module):
    # The counter omits fused attention. Gradients are enabled, which keeps modules off that path.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module(torch.zeros(1, 3, IMAGE_SIZE, IMAGE_SIZE))
    return counter.get_total_flops() // 2


def test_topology_macs_match_flop_counter(topology, get_tiny_network):
    assert count_macs(get_tiny_network(topology)) == count_expected_macs(
        build_tiny_module(topology)
    )


@pytest.mark.parametrize("name", MODULE_FACTORIES)
def test_operator_macs_match_flop_counter(name):
    module = nn.Sequential(nn.Conv2d(3, 8, 1), MODULE_FACTORIES[name]()).eval()
    expected = count_expected_macs(module)
    assert (
        count_macs(capture_network(module, (3, IMAGE_SIZE, IMAGE_SIZE)))
        == expected
        > 2 * 24 * IMAGE_SIZE**2
    )
