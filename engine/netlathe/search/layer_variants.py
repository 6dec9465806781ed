"""The variants of a layer that an allocation chooses from: unchanged, cropped, split, inverted.

Each class predicts the loss and cost of its variants at any input and output widths.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from netlathe.latency.cost_model import LayerCost
from netlathe.latency.layer_shape import LayerShape, make_inverted_shapes
from netlathe.plan import Edit, Invert, Narrow, Split
from netlathe.search.rewrites import needs_depthwise_layer

SPLIT_GROUPS = np.array([2, 4])
MAX_RANK = 2**14
MAX_RANK_OPTIONS = 24
# Alternating least squares at rank r is as accurate as this many times r orthogonal terms.
ALS_RANK_GAIN = 1.5
# Weights relative to the loss of channel pruning, whose errors accumulate over positions and layers
# more than its estimate predicts. Training recovers the most after cropping a kernel, because the
# center of a patch largely predicts its border.
RANK_LOSS_WEIGHT = 0.3
CROP_LOSS_WEIGHT = 0.1

LayerCosts = Mapping[LayerShape, LayerCost]


class LayerVariants(Protocol):
    """Alternative implementations of one layer."""

    @property
    def edits(self) -> Sequence[Edit | None]:
        """The edit that produces each variant; None for the unchanged layer."""

    @property
    def layer_shapes(self) -> Sequence[LayerShape]:
        """The layers whose cost functions `predict_terms` needs."""

    def predict_terms(
        self, layer_costs: LayerCosts, in_channels: np.ndarray, out_channels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the losses (..., variants) and costs (..., variants, 2) at widths (..., 1)."""


class SingleVariant:
    """One layer in place of the original, with a loss that does not depend on the widths."""

    def __init__(self, shape: LayerShape, edit: Edit | None = None, loss: float = 0.0) -> None:
        self.edits = [edit]
        self.layer_shapes = [shape]
        self._losses = np.array([loss])

    def predict_terms(
        self, layer_costs: LayerCosts, in_channels: np.ndarray, out_channels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the constant loss, and the layer's costs."""
        layer_cost = layer_costs[self.layer_shapes[0]]
        return self._losses, layer_cost.evaluate_at(in_channels, out_channels)


def make_cropped_variant(conv: LayerShape, edit: Narrow, loss: float) -> SingleVariant:
    """Return the variant of a convolution whose kernel `edit` crops."""
    assert edit.window is not None
    kernel_size = tuple(min(size, edit.window) for size in conv.geometry.kernel)
    shape = conv._replace(geometry=conv.geometry._replace(kernel=kernel_size))
    return SingleVariant(shape, edit, CROP_LOSS_WEIGHT * loss)


class SplitVariants:
    """A convolution as a grouped one. `input_losses` is the loss of its input group by width."""

    def __init__(
        self, name: str, conv: LayerShape, input_losses: np.ndarray, channel_multiple: int
    ) -> None:
        self.edits = [Split(layer=name, groups=groups) for groups in SPLIT_GROUPS.tolist()]
        self.layer_shapes = [conv]
        self._input_losses = input_losses
        self._width_multiples = SPLIT_GROUPS * channel_multiple

    def predict_terms(
        self, layer_costs: LayerCosts, in_channels: np.ndarray, out_channels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the terms of each group count; the loss is infinite where it does not divide."""
        [conv] = self.layer_shapes
        kept_count = in_channels * (len(self._input_losses) - 1) // conv.in_channels
        # Each output loses as much as if its inputs were pruned to the size of one group.
        losses = self._input_losses[kept_count // SPLIT_GROUPS] - self._input_losses[kept_count]
        remainders = in_channels % self._width_multiples + out_channels % self._width_multiples
        costs = layer_costs[conv].evaluate_at(in_channels, out_channels, SPLIT_GROUPS)
        return np.where(remainders, np.inf, losses), costs


class InvertedVariants:
    """A convolution as a linear inverted block. `term_losses` is its loss by orthogonal terms.

    There are no variants if even the smallest rank would add weights.
    """

    def __init__(
        self,
        name: str,
        conv: LayerShape,
        input_size: tuple[int, ...],
        term_losses: np.ndarray,
        channel_multiple: int,
    ) -> None:
        has_depthwise = needs_depthwise_layer(conv.geometry.kernel, conv.in_channels)
        self._ranks = _choose_ranks(conv, has_depthwise, channel_multiple)
        self.edits = [
            Invert(layer=name, channels=rank, linear=True, depthwise=has_depthwise)
            for rank in self._ranks.tolist()
        ]
        self.layer_shapes = make_inverted_shapes(
            conv, input_size, int(self._ranks.max(initial=0)), has_depthwise
        )
        self._kernel_height = conv.geometry.kernel[0]
        self._term_losses = term_losses
        self._losses = self._get_losses(self._ranks * (ALS_RANK_GAIN if has_depthwise else 1))

    def predict_terms(
        self, layer_costs: LayerCosts, in_channels: np.ndarray, out_channels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the terms of each rank."""
        # Pruning already removes the terms beyond these, and its loss includes theirs.
        height = self._kernel_height
        pruning_losses = self._get_losses(height * np.minimum(in_channels * height, out_channels))
        losses = np.maximum(self._losses - pruning_losses, self._losses / 2)

        expansion, *depthwise, projection = (layer_costs[shape] for shape in self.layer_shapes)
        costs = expansion.evaluate_at(in_channels, self._ranks)
        for layer_cost in depthwise:
            costs = costs + layer_cost.evaluate_at(self._ranks, self._ranks)
        return RANK_LOSS_WEIGHT * losses, costs + projection.evaluate_at(self._ranks, out_channels)

    def _get_losses(self, term_counts: np.ndarray) -> np.ndarray:
        return self._term_losses[np.minimum(term_counts, len(self._term_losses) - 1).astype(int)]


def _choose_ranks(conv: LayerShape, has_depthwise: bool, channel_multiple: int) -> np.ndarray:
    """Return ranks up to that at which the block has as many weights as the convolution."""
    fan_in = conv.in_channels * math.prod(conv.geometry.kernel)
    weights_per_rank = (conv.in_channels if has_depthwise else fan_in) + conv.out_channels
    max_multiple = min(fan_in * conv.out_channels // weights_per_rank, MAX_RANK) // channel_multiple
    if not max_multiple:
        return np.zeros(0, int)
    multiples = np.geomspace(1, max_multiple, MAX_RANK_OPTIONS).round().astype(int)
    return np.unique(multiples) * channel_multiple
