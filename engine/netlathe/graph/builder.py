"""Append layers and operators to a network."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from netlathe.graph.layers import Constant
from netlathe.graph.network import LAYER, Network, Node, Ref, make_layer_node, make_unique_name

CONV_INIT_STD = 0.05


class GraphBuilder:
    """Extends a network. Each `add_*` method returns its last node's name, made unique."""

    def __init__(self, build_network: Network) -> None:
        self._network = build_network
        self._nodes = dict(build_network.nodes)
        self._layers = dict(build_network.layers_by_name)

    def add_operator(self, name: str, op: str, /, **args: Any) -> str:
        """Add a call of the operator `op` with the keyword arguments `args`."""
        name = make_unique_name(name, self._nodes)
        self._nodes[name] = Node(name, op, args)
        return name

    def add_layer(self, name: str, layer: nn.Module, source: str) -> str:
        """Add `layer`, applied to the output of `source`."""
        name = make_unique_name(name, self._nodes)
        self._nodes[name] = make_layer_node(name, source)
        self._layers[name] = layer
        return name

    def add_constant(self, name: str, value: Tensor) -> str:
        """Add a float32 tensor that is not trained."""
        name = self.add_operator(name, LAYER)
        self._layers[name] = Constant([*value.shape], "float32", trainable=False)
        self._layers[name].load_state_dict({"value": value})
        return name

    def add_conv_bn(self, name: str, conv: nn.Conv2d, source: str) -> str:
        """Add `conv`, reinitialized and without bias, and a BatchNorm."""
        nn.init.normal_(conv.weight, std=CONV_INIT_STD)
        conv.bias = None
        norm = nn.BatchNorm2d(conv.out_channels)
        return self.add_layer(f"{name}:norm", norm, self.add_layer(name, conv, source))

    def add_relu6(self, source: str) -> str:
        """Add a ReLU6 after `source`."""
        return self.add_operator(f"{source}:relu6", "aten.relu6.default", self=Ref(source))

    def add_conv_bn_relu6(self, name: str, conv: nn.Conv2d, source: str) -> str:
        """Add a convolution and BatchNorm as `add_conv_bn` does, and a ReLU6."""
        return self.add_relu6(self.add_conv_bn(name, conv, source))

    def build_network(self, outputs: Iterable[str]) -> Network:
        """Return the network that computes `outputs`, in eval mode, on the original's device."""
        extended = Network(self._nodes.values(), self._layers, outputs, self._network.input_shape)
        return extended.to(self._network.device).eval()
