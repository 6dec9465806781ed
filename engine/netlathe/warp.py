"""Batched affine warp, for images, masks and feature maps."""

import torch
import torch.nn.functional as F
from torch import Tensor


def warp_images(
    images: Tensor, transforms: Tensor, mode: str = "bilinear", padding_mode: str = "reflection"
) -> Tensor:
    """Return `images` resampled by (batch, 2, 3) affine `transforms`, in channels-last format.

    As in `F.affine_grid`, a transform maps output to input coordinates, which span -1 to 1.
    """
    height, width = images.shape[2:]
    x, y = ((2 * torch.arange(n, device=transforms.device) + 1) / n - 1 for n in (width, height))
    x_term = (transforms[..., :1] * x + transforms[..., 2:]).mT[:, None]  # (batch, 1, width, 2)
    y_term = (transforms[..., 1:2] * y).mT[:, :, None]  # (batch, height, 1, 2)
    warped = F.grid_sample(images, x_term + y_term, mode, padding_mode, align_corners=False)
    return warped.contiguous(memory_format=torch.channels_last)
