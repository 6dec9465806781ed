"""Channel allocation: the pruning widths, dropped branches and rewrites for each level of cost.

An allocation minimizes the Lagrangian, predicted loss + lagrange_multiplier * cost. The multiplier
is raised in steps, with one pass of coordinate descent at each. That traces a path from the whole
network to the smallest one that the operations allow.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import numpy as np
from torch import Tensor

from netlathe.graph.blocks import ResidualBranch, find_residual_branches
from netlathe.graph.coupling import ChannelCoupling, ChannelGroup
from netlathe.graph.layers import mixes_channels
from netlathe.graph.network import Network
from netlathe.latency.cost_model import CostModel, get_layer_shapes
from netlathe.latency.layer_shape import LayerShape
from netlathe.plan import Drop, Edit, Narrow, Stretch
from netlathe.search.layer_variants import (
    RANK_LOSS_WEIGHT,
    InvertedVariants,
    LayerVariants,
    SingleVariant,
    SplitVariants,
    make_cropped_variant,
)
from netlathe.search.node_terms import ChannelCount, NodeTerms
from netlathe.search.width_solver import WidthSolver
from netlathe.surgery.factorize import find_linear_blocks
from netlathe.surgery.parent import is_ungrouped_conv

LAGRANGE_MULTIPLIERS = np.geomspace(1e-5, 1e3, 160)
MAX_WIDTH_OPTIONS = 32
# A second-order estimate is too low for heavy pruning, and lowest for dropping a whole branch.
LOSS_EXPONENT = 1.2
DROP_LOSS_FACTOR = 1.5
EPSILON = 1e-30

KeyT = TypeVar("KeyT")


@dataclass(frozen=True)
class Allocation:
    """The edits of one point on the path, and its predicted cost as a fraction of the parent's."""

    edits: tuple[Edit, ...]
    cost_fraction: float


@dataclass(frozen=True, eq=False)
class _DroppableBranch:
    edit: Drop
    loss: float  # of dropping it
    nodes: tuple[str, ...]
    groups: list[str]  # the prunable groups inside it
    term_indices: np.ndarray  # of its nodes in the solver's terms


