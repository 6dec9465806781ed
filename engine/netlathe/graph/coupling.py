"""Channel dependency analysis: which channels must be pruned together, and which are pinned."""

import math
from collections.abc import Iterable

from torch import nn

from netlathe.graph.channels import ChannelGroup, ChannelGroups, ChannelLayout, Segment
from netlathe.graph.layers import BatchNorm, Constant
from netlathe.graph.network import LAYER, Network, Node, Ref
from netlathe.graph.operators import resolve_operator
from netlathe.graph.shapes import PROBE_BATCH_SIZE
from netlathe.graph.weighted import get_adapter


class ChannelCoupling(ChannelGroups):
    """The channel groups of a network. The inputs and outputs of `ignored_layers` are pinned.

    Each `_propagate_*` method returns the layout of a node's output, or None if it is fixed.
    """

    def __init__(self, network: Network, ignored_layers: Iterable[str] = ()) -> None:
        super().__init__()
        self.network = network
        # Operator arguments and broadcasting count the batch axis.
        self._shapes = {
            name: spec.get_batched_shape(PROBE_BATCH_SIZE)
            for name, spec in network.tensor_specs.items()
        }
        for node in network.nodes.values():
            propagate = self._propagate_layer if node.op == LAYER else self._propagate_operator
            if (layout := propagate(node)) is not None:
                self.layouts[node.name] = layout
        self._pin_channels(network.outputs, "they are the network's output")
        for name in ignored_layers:
            if name in network.nodes:
                self._pin_channels([name, *network.nodes[name].inputs], f"{name} is fenced off")
        for name, layout in self.layouts.items():
            resolved = tuple((group.name, repeat) for group, repeat in self.get_segments(name))
            self.layouts[name] = ChannelLayout(layout.axis, resolved)

    def count_output_channels(self, producer: str, group_size: int) -> int:
        """Return the output channels of `producer` when its group has `group_size` channels."""
        return group_size * len(self.get_segments(producer))

    def _propagate_layer(self, node: Node) -> ChannelLayout | None:
        layer = self.network.layers_by_name[node.name]
        if not node.inputs:
            return None
        source = node.inputs[0]
        if isinstance(layer, nn.Dropout):
            return self.layouts.get(source)
        if isinstance(layer, BatchNorm):
            return self._get_input_layout(node, channel_axis=1)
        adapter = get_adapter(layer)
        axis = adapter.get_channel_axis(len(self._shapes[source]))
        input_layout = self._get_input_layout(node, axis)
        if adapter.is_depthwise:
            multiplier = adapter.output_channels // adapter.input_channels
            return input_layout.repeat_channels(multiplier) if input_layout else None
        reason = f"the groups of the convolution {node.name} span several channel segments"
        self._require_blocks(source, adapter.groups, reason)
        group = ChannelGroup(
            node.name, adapter.output_channels, [node.name], block_count=adapter.groups
        )
        if group.size == 1:
            group.pinned = "there is only one channel"
        self.groups[node.name] = group
        return ChannelLayout(axis, ((node.name, 1),))

    def _get_input_layout(self, node: Node, channel_axis: int) -> ChannelLayout | None:
        """Return the layout of a layer's input. Pin it and return None if its axis differs."""
        layout = self.layouts.get(node.inputs[0])
        if layout and layout.axis != channel_axis:
            self._pin_channels(node.inputs, f"{node.name} operates along another axis")
            return None
        return layout

    def _require_blocks(self, tensor: str, block_count: int, pin_reason: str) -> None:
        """Require `block_count` equal blocks of channels, or pin a tensor of several segments."""
        match self.get_segments(tensor):
            case [(group, 1)]:
                group.block_count = math.lcm(group.block_count, block_count)
            case _ if block_count > 1:
                self._pin_channels([tensor], pin_reason)

    def _propagate_operator(self, node: Node) -> ChannelLayout | None:
        """Pin the inputs unless the operator is known to work for any number of channels."""
        shapes, args = self._shapes, node.args
        _, role = resolve_operator(node.op)
        tracked_inputs = [name for name in node.inputs if name in self.layouts]
        if not tracked_inputs or node.op == "aten.sym_size.int":  # only the batch size is symbolic
            return None
        source = tracked_inputs[0]
        if node.op == "getitem":  # a tuple has a layout only if all its tensors share it
            return self.layouts[source]
        if source not in shapes or (node.name not in shapes and role not in ("chunk", "spatial")):
            return self._propagate_opaque(node)
        layout, input_shape = self.layouts[source], shapes[source]
        axis, rank = layout.axis, len(input_shape)

        if role == "elementwise" or (role == "cat" and args["dim"] % rank != axis):
            return self._propagate_elementwise(node)
        if role == "cat":
            return self._propagate_concatenation(node, axis)
        if role == "norm":
            return self._propagate_norm(node, source)
        if role == "spatial" and axis < rank - 2:
            return layout
        if role == "pad" and not any(args["pad"][2 * (rank - 1 - axis) :][:2]):
            return layout
        if role in ("single_axis", "chunk") and args["dim"] % rank != axis:
            return layout
        if role == "chunk" and self._couple_tensors([source], args["chunks"]):
            return ChannelLayout(axis, self._chunk_segments([source], args["chunks"])[0])
        if role == "expand" and len(args["size"]) == rank and args["size"][axis] == -1:
            return layout
        if role in ("mean_reduction", "sum_reduction") and args.get("dim"):
            reduced_axes = [dim % rank for dim in args["dim"]]
            if axis not in reduced_axes:
                removed_count = 0 if args["keepdim"] else sum(dim < axis for dim in reduced_axes)
                return ChannelLayout(axis - removed_count, layout.segments)
            if role == "mean_reduction":
                self._mark_pooled(source)
                return None
        if role == "flatten" and args["start_dim"] % rank >= axis:
            return layout.repeat_channels(shapes[node.name][axis] // input_shape[axis])
        if role == "spatial_reshape" and axis == 1 and shapes[node.name][:2] == input_shape[:2]:
            return layout
        if role == "permute":
            order = [dim % rank for dim in args.get("dims", range(rank))]
            if "dim0" in args:
                order[args["dim0"]], order[args["dim1"]] = order[args["dim1"]], order[args["dim0"]]
            return ChannelLayout(order.index(axis), layout.segments)
        return self._propagate_opaque(node)

    def _propagate_opaque(self, node: Node) -> ChannelLayout | None:
        self._pin_channels(node.inputs, f"{node.name} ({node.op}) depends on their number or order")
        return None

    def _mark_pooled(self, tensor: str) -> None:
        for group, _ in self.get_segments(tensor):
            group.is_pooled = True

    def _propagate_norm(self, node: Node, source: str) -> ChannelLayout | None:
        shapes, args = self._shapes, node.args
        layout = self.layouts[source]
        parameters = [name for name in node.inputs if name != source]
        is_channels_last = "normalized_shape" in args  # LayerNorm or RMSNorm
        if (
            args.get("input", args.get("self")) != Ref(source)
            or layout.axis != (len(shapes[source]) - 1 if is_channels_last else 1)
            or (is_channels_last and len(args["normalized_shape"]) > 1)
            or not all(map(self._is_sliceable_constant, parameters))
        ):
            return self._propagate_opaque(node)
        for name in parameters:
            if shapes[name] == (shapes[source][layout.axis],):
                self.layouts[name] = ChannelLayout(0, layout.segments)
        if is_channels_last or "num_groups" in args:
            self._mark_pooled(source)
            reason = f"the groups of {node.name} span several channel segments"
            self._require_blocks(source, args.get("num_groups", 1), reason)
        return layout

    def _is_sliceable_constant(self, name: str) -> bool:
        """Return True for a constant with one consumer, whose channels it can therefore follow."""
        is_constant = isinstance(self.network.layers_by_name.get(name), Constant)
        return is_constant and self.network.get_sole_consumer(name) is not None

    def _propagate_concatenation(self, node: Node, axis: int) -> ChannelLayout | None:
        segments: list[Segment] = []
        for name in node.inputs:
            layout = self.layouts.get(name)
            if layout is None or layout.axis != axis:
                self._pin_channels([name], f"{node.name} concatenates them along another axis")
                fixed_group = ChannelGroup(f"{node.name}/{name}", self._shapes[name][axis])
                fixed_group.pinned = f"they come from {name}"
                self.groups[fixed_group.name] = fixed_group
                layout = ChannelLayout(axis, ((fixed_group.name, 1),))
            segments += layout.segments
        return ChannelLayout(axis, tuple(segments))

    def _propagate_elementwise(self, node: Node) -> ChannelLayout | None:
        """Couple the operands of a node whose channels correspond one to one."""
        shapes = self._shapes
        operands = [name for name in node.inputs if name in shapes]
        widest = max(
            (name for name in operands if name in self.layouts),
            key=lambda name: shapes[name][self.layouts[name].axis],
        )
        # Negative, because broadcasting aligns the trailing axes.
        axis = self.layouts[widest].axis - len(shapes[widest])
        coupled = [widest]
        constants = []
        for name in operands:
            if len(shapes[name]) < -axis or shapes[name][axis] == 1:
                self._pin_channels([name], f"{node.name} broadcasts them")
            elif name in self.layouts and self.layouts[name].axis - len(shapes[name]) == axis:
                coupled.append(name)
            elif self._is_sliceable_constant(name) and shapes[name][axis] == shapes[widest][axis]:
                constants.append(name)
            else:
                self._pin_channels(operands, f"{node.name} couples them to {name}, which is fixed")
                return None
        if not self._couple_tensors(coupled):
            self._pin_channels(operands, f"{node.name} couples them to another channel layout")
            return None
        segments = self.layouts[widest].segments
        for name in constants:
            self.layouts[name] = ChannelLayout(len(shapes[name]) + axis, segments)
        return ChannelLayout(len(shapes[node.name]) + axis, segments)
