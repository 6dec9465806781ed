"""The activations and gradient statistics of a trained network, which edits are refitted to."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from netlathe.graph.blocks import is_residual_add
from netlathe.graph.layers import mixes_channels
from netlathe.graph.network import INPUT, Network, Node, NodeOutputs
from netlathe.graph.sampling import (
    flatten_positions,
    gather_activations,
    sample_positions,
    sample_positions_per_image,
)
from netlathe.graph.weighted import get_adapter
from netlathe.surgery.batch_norm import fold_norms
from netlathe.tasks import TASKS
from netlathe.tasks.task import Task

ACTIVATION_ROW_COUNT = 8192
MAX_BATCH_SIZE = 64
MAX_BATCH_PIXELS = 64 * 128**2
GRADIENT_IMAGE_FRACTION = 0.25
GRADIENT_ROW_COUNT = 4096


def is_ungrouped_conv(layer: nn.Module | None) -> bool:
    """Return True for a plain `nn.Conv2d` with one group."""
    return type(layer) is nn.Conv2d and layer.groups == 1


class ParentStatistics:
    """A copy of a network with BatchNorm folded, and its activations on calibration images."""

    @torch.no_grad()
    def __init__(
        self, network: Network, images: Tensor, task: Task = TASKS["classification"]
    ) -> None:
        self.network, self.norm_names = fold_norms(network)
        self.images = images
        self._task = task
        self._batch_size = min(max(MAX_BATCH_PIXELS // images.shape[2:].numel(), 2), MAX_BATCH_SIZE)
        # Both by tensor name: (images, positions per image), and (rows, channels) sampled there.
        self.sampled_positions: dict[str, Tensor] = {}
        self.activations: dict[str, Tensor] = {}
        self._record_activations()

    def _find_recorded_tensors(self) -> dict[str, int]:
        """Return the channel axis of each tensor that the refit needs.

        These are the outputs of channel-mixing layers and of the residual additions after them,
        and the inputs of ungrouped convolutions.
        """
        network = self.network
        channel_axes = {}
        for name, layer in network.weighted_layers.items():
            if mixes_channels(layer):
                rank = network.tensor_specs[name].rank
                channel_axes[name] = get_adapter(layer).get_channel_axis(rank)
                consumer = network.get_sole_consumer(name)
                if consumer and is_residual_add(network, consumer):
                    channel_axes[consumer.name] = channel_axes[name]
            if is_ungrouped_conv(layer):
                channel_axes.setdefault(network.nodes[name].inputs[0], 1)
        return channel_axes

    def _record_activations(self) -> None:
        network = self.network
        batch_size = self._batch_size
        if any(network.tensor_specs[name].batch_axis for name in network.weighted_layers):
            # In sequence-first attention the order of rows depends on the batch size. The refit
            # runs all images at once, so its targets must be recorded in the same way.
            batch_size = len(self.images)
        channel_axes = self._find_recorded_tensors()
        rows: dict[str, list[Tensor]] = {name: [] for name in channel_axes}

        def record_tensor(name: str, tensor: Any) -> Any:
            if (axis := channel_axes.get(name)) is not None:
                if name not in self.sampled_positions:
                    position_count = flatten_positions(tensor, axis, len(batch)).shape[1]
                    self.sampled_positions[name] = sample_positions(
                        self.images, position_count, ACTIVATION_ROW_COUNT
                    )
                positions = self.sampled_positions[name][start : start + batch_size]
                rows[name].append(gather_activations(tensor, axis, positions))
            return tensor

        def record_output(node: Node, values: NodeOutputs) -> Any:
            return record_tensor(node.name, network.evaluate_node(node, values))

        for start in range(0, len(self.images), batch_size):
            batch = self.images[start : start + batch_size]
            network.run_graph(record_tensor(INPUT, batch), record_output)
        self.activations = {name: torch.cat(parts) for name, parts in rows.items()}

    @property
    def gradient_images(self) -> Tensor:
        """The subset of `images` that gradient statistics are computed on."""
        return self.images[: max(int(len(self.images) * GRADIENT_IMAGE_FRACTION), MAX_BATCH_SIZE)]

    @cached_property
    def fisher(self) -> dict[str, Tensor]:
        """By ungrouped convolution: the second moment of the loss gradient at its output."""
        moments: dict[str, Any] = defaultdict(float)
        generator = torch.Generator().manual_seed(0)
        image_count = len(self.gradient_images)
        rows_per_image = math.ceil(GRADIENT_ROW_COUNT / image_count)
        for batch in self.gradient_images.split(self._batch_size):
            for name, gradient in self._compute_gradients(batch, generator):
                position_count = gradient.shape[2:].numel()
                positions = sample_positions_per_image(
                    len(batch), position_count, rows_per_image, batch.device
                )
                rows = gather_activations(gradient, 1, positions)
                moments[name] += rows.T @ rows * (position_count / positions.shape[1] / image_count)
        return dict(moments)

    @torch.enable_grad()
    def _compute_gradients(
        self, images: Tensor, generator: torch.Generator
    ) -> Iterator[tuple[str, Tensor]]:
        conv_outputs: dict[str, Tensor] = {}

        def record_output(node: Node, values: NodeOutputs) -> Any:
            output = self.network.evaluate_node(node, values)
            if is_ungrouped_conv(self.network.layers_by_name.get(node.name)):
                conv_outputs[node.name] = output
            return output

        outputs = self.network.run_graph(images.detach().requires_grad_(), record_output)
        loss = self._task.compute_fisher_loss(outputs, generator)
        gradients = torch.autograd.grad(loss, list(conv_outputs.values()), materialize_grads=True)
        return zip(conv_outputs, gradients, strict=True)
