"""Verify that an imported network computes what its source does, on image-like inputs.

Unit noise is not enough: behind a division by 255 it hardly changes the outputs, so any error is
small relative to their norm. Here an error is compared with the output variation between inputs.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from netlathe.errors import InputError
from netlathe.graph.network import Network, Node, NodeOutputs, SourceImplementation

# As (scale, offset) of pixels in 0..1. A source does not always state which one it expects.
INPUT_RANGES = {"0..1": (1, 0), "0..255": (255, 0), "-2..2": (4, -2)}
TOLERANCE = 1e-3  # of the outputs' variation


def generate_images(channel_count: int, height: int, width: int) -> Tensor:
    """Return a bright and a dark NCHW image in 0..1, with gradients, edges and noise."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(2, channel_count, 5, 5, generator=generator)
    noise = torch.rand(2, channel_count, height, width, generator=generator)
    gradients = F.interpolate(coarse, (height, width), mode="bilinear")
    edges = F.interpolate(coarse.flip(2, 3), (height, width))
    brightness = torch.tensor([1, 0.6])[:, None, None, None]
    return (0.4 * gradients + 0.45 * edges + 0.15 * noise) * brightness


def verify_on_images(network: Network, pixels: Tensor) -> None:
    """Verify an unedited result of `capture_network` on two or more uint8 NHWC images."""
    if (reference := network.reference) is None:
        return  # a bundle has no source implementation
    channel_count, *size = reference.input_shape
    images = F.interpolate(pixels.cpu().permute(0, 3, 1, 2) / 255, size, mode="bilinear")
    if images.shape[1] != channel_count:
        images = images.mean(1, keepdim=True).expand(-1, channel_count, -1, -1)
    _verify_in_every_range(network, reference, images.contiguous())


def attach_reference(network: Network, reference: SourceImplementation) -> None:
    """Verify `network` on generated images, and keep `reference` for `verify_on_images`."""
    _verify_in_every_range(network, reference, generate_images(*reference.input_shape))
    network.reference = reference


def _verify_in_every_range(
    network: Network, reference: SourceImplementation, images: Tensor
) -> None:
    for range_name, (scale, offset) in INPUT_RANGES.items():
        verify_on_inputs(network, reference, images * scale + offset, f"pixels in {range_name}")


@torch.no_grad()
def verify_on_inputs(
    network: Network, reference: SourceImplementation, inputs: Tensor, inputs_name: str
) -> None:
    """Raise InputError if `network` differs from `reference` by more than rounding explains."""
    network = network.extract_subgraph(reference.outputs)
    outputs = zip(tree_leaves(network(inputs)), reference.compute_outputs(inputs), strict=True)
    for index, (actual, expected) in enumerate(outputs):
        if not expected.isfinite().all():
            continue  # the source overflows in a range that it was not trained for
        error = _compute_distance(actual, expected)
        variation = _compute_distance(expected.roll(1, 0), expected)
        max_error = TOLERANCE * variation + reference.rounding_error * float(
            expected.double().norm()
        )
        if error <= max_error:
            continue
        perturbed = _run_with_rounding_errors(network, inputs, reference.rounding_error)[index]
        max_error += _compute_distance(perturbed, actual)
        if actual.shape != expected.shape or not error <= max_error:
            raise InputError(
                f"on {inputs_name}, output {index} has an error of {error:.3g} and varies by "
                f"{variation:.3g} between images; {reference.error_message}"
            )


def _run_with_rounding_errors(
    network: Network, inputs: Tensor, rounding_error: float
) -> list[Tensor]:
    """Return the outputs with a random relative error in each intermediate tensor.

    Attention, and the cancelling terms of a factorized convolution, amplify such errors.
    """
    generator = torch.Generator().manual_seed(0)

    def evaluate_with_error(node: Node, values: NodeOutputs) -> Any:
        value = network.evaluate_node(node, values)
        if isinstance(value, Tensor) and value.is_floating_point():
            return value * (1 + rounding_error * torch.randn(value.shape, generator=generator))
        return value

    return tree_leaves(network.run_graph(inputs, evaluate_with_error))


def _compute_distance(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return math.inf
    return float((actual.double() - expected.double()).norm())
