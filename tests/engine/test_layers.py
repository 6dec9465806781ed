"""The public layers, compared with reference implementations."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import mobilenetv2

from netlathe.layers import DisturbLabelLoss, InvertedResidual, VolterraConv2d, volterra_tiles


def compute_reference_output(layer, x):
    """Unfold each patch, and sum x'W2 x over its window's upper triangle."""
    ky, kx = layer.kernel_size
    wy, wx = layer.window
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    padded = F.pad(x, layer._reversed_padding_repeated_twice, mode)
    patches = F.unfold(padded, (ky, kx), layer.dilation, 0, layer.stride).unflatten(1, (-1, ky, kx))
    top, left = (ky - wy) // 2, (kx - wx) // 2
    taps = patches[:, :, top : top + wy, left : left + wx].flatten(2, 3)
    i, j = torch.triu_indices(wy * wx, wy * wx)
    products = (taps[:, :, i] * taps[:, :, j]).unflatten(1, (layer.groups, -1))
    weights = layer.quadratic.unflatten(0, (layer.groups, -1))
    linear = nn.Conv2d.forward(layer, x)
    return linear + torch.einsum("ngcpl,gocp->ngol", products, weights).reshape(linear.shape)


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": 3, "stride": 2, "bias": False},
        {"kernel_size": 7, "stride": 2, "padding": 3},
        {"kernel_size": 3, "dilation": 2, "padding": "same", "groups": 2},
        {"kernel_size": (2, 3), "dilation": (3, 2), "stride": (1, 2), "padding": 2},
        {"kernel_size": (1, 5), "padding": (0, 2), "padding_mode": "reflect"},
        {"kernel_size": 4, "stride": 4},
        {"kernel_size": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "tile_elements", [1, 10**4, 10**7], ids=["row_tiles", "medium_tiles", "single_tile"]
)
def test_volterra_values_and_gradients_match_reference(
    settings, tile_elements, device, monkeypatch
):
    monkeypatch.setattr(volterra_tiles, "MAX_TILE_ELEMENTS", tile_elements)
    torch.manual_seed(0)
    layer = VolterraConv2d(4, 6, **settings, dtype=torch.float64, device=device)
    nn.init.normal_(layer.quadratic)
    x = torch.randn(3, 4, 11, 9, dtype=torch.float64, device=device, requires_grad=True)
    actual = layer(x)
    expected = compute_reference_output(layer, x)
    torch.testing.assert_close(actual, expected)
    grad_output = torch.randn_like(actual)
    inputs = [x, *layer.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, grad_output),
        torch.autograd.grad(expected, inputs, grad_output),
    )


@pytest.fixture
def stem():
    torch.manual_seed(0)
    layer = VolterraConv2d(3, 8, 3, 2, 1)
    nn.init.normal_(layer.quadratic, std=0.1)
    return layer


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-5), (True, 2e-2)])
def test_volterra_keeps_conv_memory_format_and_dtype(
    stem, memory_format, bfloat16, tolerance, device
):
    stem.to(device)
    x = (
        torch.randn(4, 3, 12, 12, device=device)
        .contiguous(memory_format=memory_format)
        .requires_grad_()
    )
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with torch.autocast(device.type, torch.bfloat16, bfloat16):
            actual, conv_output = stem(x), nn.Conv2d.forward(stem, x)
        assert (actual.dtype, actual.stride()) == (conv_output.dtype, conv_output.stride())
        results = [
            (y, *torch.autograd.grad(y.float().square().sum(), [x, *stem.parameters()]))
            for y in (actual, compute_reference_output(stem, x))
        ]
    for actual_tensor, expected_tensor in zip(*results, strict=True):
        assert (actual_tensor - expected_tensor).norm() < tolerance * expected_tensor.norm()


def test_volterra_supports_double_backward_and_per_sample_gradients(stem):
    x = torch.randn(2, 3, 4, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(stem.double(), x, fast_mode=True)
    per_sample_gradients = torch.vmap(torch.func.grad(lambda image: stem(image[None]).sum()))(x)
    torch.testing.assert_close(per_sample_gradients, torch.autograd.grad(stem(x).sum(), x)[0])


def test_volterra_exports_as_aten_operators_with_dynamic_batch(stem):
    dynamic_shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(stem, (torch.randn(2, 3, 8, 8),), dynamic_shapes=dynamic_shapes)
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert {call.namespace for call in calls} == {"aten"}
    x = torch.randn(5, 3, 8, 8)
    torch.testing.assert_close(program.module()(x), stem(x))


def test_volterra_starts_with_45_zero_weights_per_channel_pair():
    layer = VolterraConv2d(3, 8, 3)
    assert layer.quadratic.shape == (8, 3, 45)
    assert not layer.quadratic.any()


@pytest.mark.parametrize(("out_channels", "stride"), [(8, 1), (8, 2), (12, 1)])
def test_inverted_residual_matches_torchvision_with_and_without_slices(out_channels, stride):
    torch.manual_seed(0)
    reference = mobilenetv2.InvertedResidual(8, out_channels, stride, 6)
    x = torch.randn(4, 8, 9, 9)
    torch.optim.swa_utils.update_bn([x], reference)
    for slices in (1, 5):
        block = InvertedResidual(8, out_channels, stride, slices=slices).eval()
        tensors = reference.state_dict().values()
        block.load_state_dict(dict(zip(block.state_dict(), tensors, strict=True)))
        with torch.no_grad():
            torch.testing.assert_close(block(x), reference.eval()(x))


def test_disturb_label_loss_equals_label_smoothing_in_expectation_and_is_off_in_eval_mode():
    torch.manual_seed(0)
    logits = 3 * torch.randn(100_000, 5)
    labels = torch.randint(5, (100_000,))
    logits += 4 * F.one_hot(labels)
    labels[::3] = -100
    loss = DisturbLabelLoss(0.2)
    smoothed = F.cross_entropy(logits, labels, label_smoothing=0.2)
    assert loss(logits, labels).item() == pytest.approx(smoothed.item(), rel=0.02)
    assert loss.eval()(logits, labels) == F.cross_entropy(logits, labels)
