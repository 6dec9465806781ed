"""Low-rank factorization (the operation `invert`): replace a convolution by a MobileNetV2 block.

The inverted residual block (Sandler et al., CVPR 2018) is initialized from a low-rank
factorization of the convolution, and its projection keeps the convolution's name. Without the
depthwise layer, it is the paper's linear bottleneck.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from netlathe.errors import InputError
from netlathe.graph.layers import WeightedLayer, rebuild_layer
from netlathe.graph.network import Network, Node, Ref, make_layer_node
from netlathe.graph.sampling import gather_activations, sample_positions
from netlathe.graph.summary import count_output_positions
from netlathe.graph.weighted import get_adapter
from netlathe.plan import Invert
from netlathe.surgery.batch_norm import FILTER_RMS
from netlathe.surgery.editor import GraphEditor
from netlathe.surgery.low_rank_factorization import LowRankFactorization, SecondMoments
from netlathe.surgery.parent import ACTIVATION_ROW_COUNT, is_ungrouped_conv

DEPTHWISE_FILTER_RMS = 0.15
TAP_ROW_COUNT = 512  # for the second moment over kernel taps


def get_block_layer_names(name: str) -> tuple[str, str]:
    """Return the names of the expansion and depthwise layers that precede the projection `name`."""
    return f"{name}:expand", f"{name}:depthwise"


def can_factorize(network: Network, name: str) -> bool:
    """Return True for an ungrouped convolution that is not part of a factorized block."""
    is_projection = any(part in network.nodes for part in get_block_layer_names(name))
    is_in_block = is_projection or name.endswith(":expand")
    return is_ungrouped_conv(network.layers_by_name[name]) and not is_in_block


def find_linear_blocks(network: Network) -> dict[str, str]:
    """Return {expansion name: projection name} of the factorized blocks without activations."""
    layers = network.layers_by_name
    blocks = {}
    for name, layer in network.weighted_layers.items():
        expand_name, depthwise_name = get_block_layer_names(name)
        chain = [part for part in (expand_name, depthwise_name, name) if part in layers]
        is_linear = all(
            network.nodes[second].inputs == [first] for first, second in pairwise(chain)
        )
        if is_linear and is_ungrouped_conv(layer) and is_ungrouped_conv(layers.get(expand_name)):
            blocks[expand_name] = name
    return blocks


def get_spatial_conv(network: Network, name: str) -> nn.Conv2d:
    """Return the layer with the kernel size and stride of the convolution or block `name`."""
    layers = network.layers_by_name
    expand_name, depthwise_name = get_block_layer_names(name)
    layer = next(layers[part] for part in (depthwise_name, expand_name, name) if part in layers)
    assert isinstance(layer, nn.Conv2d)
    return layer


def compose_block_weight(network: Network, name: str) -> tuple[Tensor, str]:
    """Return the equivalent weight of the convolution or block `name`, and its input's name."""
    layers = network.weighted_layers
    expand_name, depthwise_name = get_block_layer_names(name)
    if expand_name not in layers:
        return layers[name].weight, network.nodes[name].inputs[0]
    filters = layers[expand_name].weight
    if depthwise_name in layers:
        filters = filters * layers[depthwise_name].weight
    weight = torch.tensordot(layers[name].weight.flatten(1), filters, 1)
    return weight, network.nodes[expand_name].inputs[0]


def factorize_convolutions(editor: GraphEditor, edits: Sequence[Invert]) -> None:
    """Replace each edit's layer by a random block. The refit initializes it, which needs data."""
    layers: dict[str, nn.Module] = {}
    nodes = []
    for edit in edits:
        name = edit.layer
        conv = editor.get_layer(name)
        # A depthwise convolution that is pruned to one channel looks ungrouped.
        networks = editor.parent_network, editor.network
        if not isinstance(conv, nn.Conv2d) or not all(can_factorize(n, name) for n in networks):
            raise InputError(
                f"cannot invert {name!r}: choose an ungrouped convolution that is not yet inverted"
            )
        hidden_channels = edit.channels or max(round(conv.in_channels * edit.expansion), 1)
        pointwise = nn.Conv2d(1, 1, 1).eval()
        expand_name, depthwise_name = get_block_layer_names(name)
        if edit.depthwise and conv.kernel_size != (1, 1):
            hidden_layers = {
                expand_name: _create_conv(pointwise, conv, conv.in_channels, hidden_channels),
                depthwise_name: _create_conv(
                    conv, conv, hidden_channels, hidden_channels, groups=hidden_channels
                ),
            }
        else:
            hidden_layers = {
                expand_name: _create_conv(conv, conv, conv.in_channels, hidden_channels)
            }
        source = editor.network.nodes[name].inputs[0]
        for hidden_name in hidden_layers:
            nodes.append(make_layer_node(hidden_name, source))
            source = hidden_name
            if not edit.linear:
                source = f"{hidden_name}:relu6"
                nodes.append(Node(source, "aten.relu6.default", {"self": Ref(hidden_name)}))
                editor.new_norm_names[hidden_name] = f"{hidden_name}:norm"
        nodes.append(make_layer_node(name, source))
        layers |= hidden_layers
        layers[name] = _create_conv(pointwise, conv, hidden_channels, conv.out_channels)
        editor.new_blocks[expand_name] = name
    editor.network = editor.network.copy_with_changes(layers=layers, add=nodes)
    editor.needs_refit = True


