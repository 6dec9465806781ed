"""Rank each group's channels by importance, and predict the loss of pruning all but the first k.

S is the covariance of the channels at a consuming layer's input, and F the second moment of the
loss gradient there. After a refit has predicted the pruned channels from the kept ones, the
residual of S costs tr(F S) / 2 to second order. Keeping channel c reduces that trace by
(S F S)_cc / S_cc.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from netlathe.graph.coupling import ChannelCoupling, ChannelGroup
from netlathe.graph.layers import mixes_channels
from netlathe.graph.network import Network, Node, NodeOutputs
from netlathe.graph.sampling import sample_positions_per_image
from netlathe.tasks import TASKS
from netlathe.tasks.task import Task

MIN_POSITIONS_PER_IMAGE = 8  # sampled from each feature map
DEFAULT_IMAGE_COUNT = 2048
# The noise variance added to each channel, as a fraction of its mean square. It keeps S well
# conditioned when there are fewer images than channels.
JITTER = 1e-4
# Greedy selection takes cubic time, so the channels after this many are ranked in one step. The
# limit is lower for a wide group: one with more than WIDE_GROUP_CHANNELS over all its consumers.
MAX_GREEDY_STEPS = 512
MAX_WIDE_GREEDY_STEPS = 256
WIDE_GROUP_CHANNELS = 4096


@dataclass(frozen=True)
class ChannelOrder:
    """The ranking of a network's channels, and the predicted loss of pruning in that order."""

    orders: dict[str, Tensor]  # by producing layer: its channel indices, most important first
    losses: dict[str, Tensor]  # by group: the predicted loss with 0, 1, ... all channels kept


@dataclass
class _MomentAccumulator:
    """The running moments of one group's activations and gradients at one consuming layer."""

    row_count: int = 0
    activation_sum: Any = 0
    activation_gram: Any = 0
    gradient_gram: Any = 0
    position_count: int = 1  # of one image
    pending: list[Tensor] = field(default_factory=list)

    def add_batch(self, activations: Tensor, gradients: Tensor, sample_count: int) -> None:
        """Add `sample_count` positions of each image. Tensors are (images, positions, channels)."""
        image_count, self.position_count, channel_count = activations.shape
        device = activations.device
        positions = sample_positions_per_image(
            image_count, self.position_count, sample_count, device
        )
        images = torch.arange(image_count, device=device)[:, None]
        samples = [tensor[images, positions].float() for tensor in (activations, gradients)]
        self.pending.append(torch.stack(samples))
        # Rows are buffered, because each update passes over a whole Gram matrix.
        if sum(batch.shape[1:3].numel() for batch in self.pending) >= channel_count:
            self._flush_pending()

    def _flush_pending(self) -> None:
        activations, gradients = torch.cat(self.pending, 1).flatten(1, 2)
        self.pending = []
        self.row_count += len(activations)
        self.activation_sum += activations.sum(0).double()
        self.activation_gram += (activations.T @ activations).double()
        self.gradient_gram += gradients.T @ gradients * self.position_count

    def compute_matrices(self) -> Tensor:
        """Return S and F, stacked."""
        if self.pending:
            self._flush_pending()
        mean = self.activation_sum / self.row_count
        second_moment = self.activation_gram / self.row_count
        mean_squares = second_moment.diagonal()
        noise = JITTER * (mean_squares + 1e-3 * mean_squares.mean()) + 1e-20
        covariance = second_moment.sub_(mean.outer(mean))
        covariance.diagonal().add_(noise)
        return torch.stack([covariance.float(), self.gradient_gram / self.row_count])


