"""Resolution reduction (the operation `resize`): downscale the image inside the network.

The network's input shape does not change.
"""

from collections.abc import Sequence

from netlathe.errors import InputError
from netlathe.graph.capture import summarize_error
from netlathe.graph.network import INPUT, Network, Node, Ref
from netlathe.graph.operators import BILINEAR_OPERATOR
from netlathe.plan import Resize
from netlathe.surgery.editor import GraphEditor

RESIZE_NODE = "input:resize"


def _find_resized_input(network: Network) -> str:
    """Return the node that resizes the input, or `INPUT`. An ONNX round trip renames that node."""
    consumer = network.get_sole_consumer(INPUT)
    return consumer.name if consumer and consumer.op == BILINEAR_OPERATOR else INPUT


def get_internal_image_size(network: Network) -> int:
    """Return the height of the image that the first layer receives."""
    return network.sample_shapes[_find_resized_input(network)][1]


def resize_input(editor: GraphEditor, edits: Sequence[Resize]) -> None:
    """Resize the input to the last edit's height, keeping its aspect ratio."""
    size = edits[-1].size
    original = editor.network
    _, height, width = original.input_shape
    args = {
        "input": Ref(INPUT),
        "output_size": [size, max(round(size * width / height), 1)],
        "align_corners": False,
        "scale_factors": None,
    }
    node = Node(RESIZE_NODE, BILINEAR_OPERATOR, args)
    redirect = dict.fromkeys({INPUT, _find_resized_input(original)} - {RESIZE_NODE}, RESIZE_NODE)
    editor.network = original.copy_with_changes(redirect=redirect, add=[node])
    try:
        for name in original.weighted_layers:
            spec = editor.network.tensor_specs[name]
            # A reshape with constant sizes can change the batch size without raising an error.
            if spec != original.tensor_specs[name] and not (spec.rank == 4 and spec.is_batch_first):
                raise RuntimeError(f"{name} depends on the image size")
    except RuntimeError as error:
        raise InputError(
            f"the model cannot be resized to {size} px ({summarize_error(error)}): "
            "remove the resize operation"
        ) from error
    editor.needs_refit = True
