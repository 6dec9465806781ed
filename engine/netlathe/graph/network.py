"""A network as a graph of named nodes, which is also an ordinary, trainable module."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from netlathe.devices import has_bfloat16
from netlathe.graph.layers import WeightedLayer, call_layer, is_depthwise
from netlathe.graph.operators import resolve_operator
from netlathe.graph.shapes import (
    PROBE_BATCH_SIZE,
    SECOND_PROBE_BATCH_SIZE,
    TensorSpec,
    infer_tensor_spec,
)

INPUT = "input"  # the name of the image tensor
LAYER = "layer"  # the `op` of a node that is a module
FLOPS_PER_MAC = 2
_MATMUL_OPERATOR_PREFIXES = tuple(
    f"aten.{name}."
    for name in (
        *("conv1d", "conv2d", "conv_transpose2d", "linear", "scaled_dot_product_attention"),
        *("addmm", "baddbmm", "bmm", "einsum", "matmul", "mm"),
    )
)

NodeOutputs = dict[str, Any]  # by node name


@dataclass(frozen=True)
class Ref:
    """A reference, in a node's arguments, to the output of another node."""

    name: str


@dataclass(frozen=True)
class SourceImplementation:
    """The implementation that a network was imported from, to verify the network against."""

    compute_outputs: Callable[[Tensor], list[Tensor]]  # takes a batch of NCHW images
    input_shape: tuple[int, ...]
    outputs: list[str]  # the nodes that correspond to the results of `compute_outputs`
    rounding_error: float  # the relative error that its precision explains
    error_message: str


def map_refs(value: Any, function: Callable[[Ref], Any]) -> Any:
    """Return `value` with `function` applied to each `Ref` in it, in nested lists too."""
    if isinstance(value, list):
        return [map_refs(item, function) for item in value]
    return function(value) if isinstance(value, Ref) else value


@dataclass(frozen=True)
class Node:
    """One call of a layer or of a tensor operator."""

    name: str
    op: str  # `LAYER`, or an operator name such as "aten.add.Tensor"
    args: Mapping[str, Any]

    @cached_property
    def inputs(self) -> list[str]:
        """The names of the nodes that `args` refers to, in order."""
        names: list[str] = []
        map_refs(list(self.args.values()), lambda ref: names.append(ref.name))
        return names


def make_layer_node(name: str, source: str) -> Node:
    """Return a node that applies the layer `name` to the output of `source`."""
    return Node(name, LAYER, {"input": Ref(source)})


def make_unique_name(preferred_name: str, existing_names: Iterable[str]) -> str:
    """Return `preferred_name`, with a numeric suffix if it is in use."""
    # A module cannot be stored under the name of one of its container's attributes.
    reserved_names = {*existing_names, INPUT, *dir(nn.ModuleDict())}
    name = base_name = preferred_name.replace("/", "_")
    suffix = 1
    while name in reserved_names:
        suffix += 1
        name = f"{base_name}_{suffix}"
    return name


class _LayersByNodeName(Mapping[str, nn.Module]):
    """A view of a `ModuleDict` by node name. Its keys cannot contain dots, so they have slashes."""

    def __init__(self, layers: nn.ModuleDict) -> None:
        self._layers = layers

    def __getitem__(self, name: str) -> nn.Module:
        return self._layers[name.replace(".", "/")]

    def __iter__(self) -> Iterator[str]:
        return (key.replace("/", ".") for key in self._layers)

    def __len__(self) -> int:
        return len(self._layers)


