"""Fold BatchNorm into the preceding convolution, and restore it. Both preserve the function."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from netlathe.graph.layers import BatchNorm, WeightedLayer, rebuild_layer
from netlathe.graph.network import Network, Node, NodeOutputs, make_layer_node, make_unique_name
from netlathe.graph.weighted import get_adapter

# Before a BatchNorm, a filter's scale affects only its effective learning rate.
FILTER_RMS = 0.05
_NORM_OPERATORS = ("group_norm", "instance_norm", "layer_norm", "rms_norm")


def scale_filters(conv: nn.Module, scale: Tensor) -> dict[str, Tensor]:
    """Return the state dict without the bias, each output channel multiplied by its `scale`."""
    adapter = get_adapter(conv)
    filters = {
        key: (weight.movedim(0, -1) * scale).movedim(-1, 0)
        for key, weight in adapter.get_filters().items()
        if key != "bias"
    }
    return adapter.convert_to_state_dict(filters, adapter.groups)


def compute_folded_scale_and_bias(
    conv: WeightedLayer, norm: nn.BatchNorm2d
) -> tuple[Tensor, Tensor]:
    """Return the filter scales and the bias with which `conv` alone computes `norm(conv(x))`."""
    scale = norm.weight * (norm.get_buffer("running_var") + norm.eps).rsqrt()
    shift = (0 if conv.bias is None else conv.bias) - norm.get_buffer("running_mean")
    return scale, norm.bias + scale * shift


@torch.no_grad()
def fold_norms(network: Network) -> tuple[Network, dict[str, str]]:
    """Return a folded copy in eval mode, and the name of the norm folded into each convolution."""
    network = network.copy().eval()
    layers = {}
    norm_names = {}
    for name, conv in network.weighted_layers.items():
        consumer = network.get_sole_consumer(name)
        norm = network.layers_by_name.get(consumer.name) if consumer else None
        if consumer and get_adapter(conv).is_convolution and isinstance(norm, nn.BatchNorm2d):
            scale, bias = compute_folded_scale_and_bias(conv, norm)
            layers[name] = rebuild_layer(conv, scale_filters(conv, scale) | {"bias": bias})
            norm_names[name] = consumer.name
    redirect = {norm_name: conv_name for conv_name, norm_name in norm_names.items()}
    return network.copy_with_changes(layers=layers, redirect=redirect), norm_names


@torch.no_grad()
def restore_norms(
    network: Network, norm_names: Mapping[str, str], images: Tensor | Iterable[Tensor]
) -> Network:
    """Return the network with a BatchNorm after each convolution in `norm_names`.

    Filters are scaled to `FILTER_RMS`. The statistics are computed on `images`, which is one
    batch or several of about equal size.
    """
    layers: dict[str, nn.Module] = {}
    for name, (variance, mean) in _compute_channel_statistics(network, norm_names, images).items():
        conv = network.layers_by_name[name]
        filters = get_adapter(conv).get_filters()
        scale = filters["weight"].flatten(1).square().mean(1).sqrt().clamp_min(1e-12) / FILTER_RMS
        norm = nn.BatchNorm2d(len(scale)).eval()
        variance = variance / scale**2
        norm_state = norm.state_dict() | {
            "weight": scale * (variance + norm.eps).sqrt(),
            "bias": mean,
            "running_mean": (mean - filters.get("bias", 0)) / scale,
            "running_var": variance,
        }
        layers[name] = rebuild_layer(conv, scale_filters(conv, 1 / scale))
        layers[norm_names[name]] = rebuild_layer(norm, norm_state)
    redirect = {conv: norm for conv, norm in norm_names.items() if conv in network.layers_by_name}
    nodes = [make_layer_node(norm, conv) for conv, norm in redirect.items()]
    return network.copy_with_changes(layers=layers, redirect=redirect, add=nodes)


def _compute_channel_statistics(
    network: Network, names: Container[str], images: Tensor | Iterable[Tensor]
) -> dict[str, tuple[Tensor, Tensor]]:
    """Return the variance and mean of each output channel of the named nodes."""
    batch_statistics: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def record_statistics(node: Node, values: NodeOutputs) -> Any:
        output = network.evaluate_node(node, values)
        if node.name in names:
            batch_statistics[node.name].append(torch.var_mean(output, (0, 2, 3)))
        return output

    batches = [images] if isinstance(images, Tensor) else images
    for batch in batches:
        network.run_graph(batch, record_statistics)
    statistics = {}
    for name, pairs in batch_statistics.items():
        variances, means = map(torch.stack, zip(*pairs, strict=True))
        statistics[name] = variances.mean(0) + means.var(0, correction=0), means.mean(0)
    return statistics


def add_missing_norms(network: Network, images: Tensor | Iterable[Tensor]) -> Network:
    """Return the network with BatchNorm added if it has no normalization, or else unchanged.

    After an export has folded BatchNorm, filters differ in scale by orders of magnitude, and no
    learning rate suits them all.
    """
    if any(isinstance(layer, BatchNorm) for layer in network.layers_by_name.values()):
        return network
    if any(operator in node.op for node in network.nodes.values() for operator in _NORM_OPERATORS):
        return network
    norm_names = {}
    for name, layer in network.weighted_layers.items():
        # Not on pooled features, as in squeeze-excite: a batch has too few values per channel.
        is_pooled = network.sample_shapes[name][1:].numel() == 1
        if get_adapter(layer).is_convolution and not is_pooled and name not in network.heads:
            norm_names[name] = make_unique_name(f"{name}:norm", network.nodes)
    return restore_norms(network, norm_names, images)
