"""Batched augmentation. An image's flips, shift and zoom form one affine transform."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from netlathe.plan import Augmentation

MAX_SHIFT = 1 / 8  # as a fraction of the image size, in each direction
MIN_CROP_SCALE = 0.7  # the smallest fraction of the width or height that a zoom keeps


def sample_transforms(
    count: int,
    augmentations: Collection[Augmentation],
    image_size: Sequence[int],
    generator: torch.Generator,
    probability: float = 0.5,
) -> Tensor:
    """Return (count, 2, 3) random affine transforms for `warp_images`.

    Each flip and the zoom apply to an image with `probability`. The shift applies to every image
    that is not zoomed.
    """

    def sample_uniform(*shape: int) -> Tensor:
        return torch.rand(count, *shape, generator=generator)

    def sample_mask(augmentation: Augmentation) -> Tensor:
        return (sample_uniform(1) < probability) & (augmentation in augmentations)

    is_zoomed = sample_mask("zoom")
    scale = torch.where(is_zoomed, MIN_CROP_SCALE + (1 - MIN_CROP_SCALE) * sample_uniform(2), 1.0)
    signs = 1 - 2.0 * torch.cat([sample_mask("mirror"), sample_mask("flip")], 1)
    linear = torch.diag_embed(scale * signs)
    linear = torch.where(sample_mask("transpose")[..., None], linear.flip(2), linear)
    # Shifts are whole pixels, so that they do not blur. Coordinates span -1 to 1.
    size = torch.tensor(image_size).flip(0)  # width, height
    shift_pixels = ((2 * sample_uniform(2) - 1) * MAX_SHIFT * size).round()
    shift = shift_pixels * 2 / size * ("shift" in augmentations)
    offset = torch.where(scale < 1, (2 * sample_uniform(2) - 1) * (1 - scale), shift)
    return torch.cat([linear, offset[..., None]], 2)