def _create_conv(
    template: nn.Conv2d, original: nn.Conv2d, in_channels: int, out_channels: int, groups: int = 1
) -> nn.Conv2d:
    """Return a random convolution with the geometry of `template`, on the device of `original`."""
    weight = original.weight.new_empty(out_channels, in_channels // groups, *template.kernel_size)
    nn.init.kaiming_normal_(weight, nonlinearity="linear")
    state = {"weight": weight, "bias": weight.new_zeros(out_channels)}
    return rebuild_layer(template, state, groups=groups)


def factorize_weight(
    conv: WeightedLayer,
    position_count: int,
    weight: Tensor,
    inputs: Tensor,
    fisher: Tensor,
    depthwise: bool,
) -> LowRankFactorization:
    """Return the factorization of `weight` (out, in, height, width) for the batch `inputs`.

    `conv` supplies the geometry, and has `position_count` output positions. With `depthwise`, the
    kernel taps get a separate factor.
    """
    adapter = get_adapter(conv)
    if not depthwise:
        positions = sample_positions(inputs, position_count, ACTIVATION_ROW_COUNT)
        patches = adapter.build_design_matrix(inputs, positions).mT.flatten(1)
        patch_covariance = torch.atleast_2d(patches.T.cov(correction=0))
        moments = SecondMoments(fisher, patch_covariance, inputs.new_ones(1, 1))
        return LowRankFactorization(weight.flatten(1)[..., None], moments)
    # Not centered: zero padding makes an error in the mean vary by position, so no bias removes it.
    positions = sample_positions(inputs, inputs.shape[2:].numel(), ACTIVATION_ROW_COUNT)
    rows = gather_activations(inputs, 1, positions)
    centered = inputs[:TAP_ROW_COUNT] - rows.mean(0)[:, None, None]
    tap_positions = sample_positions(centered, position_count, TAP_ROW_COUNT)
    taps = adapter.build_design_matrix(centered, tap_positions).movedim(1, 0).flatten(1)
    variance = centered.square().mean() + 1e-30
    tap_moment = taps @ taps.T / taps.shape[1] / variance
    moments = SecondMoments(fisher, rows.T @ rows / len(rows), tap_moment)
    return LowRankFactorization(weight.flatten(2), moments)


def initialize_block(
    editor: GraphEditor, name: str, weight: Tensor, inputs: Tensor, fisher: Tensor
) -> None:
    """Set the layers of the block `name` to approximate a convolution with `weight`."""
    layers = editor.network.weighted_layers
    expand_name, depthwise_name = get_block_layer_names(name)
    expand, depthwise = layers[expand_name], layers.get(depthwise_name)
    hidden_channels = len(expand.weight)
    has_relu = expand_name in editor.new_norm_names
    rank = math.ceil(hidden_channels / 2) if has_relu else hidden_channels
    position_count = count_output_positions(editor.network, name)
    factorization = factorize_weight(
        depthwise or expand, position_count, weight, inputs, fisher, depthwise is not None
    )
    initial_factors = None
    if depthwise is not None and expand_name not in editor.new_blocks:  # the parent's block, pruned
        initial_factors = expand.weight.flatten(1).T, depthwise.weight.flatten(1).T
    factors = factorization.compute_factors(rank, initial_factors)
    output_factor, input_factor, tap_factor = (factor.T for factor in factors)
    if has_relu:  # x = relu(x) - relu(-x)
        output_factor = torch.cat([output_factor, -output_factor])[:hidden_channels]
        input_factor = torch.cat([input_factor, -input_factor])[:hidden_channels]
        tap_factor = tap_factor.repeat(2, 1)[:hidden_channels]
    if depthwise is None:
        output_factor = output_factor * tap_factor
    output_factor = output_factor * _load_normalized_filters(expand, input_factor, FILTER_RMS)
    if depthwise is not None:
        output_factor = output_factor * _load_normalized_filters(
            depthwise, tap_factor, DEPTHWISE_FILTER_RMS
        )
    layers[name].weight.copy_(output_factor.T[:, :, None, None])


def _load_normalized_filters(layer: WeightedLayer, filters: Tensor, rms: float) -> Tensor:
    """Load each row scaled to `rms`, so that one learning rate suits all. Return the divisors."""
    scale = filters.square().mean(1, keepdim=True).sqrt() / rms + 1e-30
    layer.weight.copy_((filters / scale).view(layer.weight.shape))
    layer.get_parameter("bias").zero_()
    return scale
