"""Reduce a convolution's kernel size by center cropping, such as a 7 x 7 stem to 3 x 3."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from netlathe.graph.layers import rebuild_layer
from netlathe.graph.sampling import sample_positions
from netlathe.graph.weighted import get_adapter
from netlathe.surgery.parent import ACTIVATION_ROW_COUNT, is_ungrouped_conv
from netlathe.surgery.ridge import solve_ridge


def list_cropped_kernel_sizes(layer: nn.Module) -> list[int]:
    """Return the smaller kernel sizes at which less padding keeps the outputs aligned."""
    if not is_ungrouped_conv(layer):
        return []
    assert isinstance(layer, nn.Conv2d)
    sizes = range(1, max(layer.kernel_size))
    return [size for size in sizes if _compute_padding(layer, size) is not None]


def crop_kernel(conv: nn.Conv2d, max_size: int) -> nn.Conv2d:
    """Return a convolution with the central taps of `conv`, at most `max_size` along each axis."""
    kernel_size = tuple(min(size, max_size) for size in conv.kernel_size)
    state = conv.state_dict() | {"weight": _crop_center(conv.weight.detach(), kernel_size)}
    return rebuild_layer(conv, state, padding=_compute_padding(conv, max_size))


def _compute_padding(conv: nn.Conv2d, max_size: int) -> tuple[int, ...] | str | None:
    """Return the padding that keeps the outputs aligned after cropping, or None if none does."""
    removed_tap_counts = [max(size - max_size, 0) for size in conv.kernel_size]
    if any(count % 2 for count in removed_tap_counts) or conv.padding == "valid":
        return None
    if isinstance(conv.padding, str):
        return conv.padding
    axes = zip(conv.padding, removed_tap_counts, conv.dilation, strict=True)
    new_padding = tuple(padding - count // 2 * dilation for padding, count, dilation in axes)
    return new_padding if min(new_padding) >= 0 else None


def fit_cropped_kernel(
    conv: nn.Conv2d, position_count: int, weight: Tensor, inputs: Tensor, kernel_size: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Return the least-squares fit of `weight` at `kernel_size`, and its residuals on `inputs`.

    `conv` supplies the geometry of `weight`, and has `position_count` output positions.
    """
    positions = sample_positions(inputs, position_count, ACTIVATION_ROW_COUNT)
    patches = get_adapter(conv).build_design_matrix(inputs, positions)
    patches = patches.mT.unflatten(2, conv.kernel_size)
    target = patches.flatten(1) @ weight.flatten(1).T
    cropped_patches = _crop_center(patches, kernel_size).flatten(1)
    prior = _crop_center(weight, kernel_size)
    [solution] = solve_ridge(cropped_patches[None], target[None], prior.flatten(1).T[None])
    residuals = torch.addmm(target, cropped_patches, solution, alpha=-1)
    return solution.T.reshape(prior.shape), residuals


def _crop_center(tensor: Tensor, kernel_size: Sequence[int]) -> Tensor:
    for axis, size in enumerate(kernel_size, 2):
        tensor = tensor.narrow(axis, (tensor.shape[axis] - size) // 2, size)
    return tensor
