"""Widening (the operation `stretch`; Shankar et al., CVPR 2016): add output channels to a layer.

The paper retrains from scratch. Here the function is preserved: the new channels are noisy copies
of the most important ones, and their consumers start with zero weights for them. That is inexact
only if a statistic spans the channels, as in LayerNorm, and the network is then refitted.
"""

import math
from collections.abc import Sequence

import torch

from netlathe.graph.channels import ChannelGroup
from netlathe.graph.coupling import ChannelCoupling
from netlathe.plan import Stretch
from netlathe.surgery.editor import GraphEditor


def compute_widened_size(group: ChannelGroup, factor: float) -> int:
    """Return `factor` times the group's size, rounded up to a multiple of its block count."""
    return math.ceil(round(group.size * factor, 6) / group.block_count) * group.block_count


def widen_layers(editor: GraphEditor, edits: Sequence[Stretch]) -> None:
    """Multiply the output channels of each edit's layer, and all coupled ones, by `factor`."""
    coupling = ChannelCoupling(editor.network)
    selection = {}
    for edit in edits:
        group = editor.get_prunable_group(coupling, edit.layer)
        editor.needs_refit |= group.is_pooled
        ranks = editor.get_channel_order(group).argsort()
        blocks = torch.arange(group.size).view(group.block_count, -1)
        sorted_blocks = blocks.gather(1, ranks[blocks].argsort(1))  # most important first
        added_per_block = (
            compute_widened_size(group, edit.factor) - group.size
        ) // group.block_count
        duplicates = sorted_blocks[:, torch.arange(added_per_block) % blocks.shape[1]]
        selection[group.name] = torch.cat([blocks, duplicates], 1).flatten()
    editor.select_channels(coupling, selection)
