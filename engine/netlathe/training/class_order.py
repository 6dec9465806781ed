"""Match a source model's outputs to the dataset's classes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from netlathe.data.decoded_dataset import DatasetSplit
from netlathe.graph.network import Network
from netlathe.spec import TaskName
from netlathe.tasks import TASKS
from netlathe.tasks.head import count_classes
from netlathe.tasks.metrics import Evaluator
from netlathe.tasks.output_remapping import reorder_logits
from netlathe.tasks.task import LabeledBatches, OutputIndices
from netlathe.training.forward_pass import iterate_labeled_batches, run_inference


@dataclass(frozen=True)
class HeadMatch:
    """The candidate assignments of a source's outputs to the dataset's classes."""

    known_orders: list[OutputIndices]  # the most probable first
    is_permutation: bool  # the source has the dataset's number of classes
    unnamed_classes: list[int]  # those that the source's class names lack

    @property
    def known_fraction(self) -> float:
        """The fraction of the dataset's classes that the source has."""
        return 1 - len(self.unnamed_classes) / len(self.known_orders[0])


def match_head(
    source: Network, source_labels: Sequence[str] | None, labels: Sequence[str], task_name: TaskName
) -> HeadMatch | None:
    """Return how the source's outputs map to `labels`, or None if its head cannot be used."""
    task, output_count = TASKS[task_name], count_classes(source)
    if output_count is None or not task.accepts_network(source):
        return None
    if not source_labels or len(source_labels) != output_count:
        source_labels = ()
    name_order = _match_names(source_labels, labels)
    unnamed_classes = [index for index, output in enumerate(name_order) if output is None]
    if output_count == 1 and len(labels) == 2 and task.accepts_single_logit:
        # A sigmoid is a softmax against a logit of zero.
        return HeadMatch([name_order if 0 in name_order else [None, 0]], True, [])
    is_named = has_named_classes(source_labels, labels)
    if output_count != len(labels):
        is_usable = is_named or task.reuses_unrelated_head
        return HeadMatch([name_order], False, unnamed_classes) if is_usable else None
    unused = (output for output in range(output_count) if output not in name_order)
    orders = [tuple(next(unused) if output is None else output for output in name_order)]
    if unnamed_classes:
        for key in (str, _get_natural_key, str.casefold):
            ranks = {label: rank for rank, label in enumerate(sorted(labels, key=key))}
            orders.append(tuple(ranks[label] for label in labels))
        orders.append(tuple(range(output_count)))
    return HeadMatch([*dict.fromkeys(orders)], True, unnamed_classes if is_named else [])


def has_named_classes(names: Sequence[str], labels: Sequence[str]) -> bool:
    """Return True if at least half of the shorter list is in the other one."""
    matched_count = sum(output is not None for output in _match_names(names, labels))
    return matched_count > 0 and 2 * matched_count >= min(len(labels), len(names))


def _match_names(names: Sequence[str], labels: Sequence[str]) -> list[int | None]:
    """Match exactly, then without regard to case, separators and synonyms after a comma."""
    outputs: list[int | None] = [None] * len(labels)
    for key in (str, _normalize_name, lambda name: _normalize_name(name.partition(",")[0])):
        matched = set(outputs)
        unused = {key(name): index for index, name in enumerate(names) if index not in matched}
        for index, label in enumerate(labels):
            if outputs[index] is None:
                outputs[index] = unused.pop(key(label), None)
    return outputs


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def _get_natural_key(name: str) -> list[int | str]:
    """Return the key by which timm sorts class directories: 2 before 10."""
    parts = re.split(r"(\d+)", name.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def find_class_order(
    source: Network, match: HeadMatch, train: DatasetSplit, val: DatasetSplit, image_count: int
) -> OutputIndices:
    """Return the best known order, unless another is significantly better on validation."""
    if not match.is_permutation:
        return match.known_orders[0]
    task = TASKS[train.task]
    image_count = min(image_count, task.max_class_order_images)
    batches = predict_batches(source, train, train.sample_balanced_indices(image_count, 0))
    known, assigned = propose_orders(batches, match, train)
    if assigned == known:
        return known
    batches = predict_batches(source, val, val.sample_balanced_indices(image_count, 0))
    predictions = compute_order_predictions(batches, [assigned, known], val)
    min_gain, _ = Evaluator(task, task.balanced_metric).compute_interval(*predictions)
    return assigned if min_gain > 0 else known


def propose_orders(
    batches: LabeledBatches, match: HeadMatch, split: DatasetSplit
) -> tuple[list[int | None], list[int | None]]:
    """Return the known order that agrees best with the labels, and the best of all orders."""
    base_order = match.known_orders[0]
    reordered = ((reorder_logits(outputs, base_order), targets) for outputs, targets in batches)
    agreement = TASKS[split.task].compute_class_agreement(reordered, split.class_count)
    rows = range(split.class_count)
    columns = {output: index for index, output in enumerate(base_order)}
    permutations = [[columns[output] for output in order] for order in match.known_orders]
    known = max(permutations, key=lambda permutation: float(agreement[rows, permutation].sum()))
    agreement[rows, known] += 0.5  # ties go to the known order
    assigned = linear_sum_assignment(agreement.numpy(), maximize=True)[1]
    return [base_order[index] for index in known], [base_order[index] for index in assigned]


def predict_batches(
    network: Network, split: DatasetSplit, indices: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the network's outputs and the targets for each batch of `indices`."""
    for images, targets in iterate_labeled_batches(split, indices):
        yield run_inference(network, images)[0], targets


def compute_order_predictions(
    batches: LabeledBatches, orders: Sequence[OutputIndices], split: DatasetSplit
) -> list[np.ndarray]:
    """Return the predictions for each of `orders`, in one pass over the batches."""
    task = TASKS[split.task]
    batch_predictions = [
        [
            task.collect_predictions(
                task.postprocess_outputs(reorder_logits(outputs, order), split.input_shape), targets
            )
            for order in orders
        ]
        for outputs, targets in batches
    ]
    return [torch.cat(parts).numpy() for parts in zip(*batch_predictions, strict=True)]


def apply_class_order(source: Network, order: OutputIndices, task_name: TaskName) -> Network:
    """Return the source with one output for each class, in the dataset's order."""
    if list(order) == list(range(count_classes(source) or 0)):
        return source
    return TASKS[task_name].remap_classes(source, order)
