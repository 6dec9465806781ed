"""Graph capture, channel coupling and block detection."""

import copy

import pytest
import torch
from torch import nn

from netlathe.errors import InputError
from netlathe.graph.blocks import find_residual_branches, find_stages
from netlathe.graph.capture import capture_network
from netlathe.graph.coupling import ChannelCoupling
from netlathe.graph.operators import resolve_operator
from netlathe.graph.summary import count_macs, count_params, describe_layers
from netlathe.tasks.head import extract_logits_network
from support.tiny_models import IMAGE_SIZE, LambdaModule, build_tiny_module, generate_smooth_images

INPUT_SHAPE = (3, IMAGE_SIZE, IMAGE_SIZE)


@pytest.mark.parametrize("batch_size", [1, 5])
def test_captured_network_matches_module_outputs(topology, get_tiny_network, batch_size):
    images = generate_smooth_images(batch_size)
    module = build_tiny_module(topology)
    network = get_tiny_network(topology)
    torch.testing.assert_close(network(images), module(images))
    assert count_params(network) == count_params(module)


def test_capture_and_counting_do_not_modify_model():
    module = build_tiny_module("residual").train()
    module_state = copy.deepcopy(module.state_dict())
    network = capture_network(module, INPUT_SHAPE).train()
    captured_state = copy.deepcopy(network.state_dict())
    describe_layers(network)
    torch.testing.assert_close(module.state_dict(), module_state, rtol=0, atol=0)
    torch.testing.assert_close(network.state_dict(), captured_state, rtol=0, atol=0)
    assert module.training and network.training


def test_recapture_at_another_image_size_keeps_node_names(get_tiny_network):
    larger = capture_network(get_tiny_network("residual"), (3, 32, 32))
    assert list(larger.nodes) == list(get_tiny_network("residual").nodes)
    assert larger.sample_shapes["stem.0"] == (32, 16, 16)


def test_count_macs_matches_formula():
    module = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.Conv2d(8, 8, 3, 1, 1, groups=8),
        nn.Flatten(),
        nn.Linear(512, 2),
    )
    assert count_macs(capture_network(module, INPUT_SHAPE)) == 64 * 8 * 27 + 64 * 8 * 9 + 512 * 2


def test_residual_stream_is_one_channel_group(get_tiny_network):
    groups = ChannelCoupling(get_tiny_network("residual")).groups
    assert {name: sorted(group.producers) for name, group in groups.items()} == {
        "stem.0": ["stem.0"],
        "middle.branch.0.0": ["middle.branch.0.0"],
        "middle.shortcut.0": ["middle.branch.1.0", "middle.shortcut.0"],
        "mix.0": ["block.branch.1.0", "mix.0"],
        "block.branch.0.0": ["block.branch.0.0"],
        "head": ["head"],
    }


def test_squeeze_excite_is_coupled_to_scaled_tensor(get_tiny_network):
    group = ChannelCoupling(get_tiny_network("squeeze_excite")).get_group("middle.expand")
    assert (group.producers, group.pinned) == (["middle.conv.0", "middle.expand"], None)


def test_chunked_and_concatenated_halves_share_one_group(get_tiny_network):
    coupling = ChannelCoupling(get_tiny_network("ghost"))
    group = coupling.groups["stem.0"]
    assert group.size == 16
    assert {name: coupling.count_output_channels(name, 5) for name in group.producers} == {
        "stem.0": 10,
        "middle.conv.0": 10,
        "middle.primary.0": 5,
    }


def test_unequal_split_pins_channels():
    module = LambdaModule(
        lambda m, x: m.last(m.first(x).split([2, 6], 1)[1]),
        first=nn.Conv2d(3, 8, 1),
        last=nn.Conv2d(6, 4, 1),
    )
    assert "split_with_sizes" in ChannelCoupling(
        capture_network(module, INPUT_SHAPE)
    ).get_pin_reason("first")


def test_auxiliary_head_is_removed():
    module = LambdaModule(
        lambda m, x: (m.head(y := m.conv(x).mean((2, 3))), m.aux(y)),
        conv=nn.Conv2d(3, 8, 1),
        head=nn.Linear(8, 5),
        aux=nn.Linear(8, 4),
    )
    network = extract_logits_network(capture_network(module, INPUT_SHAPE))
    images = generate_smooth_images(2)
    assert list(network.weighted_layers) == ["conv", "head"]
    torch.testing.assert_close(network(images), module(images)[0])


@pytest.mark.parametrize(
    ("name", "expected_reasons"),
    [
        ("plain", {"head.3": "output"}),
        ("concatenating", {"head": "output"}),
        ("depthwise", {"head": "output"}),
        ("spatial_attention", {"middle.gate": "only one", "head": "output"}),
        ("channels_last", {"head": "output"}),
        ("ghost", {"head": "output"}),
        ("group_norm", {"middle.gate": "only one", "head": "output"}),
        ("transformer", {"stem.0": "reshape", "middle.qkv": "reshape", "head": "output"}),
        ("shuffle", {"stem.0": "reshape", "middle.branch.1.0": "reshape", "head": "output"}),
    ],
)
def test_pinned_layers_report_reason(get_tiny_network, name, expected_reasons):
    reasons = {
        layer.name: layer.pinned
        for layer in describe_layers(get_tiny_network(name))
        if layer.pinned
    }
    assert reasons.keys() == expected_reasons.keys()
    assert all(fragment in reasons[layer] for layer, fragment in expected_reasons.items())


def test_residual_branches_and_stages_are_detected(get_tiny_network):
    network = get_tiny_network("residual")
    assert [branch.layers for branch in find_residual_branches(network)] == [
        ("middle.branch.0.0", "middle.branch.1.0"),
        ("block.branch.0.0", "block.branch.1.0"),
    ]
    assert [len(stage.convs) for stage in find_stages(network)] == [1, 3, 1, 2]


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: torch.fft.fft2(m.conv(x)).abs(), "aten.fft_fft2"),
        (lambda m, x: m.conv(x) if x.sum() > 0 else -m.conv(x), "branch on the values"),
        (lambda m, x: m.conv(x).view(-1, 7), "does not run on 3 x 16 x 16"),
        (lambda m, x: x.mean((2, 3)), "no convolution"),
    ],
)
def test_capture_rejects_unsupported_model_with_cause(forward, message):
    with pytest.raises(InputError, match=message):
        capture_network(LambdaModule(forward, conv=nn.Conv2d(3, 4, 1)), INPUT_SHAPE)


@pytest.mark.parametrize(
    "op", ["aten.from_file.default", "aten.relu_.default", "os.system", "aten.relu.__class__", ""]
)
def test_operator_outside_allowlist_is_rejected(op):
    with pytest.raises(InputError, match="cannot run"):
        resolve_operator(op)
