"""Export a network, and measure it from the ONNX file that users get."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from netlathe.data.decoded_dataset import DatasetSplit
from netlathe.export.onnx_export import write_model
from netlathe.export.runtime import create_session_options, open_session
from netlathe.graph.network import Network
from netlathe.graph.summary import count_macs, count_params, describe_layers
from netlathe.latency.meters import create_latency_meter
from netlathe.latency.onnx_graph import OnnxGraph
from netlathe.model_files import ONNX_FILENAME
from netlathe.pipeline.artifacts import BASELINE_PREDICTIONS
from netlathe.pipeline.calibration import (
    iterate_results,
    read_class_thresholds,
    store_class_thresholds,
)
from netlathe.pipeline.runtime import JobData, StepRuntime
from netlathe.progress import Deadline, ProgressReporter
from netlathe.report import ModelReport
from netlathe.search.state import BASELINE
from netlathe.spec import Goal, JobSpec
from netlathe.tasks import TASKS


def export_network(runtime: StepRuntime, data: JobData, name: str, network: Network) -> None:
    """Write the model's directory, and check its ONNX file against PyTorch on a few images."""
    runtime.reporter.report_progress(f"exporting {name}")
    images = data.train.get_images(data.train.sample_balanced_indices(4, 0))
    write_model(data.make_bundle(network), images, runtime.artifacts.output_directory / name)


def predict_split(onnx_path: Path, split: DatasetSplit, reporter: ProgressReporter) -> np.ndarray:
    """Return the file's predictions on a split, with the class thresholds that it stores."""
    session = open_session(onnx_path, create_session_options(torch.get_num_threads()))
    task, thresholds = TASKS[split.task], read_class_thresholds(session)
    batches: list[np.ndarray] = []
    for results, targets in iterate_results(session, split):
        fraction = len(batches) * split.inference_batch_size / len(split)
        reporter.report_progress(f"scoring {onnx_path.parent.name}", fraction)
        if thresholds:
            results = task.apply_thresholds(results, thresholds)
        batches.append(task.collect_predictions(results, targets).numpy())
    return np.concatenate(batches)


def evaluate_model(
    spec: JobSpec, runtime: StepRuntime, data: JobData, name: str, network: Network
) -> tuple[ModelReport, float]:
    """Return an exported model's figures but its latency, and the seconds of a test pass."""
    goal, artifacts, evaluator = spec.goal or Goal(), runtime.artifacts, data.evaluator
    onnx_path = artifacts.output_directory / name / ONNX_FILENAME
    class_thresholds = store_class_thresholds(data, goal, onnx_path, runtime.reporter)
    timer, interval = Deadline(0), None
    predictions = predict_split(onnx_path, data.val, runtime.reporter)
    detail = evaluator.compute_class_metrics(predictions, data.val.class_count)
    if name == BASELINE:
        np.save(artifacts.output_directory / BASELINE_PREDICTIONS, predictions)
    else:
        interval = evaluator.compute_interval(
            predictions, np.load(artifacts.get_path(BASELINE_PREDICTIONS))
        )
    test_seconds = timer.elapsed_seconds * data.report.images["test"] / len(data.val)
    class_indices = {label: data.report.labels.index(label) for label in goal.constrained_labels}
    model = ModelReport(
        name=name,
        onnx=f"{name}/{ONNX_FILENAME}",
        params=count_params(network),
        macs=count_macs(network),
        file_bytes=onnx_path.stat().st_size,
        peak_activation_bytes=OnnxGraph(onnx_path).compute_peak_activation_bytes(spec.target.batch),
        latency_ms=0,
        val_score=evaluator.compute_score(predictions),
        val_interval=interval,
        val_classes={
            label: (detail.recall[index], detail.precision[index])
            for label, index in class_indices.items()
        },
        class_thresholds=class_thresholds,
        layers=describe_layers(network, network.match_layers(spec.fence)),
    )
    return model, test_seconds


def time_models(
    spec: JobSpec, runtime: StepRuntime, names: Sequence[str], is_final: bool = False
) -> dict[str, float]:
    """Return the latencies of these models in milliseconds, timed interleaved."""
    runtime.reporter.report_progress("timing the models")
    paths = [runtime.artifacts.get_path(name) / ONNX_FILENAME for name in names]
    round_count, seconds = (100, 2.0) if is_final else (20, 0.5)
    latencies = create_latency_meter(spec.target).measure_latencies_ms(paths, round_count, seconds)
    return dict(zip(names, latencies, strict=True))
