"""Channel pruning (the operation `narrow`): prune the least important channels, or a kernel."""

from collections.abc import Sequence

from torch import nn

from netlathe.errors import InputError
from netlathe.graph.coupling import ChannelCoupling
from netlathe.graph.weighted import get_adapter
from netlathe.plan import Narrow
from netlathe.surgery.editor import GraphEditor
from netlathe.surgery.kernel_cropping import crop_kernel, list_cropped_kernel_sizes


def prune_layers(editor: GraphEditor, edits: Sequence[Narrow]) -> None:
    """Prune each edit's layer to its `channels`, and crop its kernel to the size `window`."""
    _prune_channels(editor, edits)
    cropped_layers = {
        edit.layer: _crop_layer(editor, edit.layer, edit.window) for edit in edits if edit.window
    }
    if cropped_layers:
        editor.network = editor.network.copy_with_changes(layers=cropped_layers)
    editor.needs_refit = True


def _prune_channels(editor: GraphEditor, edits: Sequence[Narrow]) -> None:
    coupling = ChannelCoupling(editor.network)
    selection = {}
    for edit in edits:
        if edit.channels is None:
            continue
        group = editor.get_prunable_group(coupling, edit.layer)
        output_channels = get_adapter(editor.get_layer(edit.layer)).output_channels
        divisor = output_channels // group.size * group.block_count
        if edit.channels > output_channels or edit.channels % divisor:
            raise InputError(
                f"cannot narrow {edit.layer!r} to channels={edit.channels}: "
                f"choose a multiple of {divisor}, up to {output_channels}"
            )
        new_group_size = edit.channels * group.size // output_channels
        selection[group.name] = editor.get_channel_order(group)[:new_group_size].sort().values
    editor.select_channels(coupling, selection)


def _crop_layer(editor: GraphEditor, name: str, kernel_size: int) -> nn.Conv2d:
    conv = editor.get_layer(name)
    valid_sizes = list_cropped_kernel_sizes(conv)
    if kernel_size in valid_sizes and isinstance(conv, nn.Conv2d):
        return crop_kernel(conv, kernel_size)
    if valid_sizes:
        hint = " or ".join(map(str, valid_sizes))
    else:
        hint = "an ungrouped convolution with padding and a kernel larger than 1 x 1"
    raise InputError(f"cannot narrow {name!r} to window={kernel_size}: choose {hint}")
