"""Coordinate descent on the widths of channel groups, for a given Lagrange multiplier."""

from collections.abc import Collection, Mapping

import numpy as np

from netlathe.search.node_terms import NodeTerms, StackedTerms


class WidthSolver:
    """The current width of each group, and the terms of all nodes at those widths.

    Each group keeps the terms of its nodes over its width options. They are recomputed only when
    another group of the same node changes its width.
    """

    def __init__(
        self,
        nodes: Mapping[str, NodeTerms],
        width_options: Mapping[str, np.ndarray],
        group_losses: Mapping[str, np.ndarray],
    ) -> None:
        self._nodes = nodes
        self._width_options = width_options
        self._option_losses = {
            group: group_losses[group][options] for group, options in width_options.items()
        }
        self._choices = dict.fromkeys(width_options, 0)  # option 0 is the full width
        self._node_indices = {name: index for index, name in enumerate(nodes)}
        self.current_terms = StackedTerms(list(nodes.values()))
        for name in nodes:
            self._refresh_current_terms(name)

        # By group that has several options: the index of each of its nodes in its stacked terms.
        self._group_nodes: dict[str, dict[str, int]] = {}
        self._group_terms: dict[str, StackedTerms] = {}
        for group, options in width_options.items():
            if len(options) > 1:
                names = [name for name, node in nodes.items() if group in node.groups]
                self._group_nodes[group] = {name: index for index, name in enumerate(names)}
                self._group_terms[group] = StackedTerms([nodes[n] for n in names], options.shape)
        self._stale_nodes = {group: set(names) for group, names in self._group_nodes.items()}
        self._node_masks: dict[str, np.ndarray] = {}
        self.set_dropped_nodes(())

    def get_width(self, group: str) -> int:
        """Return a group's current width."""
        return int(self._width_options[group][self._choices[group]])

    def get_loss(self, group: str) -> float:
        """Return the loss of pruning a group to its current width."""
        return self._option_losses[group][self._choices[group]]

    def set_dropped_nodes(self, dropped_nodes: Collection[str]) -> None:
        """Exclude these nodes from the objective of every group outside them.

        The groups inside a dropped branch stay at their best widths, in case it is restored.
        """
        for group, names in self._group_nodes.items():
            is_counted = [name not in dropped_nodes or group in dropped_nodes for name in names]
            self._node_masks[group] = np.array(is_counted, float)

    def update_widths(self, lagrange_multiplier: float) -> None:
        """Set each group in turn to the width that minimizes the Lagrangian, given the others."""
        changed_nodes: set[str] = set()
        for group, terms in self._group_terms.items():
            stale_nodes = self._stale_nodes[group]
            while stale_nodes:
                name = stale_nodes.pop()
                node_terms = self._nodes[name].get_terms(self._choices, group)
                terms.set_terms(self._group_nodes[group][name], node_terms)
            node_lagrangians = terms.compute_lagrangians(lagrange_multiplier).min(0)
            totals = self._option_losses[group] + self._node_masks[group] @ node_lagrangians
            choice = int(totals.argmin())
            if choice != self._choices[group]:
                self._choices[group] = choice
                self._invalidate_neighbors(group)
                changed_nodes.update(self._group_nodes[group])
        for name in changed_nodes:
            self._refresh_current_terms(name)

    def _invalidate_neighbors(self, group: str) -> None:
        for name in self._group_nodes[group]:
            for neighbor in self._nodes[name].groups:
                if neighbor != group and neighbor in self._stale_nodes:
                    self._stale_nodes[neighbor].add(name)

    def _refresh_current_terms(self, name: str) -> None:
        terms = self._nodes[name].get_terms(self._choices)
        self.current_terms.set_terms(self._node_indices[name], terms)
