"""Parameter and multiply-add counts, for a network and for each layer."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from netlathe.errors import InputError
from netlathe.graph.blocks import find_cut_points
from netlathe.graph.coupling import ChannelCoupling
from netlathe.graph.network import Network
from netlathe.graph.weighted import get_adapter
from netlathe.report import LayerReport


def count_params(module: nn.Module) -> int:
    """Return the number of parameters, trainable or not."""
    return sum(parameter.numel() for parameter in module.parameters())


def check_parameter_count(parameter_count: int, max_params: float) -> None:
    """Raise InputError if `parameter_count` exceeds `max_params`."""
    if parameter_count > max_params:
        raise InputError(
            f"the model has {parameter_count:,} parameters, past the limit of {max_params:,}: "
            "choose a smaller model"
        )


def count_output_positions(network: Network, name: str) -> int:
    """Return the number of pixels or tokens per image in the output of a weighted layer."""
    output_channels = get_adapter(network.layers_by_name[name]).output_channels
    return network.tensor_specs[name].element_count // output_channels


def count_layer_macs(network: Network, name: str) -> int:
    """Return the multiply-adds per image of a weighted layer."""
    [source] = network.nodes[name].inputs
    specs = network.tensor_specs
    return get_adapter(network.layers_by_name[name]).count_macs(specs[source], specs[name])


def count_macs(network: Network) -> int:
    """Return the multiply-adds per image of all convolutions, matrix products and attention."""
    layer_total = sum(count_layer_macs(network, name) for name in network.weighted_layers)
    return layer_total + sum(network.operator_macs.values())


def find_leading_layers(network: Network, macs_fraction: float) -> list[nn.Module]:
    """Return the modules of the first whole blocks that fit in `macs_fraction` of the total."""
    cut_points = set(find_cut_points(network))
    weighted_layers = network.weighted_layers
    remaining_macs = macs_fraction * count_macs(network)
    leading_layers: list[nn.Module] = []
    block_layers: list[nn.Module] = []
    for name in network.nodes:
        if name in weighted_layers:
            remaining_macs -= count_layer_macs(network, name)
        else:
            remaining_macs -= network.operator_macs.get(name, 0)
        if remaining_macs < 0:
            break
        if name in network.layers_by_name:
            block_layers.append(network.layers_by_name[name])
        if name in cut_points:
            leading_layers += block_layers
            block_layers = []
    return leading_layers


def describe_layers(network: Network, ignored_layers: Iterable[str] = ()) -> list[LayerReport]:
    """Return a report for each weighted layer, in execution order."""
    coupling = ChannelCoupling(network, ignored_layers)
    reports = []
    for name, layer in network.weighted_layers.items():
        adapter = get_adapter(layer)
        kind: Any = "depthwise" if adapter.kind == "conv" and adapter.is_depthwise else adapter.kind
        report = LayerReport(
            name=name,
            kind=kind,
            in_channels=adapter.input_channels,
            out_channels=adapter.output_channels,
            groups=adapter.groups,
            kernel=max(adapter.kernel_size, default=1),
            params=count_params(layer),
            macs=count_layer_macs(network, name),
            pinned=coupling.get_pin_reason(name),
        )
        reports.append(report)
    return reports
