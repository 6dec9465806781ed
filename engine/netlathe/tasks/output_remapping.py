"""Reorder, remove or add the classes of a classifier or segmenter, and keep its trained head."""

from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netlathe.errors import InputError
from netlathe.graph.builder import GraphBuilder
from netlathe.graph.capture import are_outputs_close
from netlathe.graph.network import Network
from netlathe.tasks.head import BOX_COLUMN_COUNT, select_head_classes
from netlathe.tasks.task import OutputIndices


def reorder_logits(outputs: Tensor, indices: OutputIndices) -> Tensor:
    """Return what the remapped network computes, from the outputs of the original one."""
    axis, offset = (2, BOX_COLUMN_COUNT + 1) if outputs.dim() == 3 else (1, 0)
    columns = [*range(offset), *(-1 if index is None else offset + index for index in indices)]
    return F.pad(outputs.movedim(axis, -1), (0, 1))[..., columns].movedim(-1, axis)


@torch.no_grad()
def remap_outputs(network: Network, indices: OutputIndices) -> Network:
    """Return a copy with one output for each of `indices`. A new class has a logit of zero."""
    images = torch.randn(2, *network.input_shape, generator=torch.Generator().manual_seed(0))
    images = images.to(network.device)
    outputs = network(images)
    output_count = outputs.shape[1]
    with suppress(InputError):
        remapped = select_head_classes(
            network, network.heads, indices, output_count, classes_first=True
        )
        if are_outputs_close(remapped(images), reorder_logits(outputs, indices)):
            return remapped
    # The operations after the head mix or offset its channels, so a new layer selects from them.
    layer: nn.Conv2d | nn.Linear = nn.Linear(output_count, len(indices))
    if outputs.dim() == 4:
        layer = nn.Conv2d(output_count, len(indices), 1)
    weight = reorder_logits(torch.eye(output_count), indices).T.reshape(layer.weight.shape)
    layer.load_state_dict({"weight": weight, "bias": torch.zeros(len(indices))})
    builder = GraphBuilder(network.copy())
    return builder.build_network([builder.add_layer("output:classes", layer, network.outputs[0])])
