"""Volterra convolution (the operation `volterra`): add a zero-initialized quadratic term."""

from collections.abc import Sequence

from torch import nn

from netlathe.errors import InputError
from netlathe.graph.layers import describe_layer
from netlathe.layers import VolterraConv2d
from netlathe.plan import Volterra
from netlathe.surgery.editor import GraphEditor


def add_quadratic_terms(editor: GraphEditor, edits: Sequence[Volterra]) -> None:
    """Replace each edit's layer by a `VolterraConv2d` that computes the same function."""
    layers = {}
    for edit in edits:
        conv = editor.get_layer(edit.layer)
        if not isinstance(conv, nn.Conv2d):
            raise InputError(
                f"cannot make {edit.layer!r} a Volterra layer: choose a convolution (Conv2d)"
            )
        _, settings = describe_layer(conv)
        layer = VolterraConv2d(**settings).to(conv.weight.device).eval()
        layer.load_state_dict(conv.state_dict(), strict=False)
        layers[edit.layer] = layer
    editor.network = editor.network.copy_with_changes(layers=layers)
