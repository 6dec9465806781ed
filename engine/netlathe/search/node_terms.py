"""The loss and cost terms of one node in the allocation, as functions of its groups' widths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from netlathe.latency.cost_model import COST_FRACTION, OBJECTIVE
from netlathe.search.layer_variants import LayerCosts, LayerVariants

LOSS = 2  # the third row of a terms array, after those of a cost array
# A node that depends on more groups, as after a concatenation, has too many combinations of widths.
MAX_TABULATED_GROUPS = 2


@dataclass(frozen=True)
class ChannelCount:
    """A tensor's channel count: a constant plus a multiple of each prunable group's width."""

    constant: int
    multiples: Mapping[str, int]

    def evaluate_at(self, widths: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the channel count at the broadcast `widths`."""
        parts = (widths[group] * multiple for group, multiple in self.multiples.items())
        return np.asarray(sum(parts, self.constant))


class NodeTerms:
    """The cost fraction, objective and loss of each variant of a node, at each width option."""

    def __init__(
        self,
        in_channels: ChannelCount,
        out_channels: ChannelCount,
        variants: Sequence[LayerVariants],
        layer_costs: LayerCosts,
        width_options: Mapping[str, np.ndarray],
    ) -> None:
        self.groups = list({**in_channels.multiples, **out_channels.multiples})
        self.edits = [edit for family in variants for edit in family.edits]
        self._channel_counts = in_channels, out_channels
        self._variants = variants
        self._layer_costs = layer_costs
        self._width_options = [width_options[group] for group in self.groups]
        self._table = None  # (3, variants, options of each group...)
        if len(self.groups) <= MAX_TABULATED_GROUPS:
            self._table = self._compute_terms(np.ix_(*self._width_options))

    def get_terms(self, choices: Mapping[str, int], free_group: str | None = None) -> np.ndarray:
        """Return terms (3, variants) with each group at the option index in `choices`.

        With `free_group`, return (3, variants, options) over all options of that group.
        """
        indices = [slice(None) if group == free_group else choices[group] for group in self.groups]
        if self._table is not None:
            return self._table[:, :, *indices]
        return self._compute_terms(
            [options[index] for options, index in zip(self._width_options, indices, strict=True)]
        )

    def _compute_terms(self, group_widths: Sequence[np.ndarray]) -> np.ndarray:
        widths = dict(zip(self.groups, group_widths, strict=True))
        in_channels, out_channels = (
            count.evaluate_at(widths)[..., None] for count in self._channel_counts
        )
        options_shape = np.broadcast_shapes(in_channels.shape, out_channels.shape)[:-1]
        terms = np.empty((*options_shape, len(self.edits), 3))
        start = 0
        for family in self._variants:
            end = start + len(family.edits)
            losses, costs = family.predict_terms(self._layer_costs, in_channels, out_channels)
            terms[..., start:end, LOSS] = losses
            terms[..., start:end, :LOSS] = costs
            start = end
        return np.moveaxis(terms, (-1, -2), (0, 1))


class StackedTerms:
    """The terms of several nodes in one array, so that one operation selects all their variants."""

    def __init__(self, nodes: Sequence[NodeTerms], options_shape: tuple[int, ...] = ()) -> None:
        variant_count = max((len(node.edits) for node in nodes), default=1)
        self._terms = np.zeros((3, variant_count, len(nodes), *options_shape))
        self._terms[LOSS] = np.inf  # for the variants that a node lacks

    def set_terms(self, node_index: int, terms: np.ndarray) -> None:
        """Replace the terms of one node with a result of `NodeTerms.get_terms`."""
        self._terms[:, : terms.shape[1], node_index] = terms

    def compute_lagrangians(self, lagrange_multiplier: float) -> np.ndarray:
        """Return loss + lagrange_multiplier * objective, of shape (variants, nodes, options...)."""
        return self._terms[LOSS] + lagrange_multiplier * self._terms[OBJECTIVE]

    def get_cost_fractions(self, variant_indices: np.ndarray) -> np.ndarray:
        """Return the cost fraction of each node in its given variant."""
        return self._terms[COST_FRACTION, variant_indices, np.arange(len(variant_indices))]
