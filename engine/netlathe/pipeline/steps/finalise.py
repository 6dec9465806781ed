"""`finalise`: read the test split once, time all models together, and write the result."""

import shutil
from pathlib import Path

import numpy as np

from netlathe.cache import hardlink_tree
from netlathe.latency.meters import create_latency_meter
from netlathe.output.layout import REPORT_JSON, SEARCH_STATE_JSON, SPLITS_CSV
from netlathe.pipeline.artifacts import BASELINE_PREDICTIONS, DATASET
from netlathe.pipeline.evaluation import predict_split, time_models
from netlathe.pipeline.examples import draw_examples
from netlathe.pipeline.runtime import JobData, StepRuntime
from netlathe.pipeline.step_types import FinalResult, Step
from netlathe.report import Mistake, ModelReport, Report
from netlathe.search.experiment import compute_spreads
from netlathe.search.frontier import is_on_frontier
from netlathe.search.goal_status import build_verdict_fields
from netlathe.search.state import BASELINE, SearchState
from netlathe.spec import Goal, JobSpec
from netlathe.version import __version__

MAX_MISTAKES = 12


def finalize_job(
    spec: JobSpec, state: SearchState, step: Step, runtime: StepRuntime
) -> FinalResult:
    """Write every model's files, the splits, the search state and the report."""
    artifacts, data = runtime.artifacts, JobData(runtime, spec.metric)
    directory, labels = artifacts.output_directory, data.report.labels
    for model in state.models:
        hardlink_tree(artifacts.get_path(model.name), directory / model.name)
    shutil.copyfile(artifacts.get_path(DATASET) / SPLITS_CSV, directory / SPLITS_CSV)
    (directory / SEARCH_STATE_JSON).write_text(state.model_dump_json(), encoding="utf-8")

    test = data.dataset.get_split("test")
    predictions = {
        model.name: predict_split(directory / model.onnx, test, runtime.reporter)
        for model in state.models
    }
    latencies = time_models(spec, runtime, list(predictions), is_final=True)
    models = [_add_test_figures(model, predictions, data, directory) for model in state.models]
    for model in models:
        model.latency_ms = latencies[model.name]
    for model in models:
        model.on_frontier = is_on_frontier(model, models)

    assert state.analysis is not None
    report = Report(
        netlathe_version=__version__,
        spec=spec,
        metric=data.evaluator.metric,
        labels=labels,
        **build_verdict_fields(models, spec.goal or Goal(), labels),
        unpredicted_classes=_find_unpredicted_classes(
            data, artifacts.get_path(BASELINE_PREDICTIONS)
        ),
        baseline=models[0],
        candidates=models[1:],
        hardware=create_latency_meter(spec.target).hardware,
        seconds=state.seconds + runtime.deadline.elapsed_seconds,
        data=data.report,
        analysis=state.analysis,
        teacher_views=state.teacher_views,
        sample_images=state.baseline_info.sample_images,
        effects=state.effects or [],
        spreads=compute_spreads(models),
        notes=state.notes,
    )
    (directory / REPORT_JSON).write_text(report.model_dump_json(indent=1), encoding="utf-8")
    return FinalResult(step=step)


def _add_test_figures(
    model: ModelReport, all_predictions: dict[str, np.ndarray], data: JobData, directory: Path
) -> ModelReport:
    predictions, reference = all_predictions[model.name], all_predictions[BASELINE]
    evaluator, task, test = data.evaluator, data.task, data.dataset.get_split("test")
    detail = evaluator.compute_class_metrics(predictions, test.class_count)
    detail.mistakes = [
        Mistake(image=test.save_thumbnail(row, directory), label=label, predicted=predicted)
        for row, label, predicted in task.find_regressions(predictions, reference, MAX_MISTAKES)
    ]
    if task.has_drawable_annotations:
        detail.examples = draw_examples(directory / model.onnx, test, directory)
    figures = {"test_score": evaluator.compute_score(predictions), "test_detail": detail}
    if model.name != BASELINE:
        figures["test_interval"] = evaluator.compute_interval(predictions, reference)
    return model.model_copy(update=figures | task.compute_extra_metrics(predictions))


def _find_unpredicted_classes(data: JobData, predictions_path: Path) -> list[str]:
    """Return the classes that validation contains and the baseline never predicts there."""
    labels = data.report.labels
    detail = data.evaluator.compute_class_metrics(np.load(predictions_path), len(labels))
    return [
        label
        for label, recall, precision in zip(labels, detail.recall, detail.precision, strict=True)
        if recall is not None and precision is None
    ]
