"""Convert any form of classifier or segmenter output to (N, C) or (N, C, H, W) logits."""

from collections.abc import Collection
from dataclasses import replace

import torch

from netlathe.graph.builder import GraphBuilder
from netlathe.graph.coupling import ChannelCoupling
from netlathe.graph.layers import Constant
from netlathe.graph.network import INPUT, Network, Ref
from netlathe.graph.operators import BILINEAR_OPERATOR
from netlathe.spec import TaskName

_ACTIVATIONS = {"softmax", "log_softmax", "sigmoid"}
_RESIZES = {"upsample_bicubic2d", "upsample_bilinear2d", "upsample_nearest2d"}
# These change no value, provided that they keep the number of elements.
_LAYOUT_OPERATORS = {
    *("alias", "clone", "contiguous", "detach", "flatten", "permute", "reshape", "reshape_maps"),
    *("select", "squeeze", "to", "transpose", "unflatten", "unsqueeze"),
}
MIN_PROBABILITY = 1e-7
MAX_SEGMENTER_STRIDE = 16


def convert_to_logits(
    network: Network, task: TaskName | None, class_counts: Collection[int]
) -> Network:
    """Return a network of one output in the standard form. A backbone keeps its feature maps.

    `task` is the dataset's, and `class_counts` are the channel counts that mark a head.
    """
    stripped = _remove_activation(network)
    has_probabilities = stripped is not network
    network = _move_channels_first(_remove_extra_axes(stripped))
    shape = network.sample_shapes[network.outputs[0]]
    if len(shape) not in (1, 3):
        return network
    is_head = has_probabilities or shape[0] in class_counts
    if len(shape) == 3 and max(shape[1:]) == 1:
        if is_head or is_raw_prediction(network):
            network = _append_node(network, "flatten.using_ints", start_dim=1, end_dim=-1)
    elif len(shape) == 3:
        network = _resize_or_pool_maps(network, task, is_head)
    return _invert_activation(network)


def is_raw_prediction(network: Network) -> bool:
    """Return True if no norm or activation follows the last layers, unlike in a backbone."""

    def is_raw(name: str) -> bool:
        if name == INPUT or name in network.weighted_layers:
            return name != INPUT
        operator, inputs = _get_operator(network, name), _get_data_inputs(network, name)
        is_bias = operator == "add" and len(inputs) == 1
        is_transparent = is_bias or operator in {"cat", "concat", *_RESIZES, *_LAYOUT_OPERATORS}
        return is_transparent and all(map(is_raw, inputs))

    return is_raw(network.outputs[0])


def _get_operator(network: Network, name: str) -> str:
    return network.nodes[name].op.removeprefix("aten.").partition(".")[0]


def _get_data_inputs(network: Network, name: str) -> list[str]:
    """Return the node's inputs without stored tensors and sizes."""
    tensors = (source for source in network.nodes[name].inputs if source in network.tensor_specs)
    return [
        source for source in tensors if not isinstance(network.layers_by_name.get(source), Constant)
    ]


def _trace_ancestors(network: Network, operators: Collection[str] = ()) -> list[str]:
    """Return the output and its ancestors, traced through layout changes and `operators`."""
    specs = network.tensor_specs
    names = [network.outputs[0]]
    while len(inputs := _get_data_inputs(network, names[-1])) == 1 and inputs[0] != INPUT:
        operator = _get_operator(network, names[-1])
        keeps_size = specs[inputs[0]].element_count == specs[names[-1]].element_count
        if operator not in operators and not (operator in _LAYOUT_OPERATORS and keeps_size):
            break
        names.append(inputs[0])
    return names


def _append_node(network: Network, operator: str, **args: object) -> Network:
    builder = GraphBuilder(network)
    [output] = network.outputs
    name = f"output:{operator.partition('.')[0]}"
    return builder.build_network(
        [builder.add_operator(name, f"aten.{operator}", self=Ref(output), **args)]
    )


def _remove_activation(network: Network) -> Network:
    """Bypass a softmax or sigmoid that only layout changes, resizing or a logarithm follow."""
    operators = {*_ACTIVATIONS, "log", "exp"}
    names = _trace_ancestors(network, operators | _RESIZES)[:-1]
    while names and _get_operator(network, names[-1]) not in _ACTIVATIONS:
        names.pop()
    bypassed = [name for name in names if _get_operator(network, name) in operators]
    redirect = {name: network.nodes[name].inputs[0] for name in bypassed}
    return network.copy_with_changes(redirect=redirect) if redirect else network


