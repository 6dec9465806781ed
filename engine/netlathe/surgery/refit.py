"""Refit an edited network to its parent by least squares, layer by layer in execution order.

Each layer is solved to map its input in the edited network to its output in the parent, so it
also compensates for the error of the preceding layers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from netlathe.graph.blocks import is_residual_add
from netlathe.graph.layers import WeightedLayer, mixes_channels, rebuild_layer
from netlathe.graph.network import Node, NodeOutputs
from netlathe.graph.sampling import gather_activations
from netlathe.graph.summary import count_output_positions
from netlathe.graph.weighted import get_adapter
from netlathe.layers import VolterraConv2d
from netlathe.surgery.batch_norm import scale_filters
from netlathe.surgery.editor import GraphEditor
from netlathe.surgery.factorize import (
    compose_block_weight,
    find_linear_blocks,
    get_spatial_conv,
    initialize_block,
)
from netlathe.surgery.kernel_cropping import fit_cropped_kernel
from netlathe.surgery.parent import ParentStatistics, is_ungrouped_conv
from netlathe.surgery.ridge import DEFAULT_RIDGE, solve_ridge

# Stronger than the default, because the prior already compensates for the pruned channels.
SPATIAL_KERNEL_RIDGE = 1.0
RELU6_MAX = 6


@torch.no_grad()
def refit_layers(editor: GraphEditor, parent: ParentStatistics) -> None:
    """Replace the weighted layers of `editor.network` by copies that are fitted to `parent`."""
    copies = {
        name: _copy_with_bias(layer) for name, layer in editor.network.weighted_layers.items()
    }
    network = editor.network = editor.network.copy_with_changes(layers=copies)
    # The parent's linear blocks are factorized again: their rank-one terms are not orthogonal, so
    # pruning some of them changes the optimum of the others.
    inherited_blocks = (
        find_linear_blocks(network).items() & find_linear_blocks(parent.network).items()
    )
    blocks = editor.new_blocks | dict(inherited_blocks)

    def refit_node(node: Node, values: NodeOutputs) -> Any:
        name = node.name
        block_name = blocks.get(name)
        if block_name:
            source = node.inputs[0]
            weight = _transfer_weight(editor, parent, block_name, source, values[source])
            channels = editor.get_parent_channels(block_name)
            fisher = parent.fisher[block_name][channels][:, channels]
            initialize_block(editor, block_name, weight, values[source], fisher)
        if name in editor.new_norm_names:
            output = network.evaluate_node(node, values)
            scale = _rescale_for_relu6(copies[name], output, shift=not block_name)
            projection = copies[name.rpartition(":")[0]]
            projection.weight.mul_(scale[:, None, None])
        elif (
            not block_name
            and name in parent.activations
            and mixes_channels(parent.network.layers_by_name.get(name))
        ):
            _refit_layer(editor, parent, node, values)
        return network.evaluate_node(node, values)

    network.run_graph(parent.images, refit_node)


def _refit_layer(
    editor: GraphEditor, parent: ParentStatistics, node: Node, values: NodeOutputs
) -> None:
    network, name = editor.network, node.name
    layer = editor.get_layer(name)
    adapter = get_adapter(layer)
    [source] = node.inputs
    inputs = values[source]

    # The target is the parent's tensor `target_name`, minus the terms that are added to the output.
    target_name = editor.refit_targets.get(name, name)
    added_terms = []
    consumer = network.get_sole_consumer(name)
    if consumer and consumer.name in parent.activations and is_residual_add(network, consumer):
        added_terms = [values[operand] for operand in consumer.inputs if operand in values]
        if added_terms:
            target_name = consumer.name
    if isinstance(layer, VolterraConv2d):
        added_terms.append(layer.quadratic_term(inputs))

    ridge = DEFAULT_RIDGE
    if is_ungrouped_conv(layer) and adapter.kernel_size != (1, 1):
        # Each tap multiplies the unknowns, so take the prior from a regression on one tap.
        layer.weight.copy_(_transfer_weight(editor, parent, name, source, inputs))
        ridge = SPATIAL_KERNEL_RIDGE

    axis = adapter.get_channel_axis(inputs.dim())
    positions = _rescale_positions(
        parent.sampled_positions[name],
        _get_spatial_shape(parent.network.sample_shapes[target_name], axis),
        _get_spatial_shape(network.sample_shapes[name], axis),
    )
    target = parent.activations[target_name][:, editor.get_parent_channels(name)]
    target = target - sum(gather_activations(term, axis, positions) for term in added_terms)
    _solve_weights(layer, adapter.build_design_matrix(inputs, positions), target, ridge)


def _transfer_weight(
    editor: GraphEditor, parent: ParentStatistics, name: str, source: str, inputs: Tensor
) -> Tensor:
    """Return the parent's weight of the ungrouped convolution `name`, adapted to `inputs`.

    The weight is composed with a regression from `inputs`, the output of `source` in the edited
    network, to the convolution's input in the parent.
    """
    weight, parent_source = compose_block_weight(parent.network, name)
    parent_size = parent.network.sample_shapes[parent_source][1:]
    positions = _rescale_positions(
        parent.sampled_positions[parent_source], parent_size, inputs.shape[2:]
    )
    x = gather_activations(inputs, 1, positions)
    y = parent.activations[parent_source]
    identity = torch.eye(y.shape[1], device=y.device)[editor.get_parent_channels(source)]
    [coefficients] = solve_ridge(x[None], y[None], identity[None])
    weight = weight[editor.get_parent_channels(name)]
    weight = (weight.movedim(1, -1) @ coefficients.T).movedim(-1, 1)

    parent_conv = get_spatial_conv(parent.network, name)
    kernel_size = get_spatial_conv(editor.network, name).kernel_size
    if parent_conv.kernel_size == kernel_size:
        return weight
    position_count = count_output_positions(editor.network, name)
    cropped_weight, _ = fit_cropped_kernel(parent_conv, position_count, weight, inputs, kernel_size)
    return cropped_weight


def _get_spatial_shape(sample_shape: torch.Size, channel_axis: int) -> tuple[int, ...]:
    """Return `sample_shape` without the channels. `channel_axis` counts the batch axis."""
    return (*sample_shape[: channel_axis - 1], *sample_shape[channel_axis:])


def _rescale_positions(
    positions: Tensor, old_size: Sequence[int], new_size: Sequence[int]
) -> Tensor:
    """Return the nearest flat positions in a feature map that is resized to `new_size`."""
    if old_size == new_size:
        return positions
    (old_height, old_width), (new_height, new_width) = old_size, new_size
    y, x = torch.unravel_index(positions, old_size)
    new_y = (2 * y + 1) * new_height // (2 * old_height)
    new_x = (2 * x + 1) * new_width // (2 * old_width)
    return new_y * new_width + new_x


def _rescale_for_relu6(conv: WeightedLayer, output: Tensor, shift: bool) -> Tensor:
    """Divide each channel of `conv` so that `output` stays below 6, and return the divisors.

    With `shift`, also move it above 0.
    """
    std, mean = torch.std_mean(output, (0, 2, 3))
    low = torch.maximum(output.amin((0, 2, 3)), mean - 4 * std) * shift
    high = torch.minimum(output.amax((0, 2, 3)), mean + 6 * std)
    scale = torch.maximum(high - low, std) / RELU6_MAX + 1e-12
    bias = conv.state_dict()["bias"]
    conv.load_state_dict(scale_filters(conv, 1 / scale) | {"bias": (bias - low) / scale})
    return scale


def _copy_with_bias(layer: WeightedLayer) -> WeightedLayer:
    """Return a copy to solve in place. Its bias will absorb the mean of the pruned channels."""
    zero_bias = layer.weight.new_zeros(get_adapter(layer).output_channels)
    return rebuild_layer(layer, {"bias": zero_bias} | layer.state_dict())


def _solve_weights(
    layer: WeightedLayer, design_matrix: Tensor, target: Tensor, ridge: float
) -> None:
    """Set weight and bias by ridge regression from (rows, taps, in) to (rows, out)."""
    adapter = get_adapter(layer)
    groups = adapter.groups
    weight = adapter.get_filters()["weight"].movedim(1, -1)  # (out, *kernel, in / groups)
    x = design_matrix.unflatten(2, (groups, -1)).movedim(2, 0).flatten(2)
    y = target.unflatten(1, (groups, -1)).movedim(1, 0)
    prior = weight.flatten(1).unflatten(0, (groups, -1)).mT.clone()
    x_mean, y_mean = x.mean(1, keepdim=True), y.mean(1, keepdim=True)
    solution = solve_ridge(x - x_mean, y - y_mean, prior, ridge)
    filters = {
        "weight": solution.mT.reshape(weight.shape).movedim(-1, 1),
        "bias": (y_mean - x_mean @ solution).flatten(),
    }
    # Not strict: a Volterra layer keeps its quadratic term.
    layer.load_state_dict(adapter.convert_to_state_dict(filters, groups), strict=False)
