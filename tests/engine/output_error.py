"""The error measure of the surgery tests."""

import torch

from support.tiny_models import generate_smooth_images

HOLDOUT_IMAGES = generate_smooth_images(64, seed=2)


@torch.no_grad()
def compute_output_error(network, reference, images=HOLDOUT_IMAGES):
    """Return the error of `network`, relative to how much `reference` varies between images."""
    images = images.to(network.device)
    expected = reference(images)
    return float((network(images) - expected).norm() / (expected - expected.mean(0)).norm())
