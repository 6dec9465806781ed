"""Fit a model's temperature and class thresholds on validation, and store them in its files.

Temperature scaling follows Guo et al., "On calibration of modern neural networks" (ICML 2017).
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import onnx
import torch
from onnxruntime import InferenceSession
from scipy.optimize import minimize_scalar
from torch import Tensor

from netlathe.data.decoded_dataset import DatasetSplit
from netlathe.export.runtime import create_session_options, open_session, run_session
from netlathe.graph.capture import are_outputs_close
from netlathe.graph.network import Network, Node, Ref, make_unique_name
from netlathe.pipeline.runtime import JobData
from netlathe.pipeline.sample_sizes import scale_sample
from netlathe.progress import ProgressReporter
from netlathe.spec import Goal
from netlathe.tasks.task import Task
from netlathe.tasks.thresholds import fit_threshold, get_sample_counts
from netlathe.training.forward_pass import iterate_labeled_batches, run_inference

THRESHOLDS_KEY = "class_thresholds"
MAX_TEMPERATURE = 20.0  # and its reciprocal is the minimum
LOG_TEMPERATURE_STD = 0.7
MAX_CALIBRATION_IMAGES = 2000


def calibrate_network(data: JobData, network: Network, sample_images: int) -> Network:
    """Return `network` with its logits divided by a fitted temperature, if the task has one."""
    if not data.task.supports_temperature_scaling:
        return network
    val = data.val
    indices = val.sample_uniform_indices(scale_sample(sample_images, MAX_CALIBRATION_IMAGES))
    logits = torch.cat(
        [run_inference(network.eval(), images)[0].cpu() for images in val.iterate_batches(indices)]
    )
    temperature = fit_temperature(data.task, logits, val.get_targets(indices))
    return scale_logits(network, 1 / temperature, val.get_images(indices[:2]))


def fit_temperature(task: Task, logits: Tensor, labels: Tensor) -> float:
    """Return the most probable divisor of `logits`, given `labels` and a log-normal prior.

    The prior keeps a temperature near 1 where the sample has no error. The likelihood alone would
    then be highest at 0.
    """

    def compute_loss(log_temperature: float) -> float:
        data_loss = task.compute_loss(logits.double() / math.exp(log_temperature), labels).sum()
        return float(data_loss) + (log_temperature / LOG_TEMPERATURE_STD) ** 2 / 2

    limit = math.log(MAX_TEMPERATURE)
    return math.exp(minimize_scalar(compute_loss, bounds=(-limit, limit), method="bounded").x)


@torch.no_grad()
def scale_logits(network: Network, factor: float, images: Tensor) -> Network:
    """Return a copy whose outputs are multiplied by `factor`, in its head if that is exact."""
    scaled = network.copy()
    for parameter in scaled.layers_by_name[scaled.head].parameters():
        parameter.mul_(factor)
    if are_outputs_close(scaled(images), network(images) * factor):
        return scaled
    args = {"self": Ref(network.outputs[0]), "other": factor}
    product = Node(make_unique_name("temperature", network.nodes), "aten.mul.Tensor", args)
    nodes = [*network.nodes.values(), product]
    return Network(nodes, network.layers_by_name, [product.name], network.input_shape)


def iterate_results(
    session: InferenceSession, split: DatasetSplit, indices: Tensor | None = None
) -> Iterator[tuple[list[Tensor], Tensor]]:
    """Yield the session's outputs and the targets for each batch of `indices`, or of the split."""
    for images, targets in iterate_labeled_batches(split, indices):
        yield (
            [*map(torch.from_numpy, run_session(session, images.contiguous().cpu().numpy()))],
            targets,
        )


def store_class_thresholds(
    data: JobData, goal: Goal, path: Path, reporter: ProgressReporter
) -> dict[str, float]:
    """Replace the file's class thresholds by one for each class with a minimum recall."""
    thresholds = {}
    if goal.min_recall:
        reporter.report_progress(f"fitting the class thresholds of {path.parent.name}")
        thresholds = _fit_class_thresholds(data, goal.min_recall, path)
    model = onnx.load(path)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if metadata.pop(THRESHOLDS_KEY, None) or goal.min_recall:
        new_entry = {THRESHOLDS_KEY: json.dumps(thresholds)} if goal.min_recall else {}
        onnx.helper.set_model_props(model, metadata | new_entry)
        onnx.save(model, path)
    return thresholds


def _fit_class_thresholds(
    data: JobData, min_recalls: dict[str, float], path: Path
) -> dict[str, float]:
    session = open_session(path, create_session_options(torch.get_num_threads()))
    batches: dict[str, list[Tensor]] = {label: [] for label in min_recalls}
    for results, targets in iterate_results(session, data.val):
        for label, parts in batches.items():
            class_index = data.report.labels.index(label)
            parts.append(data.task.get_true_probabilities(results, targets, class_index))
    thresholds = {}
    for label, parts in batches.items():
        if len(probabilities := torch.cat(parts).numpy()):
            sample_counts = get_sample_counts(data.report, label)
            thresholds[label] = fit_threshold(probabilities, min_recalls[label], *sample_counts)
    return thresholds


def read_class_thresholds(session: InferenceSession) -> dict[int, float]:
    """Return the thresholds in a session's metadata, by output index."""
    metadata = session.get_modelmeta().custom_metadata_map
    thresholds = json.loads(metadata.get(THRESHOLDS_KEY, "{}"))
    return {json.loads(metadata["labels"]).index(label): thresholds[label] for label in thresholds}
