"""Adapt a source model to a dataset: keep it if it solves the task, or prepare its fine-tuning."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from netlathe.data.decoded_dataset import DatasetSplit, DecodedDataset
from netlathe.data.name_lists import format_name_list
from netlathe.graph.layers import rebuild_layer
from netlathe.graph.network import Network
from netlathe.progress import ProgressReporter
from netlathe.surgery.batch_norm import fold_norms, restore_norms
from netlathe.tasks import TASKS
from netlathe.tasks.head import fit_linear_probe
from netlathe.tasks.metrics import Evaluator
from netlathe.training.chance import TRAINED_MARGIN
from netlathe.training.forward_pass import predict_split, run_inference
from netlathe.training.source_evaluation import SourceEvaluation, evaluate_source

# A source's head is kept unless a linear probe on its features scores this much higher.
MAX_PROBE_GAIN = 0.03
MIN_NORM_IMAGES = 128  # for BatchNorm's statistics, at any image size
HEAD_INIT_IMAGES = 256  # whose targets initialize a new head


@dataclass(frozen=True)
class InitialBaseline:
    """The network that becomes the baseline, either unchanged or after fine-tuning."""

    network: Network
    is_trained: bool  # it solves the task on this dataset, and needs no fine-tuning
    was_trained_on_dataset: bool = False  # of the source model
    # The models that the fine-tuned one must outscore, by their description.
    references: dict[str, Network] = field(default_factory=dict)


def initialize_baseline(
    source: Network,
    source_labels: list[str] | None,
    data: DecodedDataset,
    image_count: int,
    reporter: ProgressReporter,
) -> InitialBaseline:
    """Return `source` with the head from which the baseline starts.

    Heads are fitted and compared on `image_count` images of each split.
    """
    task = TASKS[data.report.task]
    train, val = data.get_split("train"), data.get_split("val")
    train_indices, val_indices = (
        train.sample_balanced_indices(image_count, 0),
        val.sample_balanced_indices(image_count, 0),
    )
    evaluation = evaluate_source(source, source_labels, data, image_count, reporter)
    if evaluation is None:
        initial = attach_fitted_head(source.copy(), train, train_indices)
        references = {"the linear probe": initial.copy()} if task.supports_linear_probe else {}
        return InitialBaseline(initial, is_trained=False, references=references)

    network, result, match = evaluation.network, evaluation.result, evaluation.match
    references = {"the source model": network}
    evaluator = Evaluator(task, task.balanced_metric)
    probe_score = None
    if task.supports_linear_probe:
        initial = attach_fitted_head(source.copy(), train, train_indices)
        probe_score = evaluator.compute_score(predict_split(initial, val, val_indices).numpy())
        references["the linear probe"] = initial.copy()
        is_kept = evaluation.has_all_classes and result.score >= probe_score - MAX_PROBE_GAIN
    else:
        initial = network.copy()
        is_kept = match.is_permutation
    if is_kept and result.exceeds_chance(TRAINED_MARGIN):
        reporter.log_message("The source model already solves this task, and is the baseline.")
        return InitialBaseline(network, is_trained=True, was_trained_on_dataset=True)

    if probe_score is not None and match.unnamed_classes:
        extended = _fit_new_classes(network, match.unnamed_classes, train, train_indices)
        references["the source model with its new classes"] = extended
        extended_score = evaluator.compute_score(predict_split(extended, val, val_indices).numpy())
        if extended_score >= probe_score - MAX_PROBE_GAIN:
            new_labels = format_name_list(
                [data.report.labels[index] for index in match.unnamed_classes]
            )
            reporter.add_note(f"The source's head was kept, and given new classes: {new_labels}.")
            initial = _rescale_filters(extended, train)
            return InitialBaseline(initial, False, evaluation.was_trained_on_dataset, references)
    if match.is_permutation or probe_score is not None:
        reporter.add_note(_describe_low_score(evaluation, probe_score))
    return InitialBaseline(initial, False, evaluation.was_trained_on_dataset, references)


def _describe_low_score(evaluation: SourceEvaluation, probe_score: float | None) -> str:
    action = ", so it was"
    if probe_score is not None:
        action = f" and a new head {probe_score:.1%}, so it was given a new head and"
    return (
        f"The source's head scores {evaluation.result.score:.1%} where chance is "
        f"{evaluation.result.chance:.1%}{action} fine-tuned. If it was trained on this data, the "
        "likely causes are other preprocessing (image size, mean, crop) or other classes."
    )


def sample_norm_batches(train: DatasetSplit, batch_count: int = 1) -> Iterator[Tensor]:
    """Return the batches from which BatchNorm's statistics are estimated."""
    return train.iterate_batches(
        train.sample_balanced_indices(
            max(batch_count * train.inference_batch_size, MIN_NORM_IMAGES), 0
        )
    )


def attach_fitted_head(source: Network, train: DatasetSplit, indices: Tensor) -> Network:
    """Return `source` with a new head, fitted on the images at `indices` if it is a linear probe.

    A head of several layers is only initialized, and the training that follows fits it.
    """
    task = TASKS[train.task]
    network = task.replace_head(
        source, train.class_count, train.get_targets(indices[:HEAD_INIT_IMAGES])
    )
    # Statistics from another dataset or image size would change at the first training step.
    update_bn(sample_norm_batches(train, 4), network)
    if not task.supports_linear_probe:
        return network
    network = _rescale_filters(network, train)
    features = torch.cat(
        [run_inference(network, images)[1] for images in train.iterate_batches(indices)]
    )
    labels = train.labels[indices].to(train.device)
    weight, bias = fit_linear_probe(features, labels, train.class_count, task)
    network.layers_by_name[network.head].load_state_dict({"weight": weight, "bias": bias})
    return network


def _rescale_filters(network: Network, train: DatasetSplit) -> Network:
    """Return a copy of the same function, with the filter scale that the learning rates assume."""
    return restore_norms(*fold_norms(network), sample_norm_batches(train))


def _fit_new_classes(
    network: Network, new_classes: list[int], train: DatasetSplit, indices: Tensor
) -> Network:
    """Return a copy whose head has fitted rows for `new_classes`, and keeps its other rows."""
    outputs = [run_inference(network, images) for images in train.iterate_batches(indices)]
    logits, features = map(torch.cat, zip(*outputs, strict=True))
    is_new = torch.zeros(train.class_count, dtype=torch.bool, device=train.device)
    is_new[new_classes] = True
    labels = train.labels[indices].to(train.device)
    weight, bias = fit_linear_probe(
        features, labels, train.class_count, TASKS[train.task], (~is_new, logits)
    )
    head = network.weighted_layers[network.head]
    if isinstance(head, nn.ConvTranspose2d) or head.weight.shape[:2] != weight.shape:
        return network  # only training can fit such a head
    state = {"bias": torch.zeros_like(bias)} | {k: v.clone() for k, v in head.state_dict().items()}
    kernel_shape = head.weight.shape[2:]
    rows = weight[is_new] / kernel_shape.numel()
    state["weight"][is_new] = rows.view(*rows.shape, *[1] * len(kernel_shape))
    state["bias"][is_new] = bias[is_new]
    return network.copy_with_changes(layers={network.head: rebuild_layer(head, state)}).copy()
