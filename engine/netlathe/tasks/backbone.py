"""Extract the backbone of any classifier, to put a segmentation or detection head on it."""

from torch import nn

from netlathe.errors import InputError
from netlathe.graph.blocks import find_cut_points
from netlathe.graph.layers import get_channel_counts, rebuild_layer
from netlathe.graph.network import INPUT, Network, Node
from netlathe.graph.operators import POOL_OPERATORS
from netlathe.tasks.head import count_classes

_PAD_OPERATOR = "aten.pad.default"
# Without padding, a feature map is somewhat smaller than the input size over its stride.
_MIN_MAP_SIZE_FRACTION = 0.75


def extract_backbone(source: Network) -> Network:
    """Return `source` up to its last feature map."""
    node_names = list(source.nodes)
    head_index = node_names.index(source.head) if count_classes(source) else len(node_names)
    last_map = None
    for name in find_cut_points(source):
        if node_names.index(name) >= head_index or "adaptive" in source.nodes[name].op:
            break
        shape = source.sample_shapes[name]
        if len(shape) == 3 and min(shape[1:]) > 1:
            last_map = name
    if last_map is None or not (backbone := source.extract_subgraph([last_map])).weighted_layers:
        raise InputError("the model has no feature maps to put a head on: set model to a CNN")
    return backbone


def remove_last_expansion(backbone: Network) -> Network:
    """Remove a mobile network's last, wide 1 x 1 convolution, which only a classifier needs."""
    conv = backbone.weighted_layers[backbone.head]
    [source] = backbone.nodes[backbone.head].inputs
    is_expansion = (
        conv.weight.shape[2:] == (1, 1)
        and get_channel_counts(conv)[1] > get_channel_counts(conv)[0]
    )
    return (
        backbone.extract_subgraph([source])
        if is_expansion and source in find_cut_points(backbone)
        else backbone
    )


def find_last_stride_input(backbone: Network) -> str | None:
    """Return the widest feature map that a strided layer reduces to the output's resolution."""
    shapes = backbone.sample_shapes
    output_size = shapes[backbone.outputs[0]][1:]
    inputs = [
        _skip_padding(backbone, node.inputs[0])
        for name, node in backbone.nodes.items()
        if _get_stride(backbone, node) > 1 and shapes[name][1:] == output_size
    ]
    feature_maps = [name for name in inputs if name != INPUT]
    return max(feature_maps, key=lambda name: shapes[name][0], default=None)


def dilate_backbone(backbone: Network, output_stride: int) -> Network:
    """Return `backbone` with atrous convolutions in place of strides beyond `output_stride`.

    A backbone whose layers depend on the sizes of its feature maps is returned unchanged.
    """
    min_map_size = _MIN_MAP_SIZE_FRACTION * backbone.input_shape[1] / output_stride
    dilation_rates = {INPUT: 1}
    layers, bypassed = {}, {}
    for name, node in backbone.nodes.items():
        rate = max((dilation_rates[source] for source in node.inputs), default=1)
        stride = _get_stride(backbone, node)
        is_too_coarse = stride > 1 and backbone.sample_shapes[name][1] < min_map_size
        dilation_rates[name] = rate * stride if is_too_coarse else rate
        layer = backbone.layers_by_name.get(name)
        if is_too_coarse and layer is None:
            bypassed[name] = _skip_padding(backbone, node.inputs[0])
        elif dilation_rates[name] > 1 and isinstance(layer, nn.Conv2d):
            if (source := _skip_padding(backbone, node.inputs[0])) != node.inputs[0]:
                bypassed[node.inputs[0]] = source
            layers[name] = _build_atrous_conv(layer, rate)
    result = backbone.copy_with_changes(layers=layers, redirect=bypassed)
    try:
        return result if result.tensor_specs[result.outputs[0]].is_batch_first else backbone
    except RuntimeError:
        return backbone


def _build_atrous_conv(conv: nn.Conv2d, rate: int) -> nn.Conv2d:
    dilation = [
        d * rate if k > 1 else 1 for d, k in zip(conv.dilation, conv.kernel_size, strict=True)
    ]
    spans = [d * (k - 1) for d, k in zip(dilation, conv.kernel_size, strict=True)]
    padding = "same" if any(span % 2 for span in spans) else tuple(span // 2 for span in spans)
    return rebuild_layer(
        conv, conv.state_dict(), stride=1, dilation=tuple(dilation), padding=padding
    )


def _get_stride(network: Network, node: Node) -> int:
    if isinstance(layer := network.layers_by_name.get(node.name), nn.Conv2d):
        return layer.stride[0]
    return (node.args["stride"] or node.args["kernel_size"])[0] if node.op in POOL_OPERATORS else 1


def _skip_padding(network: Network, name: str) -> str:
    node = network.nodes.get(name)
    return node.inputs[0] if node and node.op == _PAD_OPERATOR else name
