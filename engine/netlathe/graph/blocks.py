"""The block structure of a network: residual branches, cut points and stages."""

from dataclasses import dataclass

from torch import nn

from netlathe.graph.network import INPUT, Network, Node


@dataclass(frozen=True)
class ResidualBranch:
    """The nodes that become unreachable if a residual addition is replaced by its shortcut."""

    add_node: str
    shortcut: str
    nodes: tuple[str, ...]
    layers: tuple[str, ...]  # its weighted layers, in execution order


@dataclass(frozen=True)
class Stage:
    """The convolutions between two cut points: one layer, or one block."""

    convs: tuple[str, ...]
    output: str


def is_residual_add(network: Network, node: Node) -> bool:
    """Return True if `node` adds two different tensors without broadcasting or scaling."""
    specs = network.tensor_specs
    return (
        node.op == "aten.add.Tensor"
        and node.args["alpha"] == 1
        and len(set(node.inputs)) == 2
        and all(specs.get(name) == specs[node.name] for name in node.inputs)
    )


def find_residual_branches(network: Network) -> list[ResidualBranch]:
    """Return, for each residual addition, the operand with more weighted layers, if one has."""
    weighted_layers = network.weighted_layers
    branches = []
    for node in network.nodes.values():
        if not is_residual_add(network, node):
            continue
        nodes = {
            operand: _find_exclusive_ancestors(network, operand, node.name)
            for operand in node.inputs
        }
        layers = {
            operand: tuple(name for name in nodes[operand] if name in weighted_layers)
            for operand in node.inputs
        }
        shortcut, residual = sorted(node.inputs, key=lambda operand: len(layers[operand]))
        if len(layers[residual]) > len(layers[shortcut]):
            branches.append(ResidualBranch(node.name, shortcut, nodes[residual], layers[residual]))
    return branches


def _find_exclusive_ancestors(network: Network, operand: str, consumer: str) -> tuple[str, ...]:
    """Return the nodes that affect the outputs only through the edge `operand` -> `consumer`."""
    if network.consumers[operand] != [consumer] or operand in (INPUT, *network.outputs):
        return ()
    ancestors = {operand}
    for name in reversed(network.nodes):
        if name not in network.outputs and ancestors.issuperset(network.consumers[name]):
            ancestors.add(name)
    return tuple(name for name in network.nodes if name in ancestors)


def find_cut_points(network: Network) -> list[str]:
    """Return the tensors that lie on every path from the input to the outputs."""
    cut_points = []
    live_tensors = {INPUT}
    for node in network.nodes.values():
        # Constants and sizes do not depend on the pixel values.
        depends_on_image = node.op != "aten.sym_size.int" and not live_tensors.isdisjoint(
            node.inputs
        )
        live_tensors = {
            name for name in live_tensors if network.consumers[name][-1:] != [node.name]
        }
        if depends_on_image:
            live_tensors.add(node.name)
        if live_tensors == {node.name} and node.name in network.tensor_specs:
            cut_points.append(node.name)
    return cut_points


def find_stages(network: Network) -> list[Stage]:
    """Return the stages between the cut points that are feature maps, in execution order."""
    boundaries = {name for name in find_cut_points(network) if network.tensor_specs[name].rank == 4}
    result: list[Stage] = []
    convs: list[str] = []
    for name in network.nodes:
        if isinstance(network.layers_by_name.get(name), nn.Conv2d):
            convs.append(name)
        if name in boundaries:
            if convs:
                result.append(Stage(tuple(convs), name))
            elif result:  # a norm, activation or pooling after the stage's last convolution
                result[-1] = Stage(result[-1].convs, name)
            convs = []
    return result
