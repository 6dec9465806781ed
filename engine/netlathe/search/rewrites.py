"""Predict the loss of rewriting a convolution: inverting it at any rank, or cropping its kernel."""

import math
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netlathe.graph.network import Node, NodeOutputs
from netlathe.graph.sampling import sample_positions
from netlathe.graph.summary import count_output_positions
from netlathe.graph.weighted import get_adapter
from netlathe.latency.latency_model import MAX_IMAGE_CHANNELS
from netlathe.plan import Narrow
from netlathe.surgery.factorize import can_factorize, factorize_weight
from netlathe.surgery.kernel_cropping import (
    crop_kernel,
    fit_cropped_kernel,
    list_cropped_kernel_sizes,
)
from netlathe.surgery.low_rank_factorization import INPUT_DAMPING, OUTPUT_DAMPING, TAP_DAMPING
from netlathe.surgery.parent import ACTIVATION_ROW_COUNT, ParentStatistics

MIN_KERNEL_SIZE = 3


def needs_depthwise_layer(kernel_size: tuple[int, ...], in_channels: int) -> bool:
    """Return whether the inverted block of such a convolution includes a depthwise layer.

    An image's few channels gain nothing from being mixed before they are filtered.
    """
    return kernel_size != (1, 1) and in_channels > MAX_IMAGE_CHANNELS


@torch.no_grad()
def predict_rank_losses(
    parent: ParentStatistics, ignored_layers: Collection[str] = ()
) -> dict[str, Tensor]:
    """Return for each invertible convolution its predicted loss with 0, 1, ... rank-one terms."""
    network = parent.network
    losses = {}

    def visit_node(node: Node, values: NodeOutputs) -> Any:
        name, conv = node.name, network.layers_by_name.get(node.name)
        if (
            isinstance(conv, nn.Conv2d)
            and can_factorize(network, name)
            and name not in ignored_layers
        ):
            position_count = count_output_positions(network, name)
            inputs, fisher = values[node.inputs[0]], parent.fisher[name]
            if needs_depthwise_layer(conv.kernel_size, conv.in_channels):
                terms = factorize_weight(conv, position_count, conv.weight, inputs, fisher, True)
                losses[name] = terms.losses
            else:
                positions = sample_positions(inputs, position_count, ACTIVATION_ROW_COUNT)
                patches = get_adapter(conv).build_design_matrix(inputs, positions)
                losses[name] = _predict_svd_losses(conv.weight, patches.mT, fisher)
        return network.evaluate_node(node, values)

    network.run_graph(parent.gradient_images, visit_node)
    return losses


def _predict_svd_losses(weight: Tensor, patches: Tensor, fisher: Tensor) -> Tensor:
    """Return the losses of `LowRankFactorization` with no depthwise layer, from eigenvalues.

    They are the tail sums of the eigenvalues of W S W' F, which equal those of W' F W S. Taking
    the smaller product avoids all eigenvectors, and any factorization at the wider end of a layer.
    """
    weight = weight.flatten(1)
    rows = patches.flatten(1)
    rows = (rows - rows.mean(0)) / math.sqrt(len(rows))  # S = rows' rows
    input_damping = INPUT_DAMPING * rows.square().sum(0).mean() + 1e-30
    output_damping = OUTPUT_DAMPING * fisher.diagonal().mean() + 1e-30
    if len(weight) <= weight.shape[1]:
        outputs = rows @ weight.T
        projected = outputs.T @ outputs + input_damping * (weight @ weight.T)
        moment, damping = fisher.clone(), output_damping
    else:
        projected = weight.T @ (fisher @ weight + output_damping * weight)
        moment, damping = rows.T @ rows, input_damping
    moment.diagonal().add_(damping)
    root = torch.linalg.cholesky(moment)
    scale = projected.diagonal().max().clamp_min(1e-30)  # keeps the product from underflowing
    # In single precision, the solver can fail to converge on a nearly singular matrix.
    energies = torch.linalg.eigvalsh((root.T @ (projected / scale) @ root).double()).clamp_min(0)
    tail_sums = F.pad(energies.cumsum(0).flip(0), (0, 1))
    return (tail_sums * scale * (1 + TAP_DAMPING) / 2).float()


@torch.no_grad()
def predict_crop_losses(
    parent: ParentStatistics, ignored_layers: Collection[str] = ()
) -> dict[Narrow, Tensor]:
    """Return the predicted loss of each edit that crops a large kernel to its center."""
    network = parent.network
    kernel_sizes = {}
    for name, layer in network.weighted_layers.items():
        sizes = [size for size in list_cropped_kernel_sizes(layer) if size >= MIN_KERNEL_SIZE]
        if sizes and name not in ignored_layers and name not in network.heads:
            kernel_sizes[name] = sizes
    losses = {}

    def visit_node(node: Node, values: NodeOutputs) -> Any:
        name, conv = node.name, network.layers_by_name.get(node.name)
        for kernel_size in kernel_sizes.get(name, ()):
            assert isinstance(conv, nn.Conv2d)
            _, residuals = fit_cropped_kernel(
                conv,
                count_output_positions(network, name),
                conv.weight,
                values[node.inputs[0]],
                crop_kernel(conv, kernel_size).kernel_size,
            )
            loss = (residuals @ parent.fisher[name] * residuals).sum(1).mean() / 2
            losses[Narrow(layer=name, window=kernel_size)] = loss
        return network.evaluate_node(node, values)

    if kernel_sizes:
        # Usually only the stem has a large kernel, so the later layers need not run.
        network.extract_subgraph(kernel_sizes).run_graph(parent.gradient_images, visit_node)
    return losses
