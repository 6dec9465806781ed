"""The first step of an extension: inherit a finished job's models and search state."""

import shutil
from pathlib import Path

from netlathe.cache import compute_cache_key
from netlathe.data.pinned_splits import read_pinned_splits
from netlathe.errors import InputError
from netlathe.export.bundle import read_bundle
from netlathe.output.layout import REPORT_JSON, SEARCH_STATE_JSON
from netlathe.pipeline.evaluation import evaluate_model, time_models
from netlathe.pipeline.inputs.dataset_loading import open_dataset
from netlathe.pipeline.inputs.loading import check_goal_labels
from netlathe.pipeline.runtime import JobData, StepRuntime
from netlathe.pipeline.sample_sizes import (
    choose_sample_images,
    measure_seconds_per_image,
    scale_sample,
)
from netlathe.pipeline.step_types import PARENT_INPUT, PrepareResult, Step
from netlathe.report import ModelReport, Report
from netlathe.search.state import BASELINE, SearchState, Trial
from netlathe.spec import Goal, JobSpec
from netlathe.training.invariance import select_augmentations

_HISTORY_FIELDS = ("operations", "plan", "recipe", "training_seconds", "stock")


def prepare_extension(spec: JobSpec, step: Step, runtime: StepRuntime) -> PrepareResult:
    """Decode the dataset into the parent's splits, and copy and measure the parent's models.

    No test figure is carried over, so that none can influence a selection.
    """
    parent_directory = runtime.artifacts.input_directories[PARENT_INPUT]
    pinned_splits = read_pinned_splits(parent_directory)
    report = Report.model_validate_json((parent_directory / REPORT_JSON).read_bytes())
    check_goal_labels(spec.goal or Goal(), report.labels)
    state = read_search_state(parent_directory, report)
    with open_dataset(spec, runtime, pinned_splits) as loader:
        data_key = loader.decode_images(read_bundle(parent_directory / BASELINE).preprocessing)
    data, info = loader.data, state.baseline_info

    models, test_seconds = {}, {}
    for model in report.models:
        models[model.name], test_seconds[model.name] = _inherit_model(spec, runtime, data, model)
    for name, latency_ms in time_models(spec, runtime, list(models)).items():
        models[name].latency_ms = latency_ms
    for trial in state.trials:
        trial.is_inherited, trial.step_name = True, step.name
        trial.model = models.get(trial.plan.name)
        trial.test_seconds = test_seconds.get(trial.plan.name, 0)

    network = runtime.artifacts.load_network(BASELINE, runtime.device)
    info.seconds_per_image = measure_seconds_per_image(network, data.train)
    if not info.sample_images:  # release 0.1.0 kept no search state
        info.sample_images = choose_sample_images(step.seconds / 3, info.seconds_per_image)
        image_count, augmentation = (
            scale_sample(info.sample_images, 600),
            spec.training.augmentation,
        )
        info.augmentations = list(
            select_augmentations(network, data.dataset, image_count)
            if augmentation == "auto"
            else augmentation
        )
    if info.train_digest != loader.train_digest:  # the cached teacher outputs are for other images
        state.analysis_cache_key = None
    info.train_digest, info.test_seconds = loader.train_digest, test_seconds[BASELINE]
    info.cache_key = compute_cache_key(info.cache_key, data_key, spec.budget.minutes)
    return PrepareResult(
        step=step,
        metric=data.evaluator.metric,
        data=data.report,
        model=models[BASELINE],
        baseline_info=info,
        inherited=state,
    )


def read_search_state(result_directory: Path, report: Report) -> SearchState:
    """Return a finished job's state. One of release 0.1.0 is rebuilt from its report."""
    path = result_directory / SEARCH_STATE_JSON
    if path.exists():
        state = SearchState.model_validate_json(path.read_bytes())
    else:
        trials = [
            Trial(plan=m.plan, base_model=m.stock or "source", status="complete", recipe=m.recipe)
            for m in report.candidates
            if m.plan
        ]
        state = SearchState(trials=trials)
    state.effects = report.effects or None
    return state


def _inherit_model(
    spec: JobSpec, runtime: StepRuntime, data: JobData, model: ModelReport
) -> tuple[ModelReport, float]:
    artifacts = runtime.artifacts
    source = artifacts.input_directories[PARENT_INPUT] / model.name
    if not (source.parent / model.onnx).is_file():
        raise InputError(f"the job to extend has lost {model.onnx}: restore its result directory")
    # Not hard links: another goal rewrites the class thresholds in the ONNX file.
    shutil.copytree(source, artifacts.output_directory / model.name, copy_function=shutil.copyfile)
    network = read_bundle(source).network
    measured, test_seconds = evaluate_model(spec, runtime, data, model.name, network)
    history = {field: getattr(model, field) for field in _HISTORY_FIELDS}
    return measured.model_copy(update=history), test_seconds
