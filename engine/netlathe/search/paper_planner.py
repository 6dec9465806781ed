"""The `separation` strategy: plans from the paper's rule over lambda, with and without stretch."""

import math
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from netlathe.graph.coupling import ChannelCoupling
from netlathe.graph.layers import get_channel_counts
from netlathe.graph.network import Network
from netlathe.plan import Edit, Split, Stretch
from netlathe.report import LayerSeparation
from netlathe.search.separation import DEFAULT_LAMBDA, compute_factors
from netlathe.surgery.widen import compute_widened_size

# The paper's default first, then values increasingly far from it.
LAMBDAS = (DEFAULT_LAMBDA, 0.125, 0.18, 0.09, 0.35, 0.0625, 0.5, 0.045, 0.03, 0.015)
WIDTH_MULTIPLE = 8  # stretched widths are rounded up to it, so that splits can divide them


def plan_separation_edits(
    network: Network,
    separation: Sequence[LayerSeparation],
    lambda_: float,
    operations: Collection[str],
    ignored_layers: Collection[str] = (),
) -> tuple[Edit, ...]:
    """Return the paper's edits at `lambda_`, for all convolutions except the first and last."""
    coupling = ChannelCoupling(network, ignored_layers)
    convs = [
        name for name, layer in network.weighted_layers.items() if isinstance(layer, nn.Conv2d)
    ]
    stretch_factors, group_counts = {}, {}
    for stage in separation:
        factors = compute_factors(stage.p, stage.q, stage.xi, lambda_)
        for name in stage.convs:
            if name in convs[1:-1] and name not in ignored_layers:
                stretch_factors[name], group_counts[name] = factors
    stretches = _plan_stretches(coupling, stretch_factors) if "stretch" in operations else []
    if "split" not in operations:
        return tuple(stretches)
    stretched_channels = {
        edit.layer: torch.arange(compute_widened_size(coupling.groups[edit.layer], edit.factor))
        for edit in stretches
    }
    return (*stretches, *_plan_splits(network, coupling, group_counts, stretched_channels))


def _plan_stretches(
    coupling: ChannelCoupling, stretch_factors: Mapping[str, float]
) -> list[Stretch]:
    edits = []
    for group in coupling.groups.values():
        # Coupled layers are widened together, by the smallest of their factors.
        factor = min((stretch_factors.get(name, 1.0) for name in group.producers), default=1.0)
        if factor > 1 and not group.pinned:
            multiple = math.gcd(group.size, WIDTH_MULTIPLE)
            factor = math.ceil(group.size * factor / multiple) * multiple / group.size
            edits.append(Stretch(layer=group.name, factor=factor))
    return edits


def _plan_splits(
    network: Network,
    coupling: ChannelCoupling,
    group_counts: Mapping[str, int],
    stretched_channels: Mapping[str, Tensor],
) -> list[Split]:
    def count_channels(tensor: str, original_count: int) -> int:
        positions = coupling.get_channel_indices(tensor, stretched_channels)
        return original_count if positions is None else len(positions)

    edits = []
    for name, group_count in group_counts.items():
        conv = network.weighted_layers[name]
        in_channels, out_channels = get_channel_counts(conv)
        groups = math.gcd(
            group_count,
            count_channels(network.nodes[name].inputs[0], in_channels),
            count_channels(name, out_channels),
        )
        if conv.groups == 1 and groups > 1:
            edits.append(Split(layer=name, groups=groups))
    return edits


def sweep_lambdas(
    network: Network,
    separation: Sequence[LayerSeparation],
    operations: Collection[str],
    count: int,
    ignored_layers: Collection[str] = (),
) -> dict[tuple[Edit, ...], str]:
    """Return up to `count` distinct sets of edits, each with a description of its origin."""
    reasons: dict[tuple[Edit, ...], str] = {}
    for lambda_ in LAMBDAS:
        for allowed_operations in (operations, set(operations) - {"stretch"}):
            edits = plan_separation_edits(
                network, separation, lambda_, allowed_operations, ignored_layers
            )
            if edits:
                used_operations = " and ".join(dict.fromkeys(edit.op for edit in edits))
                reasons.setdefault(
                    edits, f"The paper's rule at lambda {lambda_}: {used_operations}."
                )
    return dict(list(reasons.items())[:count])
