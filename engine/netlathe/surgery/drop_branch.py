"""Depth pruning (the operation `drop`): remove a residual branch, and keep its shortcut."""

from collections.abc import Sequence

from netlathe.errors import InputError
from netlathe.graph.blocks import find_residual_branches
from netlathe.graph.network import Network
from netlathe.plan import Drop
from netlathe.surgery.editor import GraphEditor

RELU_OPERATOR = "aten.relu.default"


def drop_branches(editor: GraphEditor, edits: Sequence[Drop]) -> None:
    """Remove the innermost residual branch that contains each edit's layer."""
    network = editor.network
    branches = find_residual_branches(network)
    redirect = {}
    for edit in edits:
        editor.get_layer(edit.layer)  # rejects an unknown name
        enclosing_branches = [branch for branch in branches if edit.layer in branch.layers]
        if not enclosing_branches:
            raise InputError(f"cannot drop {edit.layer!r}: choose a layer of a residual branch")
        branch = min(enclosing_branches, key=lambda branch: len(branch.nodes))
        redirect[branch.add_node] = branch.shortcut
        if branch.shortcut in network.weighted_layers and network.get_sole_consumer(
            branch.shortcut
        ):
            editor.refit_targets[branch.shortcut] = branch.add_node
    editor.network = _remove_repeated_relus(network.copy_with_changes(redirect=redirect))
    editor.needs_refit = True


def _remove_repeated_relus(network: Network) -> Network:
    relu_inputs = {
        name: node.inputs[0] for name, node in network.nodes.items() if node.op == RELU_OPERATOR
    }
    redirect = {name: source for name, source in relu_inputs.items() if source in relu_inputs}
    return network.copy_with_changes(redirect=redirect)
