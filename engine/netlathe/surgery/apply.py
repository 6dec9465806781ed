"""Validate a plan's edits, and apply them to a copy of a trained network."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from torch import Tensor, nn

from netlathe.errors import InputError
from netlathe.graph.blocks import find_residual_branches
from netlathe.graph.coupling import ChannelCoupling
from netlathe.graph.layers import get_channel_counts
from netlathe.graph.network import Network
from netlathe.graph.summary import check_parameter_count, count_params
from netlathe.plan import Edit, Plan
from netlathe.surgery.batch_norm import fold_norms, restore_norms
from netlathe.surgery.drop_branch import drop_branches
from netlathe.surgery.editor import GraphEditor
from netlathe.surgery.factorize import can_factorize, factorize_convolutions
from netlathe.surgery.grouped_convolution import group_convolutions
from netlathe.surgery.parent import ParentStatistics
from netlathe.surgery.prune import prune_layers
from netlathe.surgery.refit import refit_layers
from netlathe.surgery.resize import resize_input
from netlathe.surgery.volterra import add_quadratic_terms
from netlathe.surgery.widen import widen_layers

NORM_IMAGE_COUNT = 256  # for the statistics of the restored BatchNorms

# By user-facing name. They are applied in this order, regardless of the order in a plan.
OPERATIONS: dict[str, Callable[[GraphEditor, Sequence[Any]], None]] = {
    "drop": drop_branches,
    "narrow": prune_layers,
    "stretch": widen_layers,
    "split": group_convolutions,
    "invert": factorize_convolutions,
    "volterra": add_quadratic_terms,
    "resize": resize_input,
}


def check_refinable(
    network: Network, operations: Collection[str], ignore_patterns: Collection[str] = ()
) -> None:
    """Raise InputError if no operation applies, or if one of `ignore_patterns` matches no layer."""
    convs = {
        name: layer
        for name, layer in network.weighted_layers.items()
        if isinstance(layer, nn.Conv2d)
    }
    if not convs:
        raise InputError("the model has no convolution: set model to a CNN")
    for pattern in ignore_patterns:
        if not network.match_layers([pattern]):
            nearest = ", ".join(get_close_matches(pattern, network.weighted_layers, cutoff=0))
            raise InputError(f"fence: no layer matches {pattern!r}: the nearest are {nearest}")
    ignored_layers = network.match_layers(ignore_patterns)
    convs = {name: conv for name, conv in convs.items() if name not in ignored_layers}
    groups = list(ChannelCoupling(network, ignored_layers).groups.values())
    has_prunable_group = any(not group.pinned for group in groups)
    branches = find_residual_branches(network)
    is_applicable = {
        "drop": any(set(branch.layers).isdisjoint(ignored_layers) for branch in branches),
        "narrow": has_prunable_group,
        "stretch": has_prunable_group,
        "split": any(
            conv.groups == 1 and math.gcd(*get_channel_counts(conv)) > 1 for conv in convs.values()
        ),
        "invert": any(can_factorize(network, name) for name in convs),
    }
    # The other operations apply to any network, so they do not count when combined with these.
    requested = [name for name in operations if name in is_applicable]
    if requested and not any(is_applicable[name] for name in requested):
        detail = ""
        if groups and not has_prunable_group:
            detail = f" (the channels of {groups[0].name} are pinned, because {groups[0].pinned})"
        raise InputError(
            f"{', '.join(requested)} can change nothing in this model{detail}: "
            "add others to operations, or choose another model"
        )


def check_plans(network: Network, plans: Sequence[Plan], max_params: int) -> None:
    """Raise InputError if a plan is invalid or exceeds `max_params`. Parents must come first."""
    if not plans:
        return
    networks = {"baseline": fold_norms(network)[0]}
    for plan in plans:
        try:
            networks[plan.name] = edit_structure(networks[plan.parent], plan.edits, {}).network
            check_parameter_count(count_params(networks[plan.name]), max_params)
        except InputError as error:
            raise InputError(f"plan {plan.name!r}: {error}") from error


def edit_structure(
    folded_network: Network, edits: Sequence[Edit], channel_orders: Mapping[str, Tensor]
) -> GraphEditor:
    """Return an editor with `edits` applied but not refitted.

    `folded_network` is not modified, and shares its unchanged layers with the result.
    """
    editor = GraphEditor(folded_network, channel_orders)
    for name, apply_operation in OPERATIONS.items():
        if operation_edits := [edit for edit in edits if edit.op == name]:
            apply_operation(editor, operation_edits)
    return editor


def apply_edits(
    parent: ParentStatistics,
    edits: Sequence[Edit],
    channel_orders: Mapping[str, Tensor],
    refit: bool = True,
) -> Network:
    """Return a new, trainable network with `edits` applied that approximates `parent`."""
    editor = edit_structure(parent.network, edits, channel_orders)
    if editor.needs_refit and refit:
        refit_layers(editor, parent)
    norm_names = parent.norm_names | editor.new_norm_names
    return restore_norms(editor.network, norm_names, parent.images[:NORM_IMAGE_COUNT]).copy()