def _invert_activation(network: Network) -> Network:
    """Take the logarithm of probabilities that were averaged, sliced or computed step by step."""
    names, shape = list(network.nodes), network.sample_shapes[network.outputs[0]]
    tail = {_get_operator(network, name) for name in names[names.index(network.head) :]}
    is_backbone = len(shape) == 3 and shape[1:] != network.input_shape[1:]
    if is_backbone or "log" in tail or tail.isdisjoint({*_ACTIVATIONS, "exp"}):
        return network
    images = torch.randn(4, *network.input_shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        outputs = network(images.to(network.device))
    totals = outputs.sum(1)
    is_softmax = shape[0] > 1 and torch.allclose(totals, totals.mean(), rtol=1e-3)
    if outputs.min() < 0 or (outputs.max() > 1 and not is_softmax):
        return network
    builder = GraphBuilder(network)

    def add_log(name: str) -> str:
        clamped = builder.add_operator(
            "output:clamp", "aten.clamp.default", self=Ref(name), min=MIN_PROBABILITY
        )
        return builder.add_operator("output:log", "aten.log.default", self=Ref(clamped))

    [output] = network.outputs
    if is_softmax:
        return builder.build_network([add_log(output)])
    # Not aten.logit, whose ONNX form cannot be imported again.
    complement = builder.add_operator(
        "output:complement", "aten.rsub.Scalar", self=Ref(output), other=1
    )
    terms = {"self": Ref(add_log(output)), "other": Ref(add_log(complement))}
    return builder.build_network([builder.add_operator("output:logit", "aten.sub.Tensor", **terms)])


def _remove_extra_axes(network: Network) -> Network:
    """Return (N, C) if there is one value per class, else the last tensor of rank 2 or 4."""
    names, shapes = _trace_ancestors(network), network.sample_shapes
    batch_first = [name for name in names if network.tensor_specs[name].is_batch_first]
    vectors = [name for name in batch_first if sum(size > 1 for size in shapes[name]) < 2]
    shape = shapes[names[0]]
    # A squeeze without axes would remove a batch of one too.
    is_squeezed = any(_get_operator(network, name) == "squeeze" for name in names)
    is_standard = len(shape) == 1 or (len(shape) == 3 and max(shape[1:]) == 1)
    if names[0] in vectors and (is_squeezed or not is_standard):
        network = network.extract_subgraph(vectors[-1:])
        if len(shapes[vectors[-1]]) == 0:
            return _append_node(network, "unsqueeze.default", dim=1)
        if len(shapes[vectors[-1]]) > 1:
            return _append_node(network, "flatten.using_ints", start_dim=1, end_dim=-1)
        return network
    name = next((name for name in batch_first if len(shapes[name]) in (1, 3)), names[0])
    return network if name == names[0] else network.extract_subgraph([name])


def _move_channels_first(network: Network) -> Network:
    [name] = network.outputs
    size = network.input_shape[1:]
    shape = network.sample_shapes[name]
    if len(shape) != 3:
        return network
    layout = ChannelCoupling(network).layouts.get(name)
    if not (layout.axis == 3 if layout else shape[:2] == size != shape[1:]):
        return network
    node = network.nodes[name]
    if list(node.args.get("dims", ())) == [0, 2, 3, 1]:
        return network.extract_subgraph(node.inputs)
    return _append_node(network, "permute.default", dims=[0, 3, 1, 2])


def _resize_or_pool_maps(network: Network, task: TaskName | None, is_head: bool) -> Network:
    """Resize a segmenter's maps to the input size, or pool those of a convolutional classifier."""
    node, size = network.nodes[network.outputs[0]], network.input_shape[1:]
    map_size = network.sample_shapes[node.name][1:]
    resize_args = {"output_size": [*size], "scale_factors": None}
    if node.op == BILINEAR_OPERATOR:
        return network.copy_with_changes(add=[replace(node, args={**node.args, **resize_args})])
    if map_size == size or task == "detection":
        return network
    if task in ("classification", "multilabel"):
        return _append_node(network, "mean.dim", dim=[2, 3], keepdim=False) if is_head else network
    is_high_resolution = map_size[0] * MAX_SEGMENTER_STRIDE >= size[0]
    if is_head or (task == "segmentation" and is_high_resolution and is_raw_prediction(network)):
        builder = GraphBuilder(network)
        args = {"input": Ref(node.name), "align_corners": False}
        return builder.build_network(
            [builder.add_operator("output:resize", BILINEAR_OPERATOR, **args, **resize_args)]
        )
    return network
