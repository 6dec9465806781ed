"""Reducing a convolution's kernel size (`narrow` with `window`)."""

import pytest
import torch
from pydantic import ValidationError
from torch import nn

from netlathe.cache import Cache
from netlathe.errors import InputError
from netlathe.graph.capture import capture_network
from netlathe.graph.summary import count_macs
from netlathe.latency.cost_model import CostModel
from netlathe.plan import Invert, Narrow, Resize
from netlathe.search.allocation import Allocator
from netlathe.search.rewrites import predict_crop_losses
from netlathe.surgery.apply import apply_edits, edit_structure
from netlathe.surgery.channel_importance import order_channels
from netlathe.surgery.kernel_cropping import crop_kernel, list_cropped_kernel_sizes
from netlathe.surgery.parent import ParentStatistics
from support.tiny_models import IMAGE_SIZE, build_conv_block, generate_smooth_images
from tests.engine.output_error import HOLDOUT_IMAGES, compute_output_error

CALIBRATION_IMAGES = generate_smooth_images(256, seed=1)
CROP_TO_3 = Narrow(layer="0.0", window=3)
BOTTLENECK = Invert(layer="0.0", channels=24, linear=True, depthwise=False)


def build_large_kernel_parent(device="cpu"):
    torch.manual_seed(0)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 7)
    module = nn.Sequential(build_conv_block(3, 32, 7, 2), build_conv_block(32, 16), *head)
    torch.optim.swa_utils.update_bn([CALIBRATION_IMAGES], module)
    return ParentStatistics(
        capture_network(module.eval(), (3, IMAGE_SIZE, IMAGE_SIZE)).to(device),
        CALIBRATION_IMAGES.to(device),
    )


def compute_error(network, parent):
    return compute_output_error(network, parent.network)


def test_refit_compensates_for_cropped_taps(device):
    parent = build_large_kernel_parent(device)
    cropped = apply_edits(parent, [CROP_TO_3], {})
    assert (cropped.layers_by_name["0.0"].kernel_size, cropped.layers_by_name["0.0"].padding) == (
        (3, 3),
        (1, 1),
    )
    assert cropped.sample_shapes["0.0"] == parent.network.sample_shapes["0.0"]
    assert compute_error(cropped, parent) < 0.3 * compute_error(
        apply_edits(parent, [CROP_TO_3], {}, refit=False), parent
    )


@pytest.mark.parametrize("other_edit", [BOTTLENECK, Narrow(layer="0.0", channels=24)])
def test_cropping_combines_with_another_edit_or_follows_it(other_edit):
    parent = build_large_kernel_parent()
    crop_error = compute_error(apply_edits(parent, [CROP_TO_3], {}), parent)
    edited = apply_edits(parent, [other_edit], {})
    stem = next(iter(edited.weighted_layers))
    cropped_afterward = apply_edits(
        ParentStatistics(edited, CALIBRATION_IMAGES), [Narrow(layer=stem, window=3)], {}
    )
    for network in (apply_edits(parent, [CROP_TO_3, other_edit], {}), cropped_afterward):
        assert network.layers_by_name[stem].kernel_size == (3, 3)
        assert compute_error(network, parent) < 1.2 * (crop_error + compute_error(edited, parent))


def test_cropping_combines_with_resizing():
    network = apply_edits(build_large_kernel_parent(), [CROP_TO_3, Resize(size=12)], {})
    assert network.sample_shapes["0.0"][1:] == (6, 6)
    assert network(HOLDOUT_IMAGES).isfinite().all()


def test_cropping_zero_border_has_no_predicted_or_actual_loss():
    network = build_large_kernel_parent().network
    weight = network.layers_by_name["0.0"].weight.data
    weight.copy_(nn.functional.pad(weight[..., 1:-1, 1:-1], (1, 1, 1, 1)))
    parent = ParentStatistics(network, CALIBRATION_IMAGES)
    crop_to_5 = Narrow(layer="0.0", window=5)
    losses = predict_crop_losses(parent)
    assert set(losses) == {CROP_TO_3, crop_to_5}
    assert losses[crop_to_5] < 1e-6 * losses[CROP_TO_3]
    assert compute_error(apply_edits(parent, [crop_to_5], {}), parent) < 1e-3
    assert predict_crop_losses(parent, ignored_layers=["0.0"]) == {}


def test_allocator_crops_kernel_at_predicted_cost(tmp_path):
    parent = build_large_kernel_parent()
    network = parent.network
    importance = order_channels(network, [CALIBRATION_IMAGES])
    cost_model = CostModel(network, "macs", Cache(tmp_path, 10**6))
    allocator = Allocator(
        network, importance.losses, cost_model, ["narrow"], (), {}, predict_crop_losses(parent)
    )
    path = list(allocator.trace_path())
    assert CROP_TO_3 not in path[0].edits and CROP_TO_3 in path[-1].edits
    macs = [
        count_macs(edit_structure(network, allocation.edits, importance.orders).network)
        for allocation in path
    ]
    assert macs == pytest.approx(
        [allocation.cost_fraction * count_macs(network) for allocation in path]
    )


@pytest.mark.parametrize(
    ("settings", "expected_sizes"),
    [
        ({"kernel_size": 7, "padding": 3}, [1, 3, 5]),
        ({"kernel_size": 11, "padding": 2}, [7, 9]),
        ({"kernel_size": 5, "padding": 2, "dilation": 2}, [3]),
        ({"kernel_size": (1, 7), "padding": (0, 3)}, [1, 3, 5]),
        ({"kernel_size": 5, "padding": "same"}, [1, 3]),
        ({"kernel_size": 6, "padding": "same"}, [2, 4]),
        ({"kernel_size": 5, "padding": "valid"}, []),
        ({"kernel_size": 4, "stride": 4}, []),
        ({"kernel_size": 5, "padding": 2, "groups": 4}, []),
    ],
)
def test_cropped_kernel_sizes_keep_outputs_aligned(settings, expected_sizes):
    conv = nn.Conv2d(4, 4, **settings)
    images = torch.randn(2, 4, IMAGE_SIZE, IMAGE_SIZE)
    assert list_cropped_kernel_sizes(conv) == expected_sizes
    for kernel_size in reversed(expected_sizes):
        cropped = crop_kernel(conv, kernel_size)
        border = [
            (old - new) // 2 for old, new in zip(conv.kernel_size, cropped.kernel_size, strict=True)
        ]
        conv.weight.data = nn.functional.pad(
            cropped.weight.data, (border[1], border[1], border[0], border[0])
        )
        torch.testing.assert_close(cropped(images), conv(images))


def test_invalid_kernel_size_is_rejected_with_hint():
    network = build_large_kernel_parent().network
    with pytest.raises(InputError, match=r"'0\.0' to window=4: choose 1 or 3 or 5"):
        edit_structure(network, [Narrow(layer="0.0", window=4)], {})
    with pytest.raises(InputError, match="an ungrouped convolution with padding"):
        edit_structure(network, [Narrow(layer="4", window=1)], {})
    with pytest.raises(ValidationError, match="channels, window or both"):
        Narrow(layer="0.0")
