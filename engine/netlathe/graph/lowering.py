"""Lower a `torch.export` program to a `Network` that is trainable and allows any channel count."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from netlathe.errors import InputError
from netlathe.graph.layers import Constant
from netlathe.graph.network import INPUT, LAYER, Network, Node, Ref, make_unique_name
from netlathe.graph.weighted import ADAPTERS

_ADAPTERS_BY_OPERATOR = {adapter.aten_operator: adapter for adapter in ADAPTERS.values()}
_DROPOUT_OPERATORS = {"dropout", "feature_dropout", "alpha_dropout"}
_ASSERT_OPERATORS = {"_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range_for_size"}
# A tensor's device and strides are determined at run time.
_PLACEMENT_ARGUMENTS = {"device", "layout", "memory_format", "pin_memory"}


def lower_program(
    program: ExportedProgram, input_shape: Sequence[int], names: Mapping[str, str]
) -> Network:
    """Return `program` as a network. `names` maps submodule paths to other node names."""
    state = {**program.state_dict, **program.constants}
    state_keys = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    lowering = _Lowering(names)
    *body, output = program.graph.nodes
    for node in body:
        if node.op == "placeholder":
            key = state_keys[node.name]
            lowering.values[node] = state[key] if key else Ref(INPUT)
        else:
            lowering.values[node] = lowering.lower_node(node)
    output_nodes = (leaf for leaf in tree_leaves(output.args) if isinstance(leaf, fx.Node))
    outputs = [lowering.values[node].name for node in output_nodes]
    return Network(lowering.nodes.values(), lowering.layers, outputs, input_shape)


class _Lowering:
    """The nodes and layers that have been created from the FX nodes so far."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self.names = names
        self.nodes: dict[str, Node] = {}
        self.layers: dict[str, nn.Module] = {}
        # A Ref, or the constant-folded value if the FX node does not depend on the input.
        self.values: dict[fx.Node, Any] = {}

    def lower_node(self, node: fx.Node) -> Any:
        """Add the equivalent of `node` and return a `Ref` to it, or return its constant value."""
        resolved_arguments: Any = fx.node.map_arg((node.args, node.kwargs), self.values.get)
        args, kwargs = resolved_arguments
        target: Any = node.target
        if node.op != "call_function":
            raise InputError(
                f"the model contains control flow ({node.name}): set model to a CNN without it"
            )
        if not any(isinstance(self.values[source], Ref) for source in node.all_input_nodes):
            return target(*args, **kwargs)
        if not isinstance(target, torch._ops.OpOverload):
            operands = dict(zip(("self", "other"), args, strict=False))
            return self._add_node(node, getattr(target, "__name__", str(target)), operands)

        namespace, name, overload = str(target).split(".")
        if name in _ASSERT_OPERATORS:
            return None
        # Later nodes read an in-place operator's result, so its functional variant is equivalent.
        if not name.endswith("__"):
            name = name.removesuffix("_")
        schema = target._schema.arguments
        named_args = {arg.name: arg.default_value for arg in schema if arg.has_default_value()}
        named_args |= dict(zip((arg.name for arg in schema), args, strict=False)) | dict(kwargs)
        for key in _PLACEMENT_ARGUMENTS:
            named_args.pop(key, None)

        if (layer := _convert_to_layer(name, named_args, node)) is not None:
            return self._add_node(node, LAYER, {"input": args[0]}, layer)
        if name in ("view", "reshape") and (reshape := _generalize_reshape(node, args[0])):
            return self._add_node(node, *reshape)
        if name == "slice" and _format_sizes(node) == _format_sizes(node.all_input_nodes[0]):
            return args[0]
        if name in ("split", "split_with_sizes") and (chunk_count := _count_equal_chunks(node)):
            name, overload = "chunk", "default"
            named_args = {"self": args[0], "chunks": chunk_count, "dim": named_args["dim"]}
        if name == "to":
            overload = "dtype"
            named_args = {"self": args[0], "dtype": node.meta["val"].dtype}
        if name == "view":  # a view fails on channels-last tensors
            name = "reshape"
            named_args = {"self": args[0], "shape": args[1]}
        return self._add_node(node, f"{namespace}.{name}.{overload}", named_args)

    def _add_node(
        self, node: fx.Node, op: str, args: dict[str, Any], layer: nn.Module | None = None
    ) -> Ref:
        module_path = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("",))[0]
        module_path = self.names.get(module_path, module_path)
        operator_name = node.name.rstrip("_0123456789")
        if layer is None:
            preferred_name = f"{module_path}:{operator_name}"
        else:
            preferred_name = module_path or operator_name
        args = {key: self._lower_argument(value, module_path) for key, value in args.items()}
        name = make_unique_name(preferred_name, self.nodes)
        self.nodes[name] = Node(name, op, args)
        if layer is not None:
            self.layers[name] = layer
        return Ref(name)

    def _lower_argument(self, value: Any, module_path: str) -> Any:
        """Return `value` with each tensor replaced by a `Ref` to a new `Constant`."""
        if isinstance(value, list | tuple):
            return [self._lower_argument(item, module_path) for item in value]
        if not isinstance(value, Tensor):
            return value
        name = make_unique_name(f"{module_path}:constant", self.nodes)
        dtype = str(value.dtype).removeprefix("torch.")
        constant = Constant([*value.shape], dtype, value.requires_grad)
        self.layers[name] = _load_tensors(constant, value=value)
        self.nodes[name] = Node(name, LAYER, {})
        return Ref(name)


