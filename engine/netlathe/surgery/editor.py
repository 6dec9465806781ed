"""The state of a network during surgery, and channel selection across coupled layers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches

import torch
from torch import Tensor, nn

from netlathe.errors import InputError
from netlathe.graph.channels import ChannelGroup
from netlathe.graph.coupling import ChannelCoupling
from netlathe.graph.layers import (
    BatchNorm,
    Constant,
    WeightedLayer,
    rebuild_from_filters,
    rebuild_layer,
)
from netlathe.graph.network import Network, Node
from netlathe.graph.weighted import get_adapter

# Multiplicative noise that breaks the symmetry between a duplicated channel and its original.
DUPLICATE_NOISE_STD = 0.3


@dataclass
class GraphEditor:
    """A network that is being edited, and its correspondence to the parent, for the refit."""

    network: Network  # with BatchNorm folded
    # By producing layer: the parent's channel indices, most important first.
    channel_orders: Mapping[str, Tensor]
    # By tensor: the index in the parent of each of its channels.
    parent_channels: dict[str, Tensor] = field(default_factory=dict)
    # By shortcut layer: the removed residual addition whose output it must reproduce.
    refit_targets: dict[str, str] = field(default_factory=dict)
    # By new layer: the name of the BatchNorm to insert after it.
    new_norm_names: dict[str, str] = field(default_factory=dict)
    # By the first layer of a new inverted residual block: the convolution that the block replaces.
    new_blocks: dict[str, str] = field(default_factory=dict)
    needs_refit: bool = False

    def __post_init__(self) -> None:
        self.parent_network = self.network  # before any edit

    def get_layer(self, name: str) -> WeightedLayer:
        """Return the weighted layer `name`. Raise InputError if there is none."""
        layers = self.network.weighted_layers
        if name not in layers:
            nearest = ", ".join(get_close_matches(name, layers, cutoff=0))
            raise InputError(f"the network has no layer {name!r}: the nearest are {nearest}")
        return layers[name]

    def get_prunable_group(self, coupling: ChannelCoupling, name: str) -> ChannelGroup:
        """Return the group of the layer's output channels. Raise InputError if it is pinned."""
        self.get_layer(name)  # rejects an unknown name
        group = coupling.get_group(name)
        if group is None or group.pinned:
            reason = coupling.get_pin_reason(name) or "they come from several layers"
            raise InputError(
                f"the channels of {name!r} cannot change, because {reason}: remove the edit"
            )
        return group

    def get_parent_channels(self, tensor: str) -> Tensor | slice:
        """Return the index that selects the channels of `tensor` from the parent's."""
        return self.parent_channels.get(tensor, slice(None))

    def get_channel_order(self, group: ChannelGroup) -> Tensor:
        """Return the group's channel indices, most important first."""
        if group.name not in self.channel_orders:
            # A plan is only being validated, or a dropped branch pinned the group in the parent.
            return torch.arange(group.size).view(group.block_count, -1).T.flatten()
        ranks = self.channel_orders[group.name].argsort()
        channels = self.parent_channels.get(group.name, torch.arange(group.size))[: group.size]
        # In the parent, a dropped branch may have subdivided the layer into several segments.
        return ranks[channels % len(ranks)].argsort(stable=True)

    @torch.no_grad()
    def select_channels(self, coupling: ChannelCoupling, selection: Mapping[str, Tensor]) -> None:
        """Give each group in `selection` the listed channels, in that order, in all its layers.

        The consumers of a repeated channel get zero weights for the duplicates.
        """
        network = self.network
        layers: dict[str, nn.Module] = {}
        for name, layer in network.layers_by_name.items():
            indices = coupling.get_channel_indices(name, selection)
            if isinstance(layer, WeightedLayer):
                input_indices = coupling.get_channel_indices(
                    network.nodes[name].inputs[0], selection
                )
                if indices is not None or input_indices is not None:
                    layers[name] = _select_layer_channels(layer, indices, input_indices)
            elif isinstance(layer, Constant) and indices is not None:
                layers[name] = layer.select_indices(coupling.layouts[name].axis, indices)
            elif isinstance(layer, BatchNorm) and indices is not None:
                state = {
                    key: tensor[indices] if tensor.dim() else tensor
                    for key, tensor in layer.state_dict().items()
                }
                layers[name] = rebuild_layer(layer, state)

        resized_norms = []
        for name, node in network.nodes.items():
            indices = coupling.get_channel_indices(name, selection)
            if indices is None:
                continue
            previous = self.parent_channels.get(name)
            self.parent_channels[name] = indices if previous is None else previous[indices]
            if "normalized_shape" in node.args:
                args = {**node.args, "normalized_shape": [len(indices)]}
                resized_norms.append(Node(name, node.op, args))
        self.network = network.copy_with_changes(layers=layers, add=resized_norms)


def _select_layer_channels(
    layer: WeightedLayer, output_indices: Tensor | None, input_indices: Tensor | None
) -> WeightedLayer:
    """Return a sliced layer, with zeros for duplicate inputs and noise on duplicate outputs."""
    adapter = get_adapter(layer)
    filters, groups = adapter.slice_filters(output_indices, input_indices)
    for key, weight in filters.items():
        if key == "bias" or adapter.is_depthwise:
            continue
        if input_indices is not None:
            masks = _find_duplicates(input_indices).chunk(groups)
            for group_weight, is_duplicate in zip(weight.chunk(groups), masks, strict=True):
                group_weight[:, is_duplicate] = 0
        if output_indices is not None:
            is_duplicate = _find_duplicates(output_indices)
            if is_duplicate.any():
                noise = torch.randn_like(weight[is_duplicate])
                weight[is_duplicate] *= 1 + DUPLICATE_NOISE_STD * noise
    return rebuild_from_filters(layer, filters, groups)


def _find_duplicates(indices: Tensor) -> Tensor:
    """Return a mask of the entries of `indices` that equal an earlier entry."""
    offsets = torch.arange(len(indices))
    first_offsets = offsets.new_zeros(int(indices.max()) + 1)
    first_offsets.scatter_reduce_(0, indices, offsets, "amin", include_self=False)
    return first_offsets[indices] != offsets