class Allocator:
    """The allocation problem of one network.

    `losses` holds each channel group's predicted loss by width, `rank_losses` that of each
    invertible convolution by rank, and `crop_losses` that of each edit that crops a kernel.
    """

    def __init__(
        self,
        network: Network,
        losses: Mapping[str, Tensor],
        cost_model: CostModel,
        operations: Collection[str],
        ignored_layers: Collection[str] = (),
        rank_losses: Mapping[str, Tensor] | None = None,
        crop_losses: Mapping[Narrow, Tensor] | None = None,
    ) -> None:
        self._network = network
        self._cost_model = cost_model
        self._operations = operations
        self._ignored_layers = ignored_layers
        self._coupling = ChannelCoupling(network, ignored_layers)
        self._groups = {name: self._coupling.groups[name] for name in losses}
        self._width_options = {
            name: self._choose_width_options(group) for name, group in self._groups.items()
        }

        # Normalized, so that the multipliers span the path however confident the network is.
        total_loss = sum(float(curve[0]) for curve in (losses or rank_losses or {}).values())
        self._group_losses = _normalize_losses(losses, total_loss)
        for name in self._group_losses.keys() & find_linear_blocks(
            network
        ):  # these widths are ranks
            self._group_losses[name] *= RANK_LOSS_WEIGHT
        self._nodes = self._build_node_terms(
            _normalize_losses(rank_losses or {}, total_loss),
            _normalize_losses(crop_losses or {}, total_loss),
        )
        self._branches = self._find_droppable_branches() if "drop" in operations else []

    def trace_path(self) -> Iterator[Allocation]:
        """Yield distinct allocations in order of increasing multiplier, so of decreasing cost."""
        solver = WidthSolver(self._nodes, self._width_options, self._group_losses)
        dropped: list[_DroppableBranch] = []
        previous_edits = None
        for lagrange_multiplier in LAGRANGE_MULTIPLIERS:
            solver.update_widths(lagrange_multiplier)
            lagrangians = solver.current_terms.compute_lagrangians(lagrange_multiplier)
            variant_indices = lagrangians.argmin(0)
            drop_sets = self._choose_drop_sets(solver, lagrangians.min(0), dropped)
            for branches in drop_sets:
                allocation = self._build_allocation(solver, variant_indices, branches)
                if allocation.edits != previous_edits:
                    previous_edits = allocation.edits
                    yield allocation
            if drop_sets[-1] != dropped:
                dropped = drop_sets[-1]
                solver.set_dropped_nodes({name for branch in dropped for name in branch.nodes})

    def _choose_drop_sets(
        self, solver: WidthSolver, node_lagrangians: np.ndarray, dropped: list[_DroppableBranch]
    ) -> list[list[_DroppableBranch]]:
        """Return the successive sets of branches to drop at the current multiplier.

        Similar branches become worth dropping at the same multiplier. Adding them one at a time
        leaves no gap in the path.
        """
        gain_ratios = {}
        for branch in self._branches:
            pruning_loss = sum(map(solver.get_loss, branch.groups))
            ratio = (pruning_loss + node_lagrangians[branch.term_indices].sum()) / branch.loss
            if ratio > 1:
                gain_ratios[branch] = ratio
        still_dropped = [branch for branch in dropped if branch in gain_ratios]
        newly_dropped = [branch for branch in gain_ratios if branch not in dropped]
        if not newly_dropped:
            return [still_dropped]
        newly_dropped.sort(key=gain_ratios.__getitem__, reverse=True)
        return [still_dropped + newly_dropped[: index + 1] for index in range(len(newly_dropped))]

    def _build_allocation(
        self, solver: WidthSolver, variant_indices: np.ndarray, dropped: list[_DroppableBranch]
    ) -> Allocation:
        dropped_nodes = {name for branch in dropped for name in branch.nodes}
        edits: list[Edit | None] = [branch.edit for branch in self._branches if branch in dropped]
        for name, group in self._groups.items():
            producers = [layer for layer in group.producers if layer not in dropped_nodes]
            if producers:
                edits.append(self._make_width_edit(group, producers[0], solver.get_width(name)))
        cost = self._cost_model.fixed_fraction
        cost_fractions = solver.current_terms.get_cost_fractions(variant_indices).tolist()
        for index, (name, node) in enumerate(self._nodes.items()):
            if name not in dropped_nodes:
                edits.append(node.edits[variant_indices[index]])
                cost += cost_fractions[index]
        return Allocation(tuple(edit for edit in edits if edit), cost)

    def _make_width_edit(self, group: ChannelGroup, producer: str, width: int) -> Edit | None:
        if width < group.size:
            return _make_pruning_edit(
                producer, self._coupling.count_output_channels(producer, width)
            )
        # The runtime pads channels to the next multiple, so widening up to it adds no latency.
        multiple = self._cost_model.channel_multiple
        is_allowed = "stretch" in self._operations and self._cost_model.cost == "latency"
        can_widen = not group.pinned and not group.is_pooled and group.block_count == 1
        if is_allowed and can_widen and width > multiple and width % multiple:
            return Stretch(layer=producer, factor=math.ceil(width / multiple) * multiple / width)
        return None

    def _choose_width_options(self, group: ChannelGroup) -> np.ndarray:
        """Return a group's candidate widths in decreasing order, starting with its full width."""
        if "narrow" not in self._operations or group.pinned:
            return np.array([group.size])
        multiple = group.block_count * self._cost_model.channel_multiple
        if group.size < multiple:
            multiple = group.block_count * 2
        factors = np.geomspace(1, max(group.size / multiple, 1), MAX_WIDTH_OPTIONS).astype(int)
        widths = factors * multiple
        return np.unique(np.append(widths[widths < group.size], group.size))[::-1]

    def _build_node_terms(
        self, term_losses: Mapping[str, np.ndarray], crop_losses: Mapping[Narrow, np.ndarray]
    ) -> dict[str, NodeTerms]:
        shapes = get_layer_shapes(self._network, self._coupling)
        variants = {
            name: self._list_variants(name, shape, term_losses.get(name), crop_losses)
            for name, shape in shapes.items()
        }
        families = [family for node_variants in variants.values() for family in node_variants]
        layer_costs = self._cost_model.estimate_layers(
            [shape for family in families for shape in family.layer_shapes]
        )
        return {
            name: NodeTerms(
                self._count_channels(self._network.nodes[name].inputs[0], shape.in_channels),
                self._count_channels(name, shape.out_channels),
                variants[name],
                layer_costs,
                self._width_options,
            )
            for name, shape in shapes.items()
        }

    def _list_variants(
        self,
        name: str,
        shape: LayerShape,
        term_losses: np.ndarray | None,
        crop_losses: Mapping[Narrow, np.ndarray],
    ) -> list[LayerVariants]:
        network, multiple = self._network, self._cost_model.channel_multiple
        input_name = network.nodes[name].inputs[0]
        variants: list[LayerVariants] = [SingleVariant(shape)]
        if term_losses is not None:
            input_size = tuple(network.sample_shapes[input_name][1:])
            variants.append(InvertedVariants(name, shape, input_size, term_losses, multiple))
        for edit, loss in crop_losses.items():
            if edit.layer == name:
                variants.append(make_cropped_variant(shape, edit, float(loss)))
        is_editable = name not in network.heads and name not in self._ignored_layers
        if (
            "split" in self._operations
            and is_editable
            and is_ungrouped_conv(network.layers_by_name.get(name))
        ):
            input_group = self._coupling.get_group(input_name)
            if input_group and input_group.name in self._groups:
                input_losses = self._group_losses[input_group.name]
                variants.append(SplitVariants(name, shape, input_losses, multiple))
        return [family for family in variants if family.edits]

    def _count_channels(self, tensor: str, full_count: int) -> ChannelCount:
        """Return a tensor's channel count. `full_count` is 0 for a per-channel layer's input."""
        constant = 0
        multiples: dict[str, int] = {}
        for group, repeat in self._coupling.get_segments(tensor):
            if group.name in self._groups:
                multiples[group.name] = multiples.get(group.name, 0) + repeat
            else:
                constant += group.size * repeat
        if not multiples or not full_count:
            return ChannelCount(full_count, {})
        return ChannelCount(constant, multiples)

    def _find_droppable_branches(self) -> list[_DroppableBranch]:
        """Return the innermost residual branches that have no ignored layer."""
        all_branches = find_residual_branches(self._network)
        droppable = []
        for branch in all_branches:
            has_inner_branch = any(other.add_node in branch.nodes for other in all_branches)
            if has_inner_branch or not set(branch.layers).isdisjoint(self._ignored_layers):
                continue
            if loss := self._predict_drop_loss(branch):
                groups = [name for name in branch.nodes if name in self._groups]
                term_indices = np.flatnonzero([name in branch.nodes for name in self._nodes])
                edit = Drop(layer=branch.layers[0])
                droppable.append(_DroppableBranch(edit, loss, branch.nodes, groups, term_indices))
        return droppable

    def _predict_drop_loss(self, branch: ResidualBranch) -> float | None:
        """Return the loss of pruning all inputs of the branch's last channel-mixing layer."""
        network = self._network
        mixing_layers = [
            name for name in branch.layers if mixes_channels(network.layers_by_name[name])
        ]
        if not mixing_layers:
            return None
        losses = [
            self._group_losses[group.name][0]
            for group, _ in self._coupling.get_segments(network.nodes[mixing_layers[-1]].inputs[0])
            if group.name in self._groups and group.name in branch.nodes
        ]
        return DROP_LOSS_FACTOR * sum(losses) + EPSILON if losses else None


def _normalize_losses(losses: Mapping[KeyT, Tensor], total_loss: float) -> dict[KeyT, np.ndarray]:
    return {
        key: (curve.double().cpu().numpy() / (total_loss + EPSILON)) ** LOSS_EXPONENT
        for key, curve in losses.items()
    }


@lru_cache(maxsize=4096)
def _make_pruning_edit(layer: str, channels: int) -> Narrow:
    """Cached, because consecutive allocations share most edits and validation is slow."""
    return Narrow(layer=layer, channels=channels)