class Network(nn.Module):
    """A graph of nodes that takes normalized NCHW images.

    Its structure is immutable: `copy_with_changes` returns a new network.
    """

    def __init__(
        self,
        nodes: Iterable[Node],
        layers: Mapping[str, nn.Module],
        outputs: Iterable[str],
        input_shape: Iterable[int],
    ) -> None:
        super().__init__()
        self.outputs = list(outputs)
        self.input_shape = tuple(input_shape)  # (channels, height, width)
        self.reference: SourceImplementation | None = None  # None in an edited network
        self.nodes = _sort_topologically({node.name: node for node in nodes}, self.outputs)
        layer_names = [name for name, node in self.nodes.items() if node.op == LAYER]
        self.layers = nn.ModuleDict({name.replace(".", "/"): layers[name] for name in layer_names})
        self.consumers: dict[str, list[str]] = {name: [] for name in (INPUT, *self.nodes)}
        for node in self.nodes.values():
            if node.op != LAYER:
                resolve_operator(node.op)  # rejects an operator that is not in the allowlist
            for source in dict.fromkeys(node.inputs):
                self.consumers[source].append(node.name)
        self.train(any(layer.training for layer in self.layers_by_name.values()))

    def forward(self, images: Tensor) -> Any:
        return self.run_graph(images, self.evaluate_node)

    def run_graph(self, images: Tensor, visit: Callable[[Node, NodeOutputs], Any]) -> Any:
        """Return the network's outputs, calling `visit` instead of `evaluate_node` on each node."""
        values: NodeOutputs = {INPUT: images}
        for node in self.nodes.values():
            values[node.name] = visit(node, values)
            for source in node.inputs:
                if self.consumers[source][-1] == node.name and source not in self.outputs:
                    values.pop(source, None)
        results = tuple(values[name] for name in self.outputs)
        return results[0] if len(results) == 1 else results

    def evaluate_node(self, node: Node, values: NodeOutputs) -> Any:
        """Return the output of `node`. `values` must contain its inputs."""
        if node.op == LAYER:
            return call_layer(
                self.layers_by_name[node.name], *(values[name] for name in node.inputs)
            )
        args = {key: map_refs(arg, lambda ref: values[ref.name]) for key, arg in node.args.items()}
        function, _ = resolve_operator(node.op)
        return function(**args)

    @property
    def layers_by_name(self) -> Mapping[str, nn.Module]:
        """All modules, by node name, in execution order."""
        return _LayersByNodeName(self.layers)

    @property
    def weighted_layers(self) -> dict[str, WeightedLayer]:
        """The convolutions, transposed convolutions and linear layers, in execution order."""
        return {
            name: layer
            for name, layer in self.layers_by_name.items()
            if isinstance(layer, WeightedLayer)
        }

    @cached_property
    def heads(self) -> list[str]:
        """The weighted layers that no other weighted layer depends on."""
        weighted_layers = self.weighted_layers
        upstream_names: set[str] = set()
        for name, node in reversed(self.nodes.items()):
            if name in weighted_layers or name in upstream_names:
                upstream_names.update(node.inputs)
        return [name for name in weighted_layers if name not in upstream_names]

    @cached_property
    def head(self) -> str:
        """The head with the largest feature map."""
        if len(self.heads) == 1:
            return self.heads[0]
        return max(reversed(self.heads), key=lambda name: self.sample_shapes[name][1:].numel())

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        return next(self.parameters()).device

    @cached_property
    def tensor_specs(self) -> dict[str, TensorSpec]:
        """The spec of the input and of each node that returns a tensor. Runs the graph."""
        shapes = self._probe_shapes(PROBE_BATCH_SIZE)
        constants = {name for name, node in self.nodes.items() if not node.inputs}
        if all(self._is_batch_first(name, shapes[name]) for name in shapes.keys() - constants):
            return {
                name: TensorSpec(shape, None) if name in constants else TensorSpec(shape[1:])
                for name, shape in shapes.items()
            }
        second_shapes = self._probe_shapes(SECOND_PROBE_BATCH_SIZE)
        return {name: infer_tensor_spec(shapes[name], second_shapes[name]) for name in shapes}

    @cached_property
    def sample_shapes(self) -> dict[str, torch.Size]:
        """The shape of each tensor without its batch axis, such as (channels, height, width)."""
        return {name: spec.sample_shape for name, spec in self.tensor_specs.items()}

    def _probe_shapes(self, batch_size: int) -> dict[str, torch.Size]:
        """Run the graph on a batch of zeros, and return the shape of each tensor."""
        images = torch.zeros(batch_size, *self.input_shape, device=self.device)
        shapes = {INPUT: images.shape}

        def record_shape(node: Node, values: NodeOutputs) -> Any:
            value = self.evaluate_node(node, values)
            if isinstance(value, Tensor):
                shapes[node.name] = value.shape
            return value

        was_training = self.training
        self.eval()
        with torch.no_grad():
            self.run_graph(images, record_shape)
        self.train(was_training)
        return shapes

    def _is_batch_first(self, name: str, probe_shape: torch.Size) -> bool:
        """Return True if one probe shows that the first axis is the batch, as in a plain CNN."""
        if probe_shape[:1] != (PROBE_BATCH_SIZE,):
            return False
        if name == INPUT or self.nodes[name].op == LAYER:
            return True
        _, role = resolve_operator(self.nodes[name].op)
        can_move_axes = role in ("permute", "opaque")
        return not (can_move_axes and PROBE_BATCH_SIZE in probe_shape[1:])

    @cached_property
    def operator_macs(self) -> dict[str, int]:
        """Multiply-adds per image of the nodes that are not layers, by PyTorch's flop counter."""
        macs = {}
        for name, node in self.nodes.items():
            if not node.op.startswith(_MATMUL_OPERATOR_PREFIXES):
                continue
            # On the meta device attention is decomposed; the counter omits the CPU's kernel.
            values = {}
            for source in node.inputs:
                shape = self.tensor_specs[source].get_batched_shape(PROBE_BATCH_SIZE)
                values[source] = torch.empty(shape, device="meta")
            with FlopCounterMode(display=False) as counter:
                self.evaluate_node(node, values)
            macs[name] = counter.get_total_flops() // (FLOPS_PER_MAC * PROBE_BATCH_SIZE)
        return macs

    def create_statistics_autocast(self) -> torch.autocast:
        """Return a context for passes that only gather statistics: bfloat16 where it is faster."""
        has_depthwise = any(map(is_depthwise, self.weighted_layers.values()))
        return torch.autocast("cpu", enabled=not has_depthwise and has_bfloat16(self.device))

    def match_layers(self, patterns: Iterable[str]) -> list[str]:
        """Return the weighted layers whose name, or whose parent module's, matches a glob."""
        globs = [glob for pattern in patterns for glob in (pattern, f"{pattern}.*")]
        return [
            name for name in self.weighted_layers if any(fnmatchcase(name, glob) for glob in globs)
        ]

    def get_sole_consumer(self, name: str) -> Node | None:
        """Return the only node that reads `name`; None if there are others or it is an output."""
        consumers = self.consumers[name]
        if len(consumers) != 1 or name in self.outputs:
            return None
        return self.nodes[consumers[0]]

    def copy_with_changes(
        self,
        *,
        layers: Mapping[str, nn.Module] | None = None,
        redirect: Mapping[str, str] | None = None,
        add: Iterable[Node] = (),
    ) -> "Network":
        """Return a network that shares this one's modules, except those in `layers`.

        The consumers of each key of `redirect` read its value instead. The nodes in `add` are
        not redirected, and replace nodes of the same name. Unreachable nodes are removed.
        """

        def resolve_name(name: str) -> str:
            while redirect and name in redirect:
                name = redirect[name]
            return name

        def redirect_ref(ref: Ref) -> Ref:
            return Ref(resolve_name(ref.name))

        nodes = {}
        for name, node in self.nodes.items():
            args = {key: map_refs(arg, redirect_ref) for key, arg in node.args.items()}
            nodes[name] = Node(name, node.op, args)
        nodes |= {node.name: node for node in add}
        layers = {**self.layers_by_name, **(layers or {})}
        return Network(nodes.values(), layers, map(resolve_name, self.outputs), self.input_shape)

    def extract_subgraph(self, outputs: Iterable[str]) -> "Network":
        """Return the subgraph that computes `outputs`. It shares this network's modules."""
        return Network(self.nodes.values(), self.layers_by_name, outputs, self.input_shape)

    def copy(self) -> "Network":
        """Return a network with deep copies of this one's modules."""
        return self.copy_with_changes(layers=copy.deepcopy(dict(self.layers_by_name)))


def _sort_topologically(nodes: dict[str, Node], outputs: list[str]) -> dict[str, Node]:
    """Return the nodes that `outputs` depend on, each shortcut before its residual branch.

    The refit relies on that order: a branch's last layer compensates for its shortcut's error.
    """
    depths = {INPUT: 0}

    def traverse_postorder(sort_inputs: Callable[[list[str]], list[str]]) -> dict[str, Node]:
        sorted_nodes: dict[str, Node] = {}
        visited = set()
        stack = outputs[::-1]
        while stack:
            name = stack[-1]
            if name in sorted_nodes or name == INPUT:
                stack.pop()
            elif name in visited:
                depths[name] = 1 + max((depths[source] for source in nodes[name].inputs), default=0)
                sorted_nodes[stack.pop()] = nodes[name]
            else:
                visited.add(name)
                stack += sort_inputs(nodes[name].inputs)[::-1]
        return sorted_nodes

    traverse_postorder(list)  # computes the depths
    return traverse_postorder(lambda names: sorted(names, key=depths.__getitem__))
