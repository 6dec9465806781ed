"""Class separation, and the stretch-and-split rule of Shankar et al. (CVPR 2016).

This is the project's interpretation of the paper. It departs from the paper by comparing the output
of a residual or Inception block with its input, so all convolutions of a block share one value.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from netlathe.data.decoded_dataset import DatasetSplit
from netlathe.graph.blocks import find_stages
from netlathe.graph.network import INPUT, Network, Node, NodeOutputs
from netlathe.report import AnalysisReport, LayerSeparation
from netlathe.tasks import TASKS

DEFAULT_LAMBDA = 0.25
MAX_REPORTED_CLASSES = 30
CORRELATION_TOLERANCE = 1e-6  # a smaller change in a correlation counts as none
MAX_SPLIT_EXPONENT = 16


class SeparationFractions(NamedTuple):
    """The paper's statistics of one stage."""

    p: float  # the fraction of class pairs whose correlation the stage decreases
    q: float  # the fraction whose correlation it increases
    xi: float  # the mean p of the later stages except the last; without any, the last stage's p


def compute_factors(p: float, q: float, xi: float, lambda_: float) -> tuple[float, int]:
    """Return a layer's stretch (widening) factor and split (group) count by the paper's rule."""

    def count_steps(value: float) -> int:
        return math.floor(round(value / lambda_, 9))

    stretch_factor = 1 + lambda_ * count_steps(xi * p) if p >= q else 1.0
    return stretch_factor, 2 ** min(count_steps(xi * q), MAX_SPLIT_EXPONENT)


def compute_separation_fractions(correlations: Sequence[Tensor]) -> list[SeparationFractions]:
    """Return each stage's statistics, from the class correlations of the input and each stage."""
    changes = [after - before for before, after in pairwise(correlations)]
    p = [(change < -CORRELATION_TOLERANCE).double().mean().item() for change in changes]
    q = [(change > CORRELATION_TOLERANCE).double().mean().item() for change in changes]
    fractions = []
    for index in range(len(changes)):
        later_p = p[index + 1 : -1] or p[-1:]
        fractions.append(SeparationFractions(p[index], q[index], sum(later_p) / len(later_p)))
    return fractions


@torch.no_grad()
def measure_separation(network: Network, split: DatasetSplit, indices: Tensor) -> AnalysisReport:
    """Return the class separation of each stage, measured on the split's images at `indices`."""
    network_stages = find_stages(network)
    tensor_names = [INPUT, *(stage.output for stage in network_stages)]
    channel_means: dict[str, list[Tensor]] = defaultdict(list)

    def visit_node(node: Node, values: NodeOutputs) -> Any:
        output = network.evaluate_node(node, values)
        if node.name in tensor_names:
            channel_means[node.name].append(output.mean((2, 3), dtype=torch.float32))
        return output

    for images in split.iterate_batches(indices):
        channel_means[INPUT].append(images.mean((2, 3)))
        with network.create_statistics_autocast():
            network.run_graph(images, visit_node)
    membership = TASKS[split.task].encode_class_membership(split.labels[indices], split.class_count)
    present_classes = membership.any(0).nonzero()[:, 0]
    correlations = []
    for name in tensor_names:
        # Correlation is invariant to scale, so class sums are equivalent to class means.
        class_sums = membership[:, present_classes].T @ torch.cat(channel_means[name]).cpu()
        correlations.append(torch.atleast_2d(torch.corrcoef(class_sums)).nan_to_num(0.0))

    layers = []
    fractions = compute_separation_fractions(correlations)
    for stage, matrix, (p, q, xi) in zip(network_stages, correlations[1:], fractions, strict=True):
        stretch_factor, group_count = compute_factors(p, q, xi, DEFAULT_LAMBDA)
        reported_matrix = matrix[:MAX_REPORTED_CLASSES, :MAX_REPORTED_CLASSES]
        layers.append(
            LayerSeparation(
                layer=stage.convs[-1],
                convs=list(stage.convs),
                p=p,
                q=q,
                xi=xi,
                stretch=stretch_factor,
                split=group_count,
                correlation=reported_matrix.double().round(decimals=2).tolist(),
            )
        )
    reported_classes = present_classes[:MAX_REPORTED_CLASSES].tolist()
    return AnalysisReport(separation=layers, shown_labels=reported_classes)
