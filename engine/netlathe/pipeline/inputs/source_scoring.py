"""Score a job's source model, for `inspect`."""

from collections.abc import Iterator
from typing import Any

import torch
from onnxruntime import InferenceSession
from torch import Tensor

from netlathe.data.decoded_dataset import DatasetSplit
from netlathe.errors import InputError
from netlathe.export.runtime import create_session_options, open_session
from netlathe.graph.capture import summarize_error
from netlathe.pipeline.calibration import iterate_results, read_class_thresholds
from netlathe.pipeline.runtime import JobData
from netlathe.pipeline.sample_sizes import measure_seconds_per_image
from netlathe.plan import MIN_SAMPLE_IMAGES
from netlathe.progress import ProgressReporter
from netlathe.tasks import TASKS
from netlathe.training.forward_pass import predict_split
from netlathe.training.source_evaluation import SourceEvaluation

MAX_SCORED_IMAGES = 10_000
MAX_SCORING_SECONDS = {"val": 30, "all": 90}


def score_source(
    data: JobData,
    evaluation: SourceEvaluation,
    exported_onnx: bytes | None,
    reporter: ProgressReporter,
) -> dict[str, Any]:
    """Return the fields of an `Inspection` with the source's score and the image counts."""
    is_single_split = data.dataset.index.is_single_split
    split = (
        data.dataset.get_split("train", "val", "test")
        if is_single_split
        else data.dataset.get_split("val")
    )
    scored_split = "all" if is_single_split else "val"
    seconds_per_image = measure_seconds_per_image(evaluation.network, split)
    max_image_count = max(
        int(MAX_SCORING_SECONDS[scored_split] / seconds_per_image), MIN_SAMPLE_IMAGES
    )
    indices = split.sample_uniform_indices(min(max_image_count, MAX_SCORED_IMAGES))
    batch_predictions = []
    for batch in _iterate_predictions(evaluation, exported_onnx, split, indices.sort().values):
        batch_predictions.append(batch)
        progress = len(batch_predictions) * split.inference_batch_size / len(indices)
        reporter.report_progress("scoring the model", progress)
    return {
        "source_score": data.evaluator.compute_score(torch.cat(batch_predictions).numpy()),
        "scored_split": scored_split,
        "scored_image_count": len(indices),
        "available_image_count": len(split),
    }


def _iterate_predictions(
    evaluation: SourceEvaluation, exported_onnx: bytes | None, split: DatasetSplit, indices: Tensor
) -> Iterator[Tensor]:
    """Yield each batch's predictions. An exported file runs with its class thresholds applied."""
    session = _open_exported_session(exported_onnx, split) if exported_onnx else None
    if session is None:
        for batch_indices in split.partition_indices(indices):
            yield predict_split(evaluation.network, split, batch_indices)
        return
    order, stored = evaluation.order, read_class_thresholds(session)
    thresholds = {label: stored[output] for label, output in enumerate(order) if output in stored}
    task = TASKS[split.task]
    for outputs, targets in iterate_results(session, split, indices):
        results = task.reorder_results(outputs, order)
        if thresholds:
            results = task.apply_thresholds(results, thresholds)
        yield task.collect_predictions(results, targets)


def _open_exported_session(content: bytes, split: DatasetSplit) -> InferenceSession | None:
    """Return None for a file beside a bundle that netlathe did not export."""
    try:
        session = open_session(content, create_session_options(torch.get_num_threads()))
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise InputError(
            f"cannot load the model's model.onnx ({summarize_error(error)}): "
            "copy the directory again"
        ) from error
    if "preprocessing" not in session.get_modelmeta().custom_metadata_map:
        return None
    input_shape = tuple(session.get_inputs()[0].shape[1:])
    if input_shape != split.input_shape:
        raise InputError(
            f"image_size={list(split.input_shape[1:])} differs from the "
            f"{list(input_shape[1:])} that the model's ONNX file takes: "
            "omit image_size to score that file"
        )
    return session
