"""The forward pass for training and scoring, with faster equivalents of slow PyTorch CPU cases."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netlathe.data.decoded_dataset import DatasetSplit
from netlathe.graph.layers import BatchNorm, is_depthwise
from netlathe.graph.network import Network, Node, NodeOutputs
from netlathe.graph.sampling import flatten_positions
from netlathe.graph.weighted import get_adapter
from netlathe.surgery.batch_norm import compute_folded_scale_and_bias
from netlathe.tasks import TASKS
from netlathe.tasks.task import FEATURE_GRID_SIZE

# A convolution with at most this many output positions runs as im2col and a matrix product.
MAX_IM2COL_POSITIONS = 4
MAX_WIDE_IM2COL_POSITIONS = 16  # for a layer with more than WIDE_CHANNEL_COUNT channels
WIDE_CHANNEL_COUNT = 128
_IN_PLACE_OPERATORS = {"aten.relu.default": torch.relu_}


def run_forward(network: Network, images: Tensor, bfloat16: bool = False) -> tuple[Tensor, Tensor]:
    """Return the outputs, and the features that are the head's input.

    Features are (images, channels) where the outputs are a vector per image. Otherwise they are
    (images, FEATURE_GRID_SIZE, FEATURE_GRID_SIZE, channels).
    """
    shapes, head = network.sample_shapes, network.head
    head_inputs = []
    folded_norms: set[nn.Module] = set()

    def evaluate_node(node: Node, values: NodeOutputs) -> Any:
        layer = network.layers_by_name.get(node.name)
        if node.name == head:
            head_inputs.append(values[node.inputs[0]])
        if type(layer) is nn.Conv2d and images.is_cpu:
            weight, bias = layer.weight, layer.bias
            if norm := _find_frozen_norm(network, node.name):
                scale, bias = compute_folded_scale_and_bias(layer, norm)
                weight = weight * scale[:, None, None, None]
                folded_norms.add(norm)
            return _run_conv(layer, weight, bias, values[node.inputs[0]], shapes[node.name][1:])
        if layer in folded_norms:
            return values[node.inputs[0]]
        if node.op in _IN_PLACE_OPERATORS and _can_overwrite(network, node.inputs[0]):
            return _IN_PLACE_OPERATORS[node.op](values[node.inputs[0]])
        return network.evaluate_node(node, values)

    # A CUDA graph cannot keep autocast's cache, and each weight is cast only once anyway.
    with torch.autocast(images.device.type, torch.bfloat16, bfloat16, cache_enabled=False):
        outputs = network.run_graph(images, evaluate_node)
    features = head_inputs[0].float()
    if outputs.dim() > 2:
        features = F.interpolate(features, FEATURE_GRID_SIZE, mode="bilinear").permute(0, 2, 3, 1)
    elif features.dim() > 2:
        axis = get_adapter(network.layers_by_name[head]).get_channel_axis(features.dim())
        features = flatten_positions(features, axis, len(features)).mean(1)
    return outputs.float(), features


@torch.no_grad()
def run_inference(
    network: Network, images: Tensor, bfloat16: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the outputs and features of `run_forward`, without gradients."""
    return run_forward(network, images, bfloat16)


def predict_split(network: Network, split: DatasetSplit, indices: Tensor | None = None) -> Tensor:
    """Return the network's predictions for the images at `indices`, or for the whole split."""
    task = TASKS[split.task]
    return torch.cat(
        [
            task.collect_predictions(
                task.postprocess_outputs(run_inference(network, images)[0], split.input_shape),
                targets,
            )
            for images, targets in iterate_labeled_batches(split, indices)
        ]
    )


def iterate_labeled_batches(
    split: DatasetSplit, indices: Tensor | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield batches of images and targets for `indices`, or for the whole split."""
    for batch_indices in split.partition_indices(indices):
        yield split.get_images(batch_indices), split.get_targets(batch_indices)


def _find_frozen_norm(network: Network, conv_name: str) -> nn.BatchNorm2d | None:
    """Return the BatchNorm after a convolution if it is in eval mode, and so can be folded."""
    consumer = network.get_sole_consumer(conv_name)
    norm = network.layers_by_name.get(consumer.name) if consumer else None
    return norm if isinstance(norm, nn.BatchNorm2d) and not norm.training else None


def _can_overwrite(network: Network, name: str) -> bool:
    """Return True if a node's output has one consumer, and the backward pass does not need it."""
    return (
        name in network.nodes
        and bool(network.get_sole_consumer(name))
        and (
            isinstance(network.layers_by_name.get(name), BatchNorm)
            or network.nodes[name].op == "aten.add.Tensor"
        )
    )


def _run_conv(
    conv: nn.Conv2d, weight: Tensor, bias: Tensor | None, x: Tensor, output_size: torch.Size
) -> Tensor:
    if is_depthwise(conv):
        # oneDNN's bfloat16 backward pass is up to ten times slower here than its float32 one.
        with torch.autocast("cpu", enabled=False):
            return conv._conv_forward(x.float(), weight, bias).to(x.dtype)
    is_wide = max(conv.in_channels, conv.out_channels) > WIDE_CHANNEL_COUNT
    max_positions = MAX_WIDE_IM2COL_POSITIONS if is_wide else MAX_IM2COL_POSITIONS
    if conv.groups > 1 or output_size.numel() > max_positions:
        return conv._conv_forward(x, weight, bias)
    # On a small feature map, reordering the weights for oneDNN costs more than im2col.
    patches = x.permute(0, 2, 3, 1)
    if (*conv.kernel_size, *conv.stride) != (1, 1, 1, 1) or x.shape[2:] != output_size:
        padded = F.pad(patches, (0, 0, *conv._reversed_padding_repeated_twice))
        indices = _compute_patch_indices(conv, padded.shape[2], output_size)
        patches = padded.flatten(1, 2).index_select(1, indices)
    weight = weight.permute(0, 2, 3, 1).flatten(1)
    rows = F.linear(patches.reshape(-1, weight.shape[1]), weight, bias)
    return rows.view(len(x), *output_size, -1).permute(0, 3, 1, 2)


def _compute_patch_indices(conv: nn.Conv2d, padded_width: int, output_size: torch.Size) -> Tensor:
    """Return the flat input position of each kernel element, for each output position."""
    kernel_height, kernel_width = conv.kernel_size
    rows, columns = (
        torch.arange(size) * stride for size, stride in zip(output_size, conv.stride, strict=True)
    )
    corners = rows[:, None] * padded_width + columns
    elements = torch.arange(kernel_height * kernel_width)
    row_offsets = elements // kernel_width * conv.dilation[0]
    column_offsets = elements % kernel_width * conv.dilation[1]
    return (corners[..., None] + row_offsets * padded_width + column_offsets).flatten()
