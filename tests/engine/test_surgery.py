"""Each surgery operation on each tiny topology."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from netlathe.errors import InputError
from netlathe.graph.capture import capture_network
from netlathe.graph.coupling import ChannelCoupling
from netlathe.graph.summary import count_macs, count_params
from netlathe.layers import VolterraConv2d
from netlathe.plan import Drop, Invert, Narrow, Resize, Split, Stretch, Volterra
from netlathe.surgery.apply import apply_edits, check_refinable, edit_structure
from netlathe.surgery.batch_norm import add_missing_norms, fold_norms
from netlathe.surgery.channel_importance import order_channels
from netlathe.surgery.parent import ParentStatistics
from netlathe.surgery.resize import get_internal_image_size
from support.tiny_models import IMAGE_SIZE, LambdaModule, generate_smooth_images
from tests.engine.output_error import HOLDOUT_IMAGES, compute_output_error

CALIBRATION_IMAGES = generate_smooth_images(512, seed=1)


class SurgeryFixture:
    """A network with the parent model and channel orders that edits need."""

    def __init__(self, network, device="cpu"):
        torch.manual_seed(0)
        self.network = network.to(device)
        self.parent = ParentStatistics(self.network, CALIBRATION_IMAGES.to(device))
        self.channel_orders = order_channels(self.parent.network, [self.parent.images]).orders
        groups = ChannelCoupling(self.parent.network).groups.values()
        self.prunable_groups = [group for group in groups if not group.pinned]

    def apply_edits(self, edits):
        return apply_edits(self.parent, edits, self.channel_orders)

    def compute_error(self, network):
        return compute_output_error(network, self.network)

    def make_edits(self, operation):
        groups = self.prunable_groups
        convs = {
            name: layer
            for name, layer in self.network.weighted_layers.items()
            if isinstance(layer, nn.Conv2d) and layer.groups == 1
        }
        splittable = [
            name
            for name, conv in convs.items()
            if conv.in_channels % 2 == conv.out_channels % 2 == 0
        ]
        return {
            "stretch": [Stretch(layer=group.name, factor=1.5) for group in groups],
            "narrow": [Narrow(layer=group.name, channels=group.size // 2) for group in groups],
            "split": [Split(layer=name, groups=2) for name in splittable],
            "drop": [Drop(layer="block.branch.0.0")],
            "invert": [Invert(layer=f"block.branch.{index}.0", expansion=2) for index in (0, 1)],
            "volterra": [Volterra(layer=name) for name in convs],
        }[operation]


@pytest.fixture
def surgery(topology, get_tiny_network, device):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield SurgeryFixture(get_tiny_network(topology), device)


def assert_finite_gradients(network):
    images = HOLDOUT_IMAGES.to(network.device)
    F.cross_entropy(network.train()(images), torch.arange(64, device=images.device) % 7).backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in network.parameters())
    network.eval()


@pytest.mark.parametrize("operation", ["stretch", "volterra"])
def test_growing_preserves_outputs(surgery, operation):
    grown = surgery.apply_edits(surgery.make_edits(operation))
    is_inexact = operation == "stretch" and any(
        group.is_pooled for group in surgery.prunable_groups
    )
    assert surgery.compute_error(grown) < (0.3 if is_inexact else 1e-3)
    assert count_params(grown) > 1.2 * count_params(surgery.network)
    assert_finite_gradients(grown)


@pytest.mark.parametrize("operation", ["narrow", "split", "drop", "invert"])
def test_refit_reduces_error_of_shrinking(surgery, operation):
    original_state = copy.deepcopy(surgery.network.state_dict())
    edits = surgery.make_edits(operation)
    shrunk = surgery.apply_edits(edits)
    unfitted = edit_structure(surgery.parent.network, edits, surgery.channel_orders).network
    assert count_params(shrunk) < 0.9 * count_params(surgery.network)
    assert surgery.compute_error(shrunk) < min(0.7 * surgery.compute_error(unfitted), 0.9)
    assert_finite_gradients(shrunk)
    torch.testing.assert_close(surgery.network.state_dict(), original_state, rtol=0, atol=0)


def test_operations_combine_and_result_can_be_refined_again(surgery):
    edits = [
        Volterra(layer="stem.0"),
        Split(layer="mix.0", groups=2),
        Stretch(layer="mix.0", factor=2),
        Narrow(layer="mix.0", channels=12),
        Drop(layer="block.branch.1.0"),
    ]
    edited = surgery.apply_edits(edits)
    assert isinstance(edited.layers_by_name["stem.0"], VolterraConv2d)
    assert (edited.layers_by_name["mix.0"].out_channels, edited.layers_by_name["mix.0"].groups) == (
        24,
        2,
    )
    assert not any(name.startswith("block.branch") for name in edited.nodes)

    nn.init.normal_(edited.layers_by_name["stem.0"].quadratic, std=0.01)
    second_surgery = SurgeryFixture(edited, edited.device)
    edited_twice = second_surgery.apply_edits(second_surgery.make_edits("narrow"))
    assert edited_twice.layers_by_name["mix.0"].out_channels == 12
    assert second_surgery.compute_error(edited_twice) < 0.9
    assert_finite_gradients(edited_twice)


def test_resizing_keeps_input_shape_or_is_rejected(surgery, topology):
    if topology in ("plain", "shuffle", "transformer"):  # their reshapes have constant sizes
        with pytest.raises(InputError, match="cannot be resized to 8 px"):
            surgery.apply_edits([Resize(size=8)])
        return
    resized = surgery.apply_edits([Resize(size=12)])
    resized_twice = SurgeryFixture(resized, resized.device).apply_edits([Resize(size=8)])
    assert count_macs(resized_twice) == pytest.approx(count_macs(surgery.network) / 4, rel=0.01)
    unfitted = edit_structure(surgery.parent.network, [Resize(size=12)], {}).network
    assert surgery.compute_error(resized) < 0.9 * surgery.compute_error(unfitted)
    assert_finite_gradients(resized_twice)


def test_resizing_keeps_aspect_ratio(get_tiny_network):
    wide = capture_network(get_tiny_network("residual"), (3, 16, 32))
    resized = apply_edits(
        ParentStatistics(wide, F.interpolate(CALIBRATION_IMAGES[:64], (16, 32))),
        [Resize(size=12)],
        {},
    )
    assert (resized.input_shape, get_internal_image_size(resized)) == ((3, 16, 32), 12)
    assert resized.sample_shapes["stem.0"][1:] == (6, 12)


@pytest.mark.parametrize("name", ["ghost", "channels_last", "group_norm"])
def test_permuting_channel_groups_preserves_outputs(get_tiny_network, name):
    folded = fold_norms(get_tiny_network(name))[0]
    for parameter in folded.parameters():  # a norm's scale is initially equal in all channels
        parameter.data *= 1 + torch.rand_like(parameter)
    coupling = ChannelCoupling(folded)
    editor = edit_structure(folded, [], {})
    prunable_groups = (group for group in coupling.groups.values() if not group.pinned)
    editor.select_channels(
        coupling,
        {
            group.name: torch.arange(group.size).view(group.block_count, -1).flip(1).flatten()
            for group in prunable_groups
        },
    )
    assert not editor.network.layers_by_name["stem.0"].weight.equal(
        folded.layers_by_name["stem.0"].weight
    )
    torch.testing.assert_close(
        editor.network(HOLDOUT_IMAGES), folded(HOLDOUT_IMAGES), rtol=1e-3, atol=1e-3
    )


def test_adding_missing_batch_norm_preserves_outputs(get_tiny_network):
    network = get_tiny_network("squeeze_excite")
    assert add_missing_norms(network, CALIBRATION_IMAGES) is network
    restored = add_missing_norms(fold_norms(network)[0], CALIBRATION_IMAGES[:64])
    assert count_params(restored) == count_params(network)
    torch.testing.assert_close(
        restored(HOLDOUT_IMAGES), network(HOLDOUT_IMAGES), rtol=1e-3, atol=1e-4
    )
    assert_finite_gradients(restored)


def test_pruning_duplicate_channels_preserves_outputs():
    torch.manual_seed(0)
    first = nn.Conv2d(3, 12, 3)
    with torch.no_grad():  # four filters, each repeated three times
        first.weight.copy_(first.weight[:4].repeat_interleave(3, 0))
        first.bias.copy_(first.bias[:4].repeat_interleave(3))
    module = nn.Sequential(
        first, nn.ReLU(), nn.Conv2d(12, 7, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )
    surgery = SurgeryFixture(capture_network(module, (3, IMAGE_SIZE, IMAGE_SIZE)))
    assert sorted((surgery.channel_orders["0"][:4] // 3).tolist()) == [0, 1, 2, 3]
    assert surgery.compute_error(surgery.apply_edits([Narrow(layer="0", channels=4)])) < 0.01


def test_grouping_recovers_permuted_block_structure():
    torch.manual_seed(0)
    middle = nn.Conv2d(8, 8, 3)
    with torch.no_grad():
        blocks = torch.block_diag(*torch.ones(2, 4, 4))[torch.randperm(8)][:, torch.randperm(8)]
        middle.weight *= blocks[..., None, None]
    head = [nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 7)]
    surgery = SurgeryFixture(
        capture_network(
            nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), middle, *head), (3, IMAGE_SIZE, IMAGE_SIZE)
        )
    )
    grouped = surgery.apply_edits([Split(layer="2", groups=2)])
    assert surgery.compute_error(grouped) < 1e-3
    assert list(grouped.nodes) == list(surgery.network.nodes)  # no gather at run time


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (Narrow(layer="stem", channels=4), "no layer 'stem': the nearest are stem.0"),
        (Narrow(layer="head", channels=4), "the network's output"),
        (Narrow(layer="stem.0", channels=6), "a multiple of 4"),
        (Narrow(layer="mix.0", channels=64), "up to 32"),
        (Split(layer="mix.0", groups=3), "a divisor of both"),
        (Split(layer="middle.0", groups=2), "an ungrouped convolution"),
        (Drop(layer="mix.0"), "a residual branch"),
        (Volterra(layer="head"), "choose a convolution"),
    ],
)
def test_invalid_edit_is_rejected_with_hint(get_tiny_network, edit, message):
    with pytest.raises(InputError, match=message):
        SurgeryFixture(get_tiny_network("grouped")).apply_edits([edit])


def test_model_without_applicable_operation_is_rejected():
    module = LambdaModule(lambda m, x: m.conv(x).cumsum(1).mean((2, 3)), conv=nn.Conv2d(3, 4, 1))
    with pytest.raises(InputError, match=r"can change nothing.*cumsum"):
        check_refinable(capture_network(module, (3, IMAGE_SIZE, IMAGE_SIZE)), ["narrow", "drop"])
