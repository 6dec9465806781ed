"""Grouped convolution (the operation `split`; Shankar et al., CVPR 2016).

The paper retrains from scratch. Here channels are first permuted so that the diagonal blocks have
the largest squared weights. The permutation is folded into the adjacent layers, so it has no cost
at run time.
"""

from collections.abc import Sequence

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from netlathe.errors import InputError
from netlathe.graph.coupling import ChannelCoupling
from netlathe.graph.layers import rebuild_from_filters
from netlathe.graph.weighted import get_adapter
from netlathe.plan import Split
from netlathe.surgery.editor import GraphEditor

ASSIGNMENT_ITERATIONS = 3


@torch.no_grad()
def group_convolutions(editor: GraphEditor, edits: Sequence[Split]) -> None:
    """Replace each edit's layer by a convolution with `groups` groups."""
    for edit in edits:
        adapter = get_adapter(editor.get_layer(edit.layer))
        if not adapter.is_convolution or adapter.groups > 1:
            raise InputError(f"cannot split {edit.layer!r}: choose an ungrouped convolution")
        if adapter.input_channels % edit.groups or adapter.output_channels % edit.groups:
            raise InputError(
                f"cannot split {edit.layer!r} with groups={edit.groups}: choose a divisor of both "
                f"its {adapter.input_channels} input and {adapter.output_channels} output channels"
            )
    _permute_channels(editor, edits)
    layers = {}
    for edit in edits:
        layer = editor.get_layer(edit.layer)
        filters = {
            key: tensor if key == "bias" else _extract_diagonal_blocks(tensor, edit.groups)
            for key, tensor in get_adapter(layer).get_filters().items()
        }
        layers[edit.layer] = rebuild_from_filters(layer, filters, edit.groups)
    editor.network = editor.network.copy_with_changes(layers=layers)
    editor.needs_refit = True


def _extract_diagonal_blocks(weight: Tensor, groups: int) -> Tensor:
    row_blocks = weight.chunk(groups)
    return torch.cat([block.chunk(groups, 1)[index] for index, block in enumerate(row_blocks)])


def _permute_channels(editor: GraphEditor, edits: Sequence[Split]) -> None:
    """Permute each channel group for the first edit whose layer reads or produces it."""
    coupling = ChannelCoupling(editor.network)
    permutations: dict[str, Tensor] = {}

    def get_permutation(tensor: str, channel_count: int) -> Tensor:
        indices = coupling.get_channel_indices(tensor, permutations)
        return torch.arange(channel_count) if indices is None else indices

    def find_permutable_group(tensor: str, channel_count: int) -> str | None:
        group = coupling.get_group(tensor)
        if group is None or group.pinned or group.name in permutations:
            return None
        return group.name if group.block_count == 1 and group.size == channel_count else None

    for edit in edits:
        source = editor.network.nodes[edit.layer].inputs[0]
        weight = get_adapter(editor.get_layer(edit.layer)).get_filters()["weight"]
        energy = weight.square().sum((2, 3)).cpu()  # (out, in)
        rows = get_permutation(edit.layer, energy.shape[0])
        columns = get_permutation(source, energy.shape[1])
        output_group = find_permutable_group(edit.layer, len(rows))
        input_group = find_permutable_group(source, len(columns))
        if input_group == output_group:
            continue
        iteration_count = 1
        if input_group and output_group:
            # Alternating assignment finds a local optimum, so start from a spectral partition.
            centered = energy - energy.mean(0) - energy.mean(1, keepdim=True) + energy.mean()
            columns = torch.linalg.svd(centered, full_matrices=False).Vh[0].argsort()
            iteration_count = ASSIGNMENT_ITERATIONS
        for _ in range(iteration_count):
            if output_group:
                rows = permutations[output_group] = _assign_rows(energy[:, columns], edit.groups)
            if input_group:
                columns = permutations[input_group] = _assign_rows(energy[rows].T, edit.groups)
    editor.select_channels(coupling, permutations)


def _assign_rows(energy: Tensor, groups: int) -> Tensor:
    """Return the row permutation that maximizes the sum over the diagonal blocks of `energy`."""
    gain = energy.unflatten(1, (groups, -1)).sum(2).repeat_interleave(len(energy) // groups, 1)
    return torch.from_numpy(linear_sum_assignment(gain.T.numpy(), maximize=True)[1])
