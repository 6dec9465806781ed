"""Sample activations at spatial positions, as rows for statistics and least-squares fits."""

import math

import torch
from torch import Tensor


def sample_positions_per_image(
    image_count: int, position_count: int, max_count: int, device: torch.device
) -> Tensor:
    """Return (image_count, at most max_count) position indices, seeded by `position_count`."""
    if position_count <= max_count:
        return torch.arange(position_count, device=device).expand(image_count, -1)
    generator = torch.Generator().manual_seed(position_count)
    return torch.randint(position_count, (image_count, max_count), generator=generator).to(device)


def sample_positions(batch: Tensor, position_count: int, row_count: int) -> Tensor:
    """Return position indices for each image of `batch`, about `row_count` in total."""
    count_per_image = math.ceil(row_count / len(batch))
    return sample_positions_per_image(len(batch), position_count, count_per_image, batch.device)


def flatten_positions(tensor: Tensor, channel_axis: int, image_count: int) -> Tensor:
    """Return `tensor` reshaped to (images, positions, channels)."""
    return tensor.movedim(channel_axis, -1).reshape(image_count, -1, tensor.shape[channel_axis])


def gather_activations(tensor: Tensor, channel_axis: int, positions: Tensor) -> Tensor:
    """Return the values at `positions`, as (images * positions per image, channels)."""
    image_count = len(positions)
    image_indices = torch.arange(image_count, device=positions.device)[:, None]
    activations = flatten_positions(tensor, channel_axis, image_count)
    return activations[image_indices, positions].flatten(0, 1)