def order_channels(
    folded: Network,
    batches: Iterable[Tensor],
    task: Task = TASKS["classification"],
    image_count: int = DEFAULT_IMAGE_COUNT,
) -> ChannelOrder:
    """Rank the prunable channels of a network with folded norms, on `batches` of images.

    `image_count` is the total number of images in `batches`.
    """
    sample_count = max(MIN_POSITIONS_PER_IMAGE, task.importance_position_count // image_count)
    coupling = ChannelCoupling(folded)
    # By group, then by consuming layer and the group's offset in that layer's input.
    moments: dict[str, dict[tuple[str, int], _MomentAccumulator]] = defaultdict(
        lambda: defaultdict(_MomentAccumulator)
    )
    for batch in batches:
        for name, activations, gradients in _collect_layer_inputs(folded, coupling, batch, task):
            source = folded.nodes[name].inputs[0]
            axis = coupling.layouts[source].axis
            offset = 0
            for group, repeat in coupling.get_segments(source):
                if not group.pinned:
                    moments[group.name][name, offset].add_batch(
                        _slice_group(activations, axis, offset, group.size, repeat),
                        _slice_group(gradients, axis, offset, group.size, repeat),
                        sample_count,
                    )
                offset += group.size * repeat

    orders: dict[str, Tensor] = {}
    losses: dict[str, Tensor] = {}
    for name, consumers in moments.items():
        group = coupling.groups[name]
        matrices = [accumulator.compute_matrices() for accumulator in consumers.values()]
        order, gains = _select_greedily(*torch.stack(matrices, 1))
        losses[name] = F.pad(gains.flip(0).cumsum(0).flip(0), (0, 1))
        order = _interleave_blocks(order, group)
        orders |= {producer: order.clone() for producer in group.producers}
    return ChannelOrder(orders, losses)


def _slice_group(tensor: Tensor, axis: int, offset: int, size: int, repeat: int) -> Tensor:
    """Return a group's channels as (images, positions, channels); repeats count as positions."""
    channels = tensor.movedim(axis, -1)[..., offset : offset + size * repeat]
    return channels.unflatten(-1, (size, repeat)).mT.reshape(len(tensor), -1, size)


def _collect_layer_inputs(
    network: Network, coupling: ChannelCoupling, images: Tensor, task: Task
) -> list[tuple[str, Tensor, Tensor]]:
    """Return each layer's name, its input, and the gradient through that layer alone."""
    layer_inputs: dict[str, Tensor] = {}

    def visit_node(node: Node, values: NodeOutputs) -> Any:
        layer = network.layers_by_name.get(node.name)
        if layer and mixes_channels(layer) and not coupling.get_pin_reason(node.inputs[0]):
            source = values[node.inputs[0]]
            # A view has a gradient separate from those of the source's other consumers.
            layer_inputs[node.name] = source.view_as(source)
            return layer(layer_inputs[node.name])
        return network.evaluate_node(node, values)

    with torch.enable_grad():
        with network.create_statistics_autocast():
            outputs = network.run_graph(images.detach().requires_grad_(), visit_node)
        loss = task.compute_fisher_loss(outputs.float())
        gradients = torch.autograd.grad(loss, list(layer_inputs.values())) if layer_inputs else ()
    return [
        (name, activations.detach(), gradient)
        for (name, activations), gradient in zip(layer_inputs.items(), gradients, strict=True)
    ]


def _select_greedily(covariance: Tensor, fisher: Tensor) -> tuple[Tensor, Tensor]:
    """Return the channel order and each one's gain. Inputs are (consumers, channels, channels).

    This is a pivoted Cholesky factorization with factors L (`lower`) and U (`upper`): the residual
    of S is S - L'L, and that of Q = S F S is Q - L'U - U'L.
    """
    s = covariance.double()
    q = (s @ fisher.double() @ s).cpu()
    s = s.cpu()
    consumer_count, channel_count, _ = s.shape
    is_wide = consumer_count * channel_count > WIDE_GROUP_CHANNELS
    step_count = min(channel_count, MAX_WIDE_GREEDY_STEPS if is_wide else MAX_GREEDY_STEPS)
    lower = s.new_zeros(consumer_count, step_count, channel_count)
    upper = torch.zeros_like(lower)
    s_residual = s.diagonal(dim1=1, dim2=2).clone()
    q_residual = q.diagonal(dim1=1, dim2=2).clone()
    is_selected = torch.zeros(channel_count, dtype=torch.bool)
    order, gains = [], []

    def compute_gains() -> Tensor:
        ratios = q_residual.clamp_min(0) / s_residual.clamp_min(1e-30)
        return ratios.sum(0).masked_fill(is_selected, -1)

    for step in range(step_count):
        gain, best = compute_gains().max(0)
        channel = int(best)
        lower_column, upper_column = lower[:, None, :step, channel], upper[:, None, :step, channel]
        lower_rows, upper_rows = lower[:, :step], upper[:, :step]
        s_row = s[:, channel] - (lower_column @ lower_rows)[:, 0]
        q_row = q[:, channel] - (lower_column @ upper_rows + upper_column @ lower_rows)[:, 0]
        pivot = s_residual[:, channel, None]
        pivot_root = pivot.sqrt()
        new_lower = s_row / pivot_root
        new_upper = q_row / pivot_root - new_lower * q_row[:, channel, None] / (2 * pivot)
        lower[:, step], upper[:, step] = new_lower, new_upper
        s_residual -= new_lower**2
        q_residual -= 2 * new_lower * new_upper
        is_selected[channel] = True
        order.append(channel)
        gains.append(float(gain))

    # The remaining channels divide the rest of the trace in proportion to their current gains.
    remaining_gains, remaining_order = compute_gains().topk(channel_count - step_count)
    trace = (covariance * fisher).sum().item()
    remaining_gains *= max(trace - sum(gains), 0) / (remaining_gains.sum() + 1e-30)
    all_gains = torch.cat([torch.tensor(gains), remaining_gains.float()])
    return torch.cat([torch.tensor(order), remaining_order]), all_gains / 2


def _interleave_blocks(order: Tensor, group: ChannelGroup) -> Tensor:
    """Alternate between a grouped convolution's blocks, so that any kept prefix divides evenly."""
    by_block = order[(order // (group.size // group.block_count)).argsort(stable=True)]
    return by_block.view(group.block_count, -1).T.flatten()