def _convert_to_layer(operator: str, args: dict[str, Any], node: fx.Node) -> nn.Module | None:
    """Return a module that is equivalent to the call, or None if no layer type is."""
    if operator in _DROPOUT_OPERATORS:
        return nn.Dropout(args["p"])
    if any(isinstance(value, Ref) for key, value in args.items() if key != "input"):
        return None
    weight, bias = args.get("weight"), args.get("bias")
    if operator in _ADAPTERS_BY_OPERATOR and weight is not None:
        adapter = _ADAPTERS_BY_OPERATOR[operator]
        settings = adapter.infer_settings(weight.shape, args.get("groups", 1))
        for key in (args.keys() & adapter.setting_names) - {"bias"}:
            value = args[key]
            # A list of one element applies to both spatial axes.
            settings[key] = (*value, *value)[:2] if isinstance(value, list | tuple) else value
        layer = adapter.module_type(bias=bias is not None, **settings)
        return _load_tensors(layer, weight=weight, bias=bias)
    if operator == "batch_norm" and not args["training"]:
        norm_type = nn.BatchNorm2d if node.meta["val"].dim() == 4 else nn.BatchNorm1d
        statistics = {key: args[key] for key in ("running_mean", "running_var")}
        norm = norm_type(len(args["running_mean"]), args["eps"])
        return _load_tensors(norm, weight=weight, bias=bias, **statistics)
    return None


@torch.no_grad()
def _load_tensors(layer: nn.Module, **tensors: Tensor | None) -> nn.Module:
    for name, tensor in tensors.items():
        if tensor is not None:
            getattr(layer, name).copy_(tensor)
    return layer


def _format_sizes(node: fx.Node) -> list[str]:
    """Return the sizes as strings: comparing a symbolic batch size would specialize it."""
    return [str(size) for size in node.meta["val"].shape]


def _count_equal_chunks(split: fx.Node) -> int | None:
    """Return the number of results of a split, or None if their shapes differ."""
    chunks = split.meta["val"]
    return len(chunks) if len({str(chunk.shape) for chunk in chunks}) == 1 else None


def _generalize_reshape(node: fx.Node, source: Ref) -> tuple[str, dict[str, Any]] | None:
    """Return an equivalent operator and arguments without the channel count, if one exists."""
    input_shape = node.all_input_nodes[0].meta["val"].shape
    output_shape = node.meta["val"].shape
    if min(len(input_shape), len(output_shape)) < 2 or str(input_shape[0]) != str(output_shape[0]):
        return None
    if len(output_shape) == 2:
        return "aten.flatten.using_ints", {"self": source, "start_dim": 1, "end_dim": -1}
    if input_shape[1] == output_shape[1]:
        spatial_shape = [-1] if len(output_shape) == 3 else [int(size) for size in output_shape[2:]]
        return "reshape_maps", {"self": source, "shape": spatial_shape}
    return None
