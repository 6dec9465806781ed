"""`prepare`: validate and decode the dataset, and make the baseline."""

import numpy as np

from netlathe.cache import compute_cache_key
from netlathe.data.split_checks import check_splits_support_metric
from netlathe.graph.network import Network
from netlathe.importers.sources import compute_network_digest
from netlathe.latency.meters import create_latency_meter, measure_target_metrics
from netlathe.pipeline.artifacts import BASELINE_PREDICTIONS, DATASET
from netlathe.pipeline.baseline_checks import check_budget, check_holdout, check_learned
from netlathe.pipeline.calibration import calibrate_network
from netlathe.pipeline.evaluation import evaluate_model, export_network
from netlathe.pipeline.extension import prepare_extension
from netlathe.pipeline.inputs.loading import JobInputs, load_inputs
from netlathe.pipeline.runtime import JobData, StepRuntime
from netlathe.pipeline.sample_sizes import (
    choose_sample_images,
    count_head_images,
    measure_seconds_per_image,
    scale_sample,
)
from netlathe.pipeline.step_types import PARENT_INPUT, PrepareResult, Step
from netlathe.pipeline.stock import load_stock_network
from netlathe.plan import MAX_SAMPLE_IMAGES, Recipe
from netlathe.progress import Deadline
from netlathe.search.state import BASELINE, BaselineInfo, SearchState
from netlathe.spec import Goal, JobSpec
from netlathe.surgery.batch_norm import add_missing_norms
from netlathe.training.baseline import InitialBaseline, initialize_baseline, sample_norm_batches
from netlathe.training.invariance import select_augmentations
from netlathe.training.loop import TrainingRun, train_network

CACHED_RESULT = "prepare.json"
EXPORT_SECONDS_PER_NODE = 0.025


def prepare_job(
    spec: JobSpec, state: SearchState, step: Step, runtime: StepRuntime
) -> PrepareResult:
    """Write the decoded dataset and the baseline's files, reusing an earlier job's if it can."""
    create_latency_meter(spec.target)  # refuses a target that this machine cannot time
    if PARENT_INPUT in step.needs:
        return prepare_extension(spec, step, runtime)
    inputs, reporter = load_inputs(spec, runtime), runtime.reporter
    check_splits_support_metric(inputs.data.report)
    for reference in (*spec.compare_with, *(plan.stock for plan in spec.plans if plan.stock)):
        load_stock_network(reference, runtime, inputs.data)  # refuses a wrong name early

    key, directory = _make_cache_key(spec, runtime, inputs), runtime.artifacts.output_directory
    if runtime.cache.fetch_entry(key, directory):
        reporter.log_message("Reused the baseline of an earlier job.")
        result = PrepareResult.model_validate_json((directory / CACHED_RESULT).read_bytes())
        result.step, result.data, result.training_seconds = step, inputs.data.report, 0
        reporter.notes += result.notes
    else:
        result = _make_baseline(spec, step, runtime, inputs)
        result.baseline_info.cache_key, result.notes = key, reporter.notes
        (directory / CACHED_RESULT).write_text(result.model_dump_json(), encoding="utf-8")
        runtime.cache.store_entry(key, directory, exclude=DATASET)
    [figures] = measure_target_metrics([directory / result.model.onnx], spec.target, 20, 0.5)
    result.model = result.model.model_copy(update=figures)
    return result


def _make_cache_key(spec: JobSpec, runtime: StepRuntime, inputs: JobInputs) -> str:
    training_fields = {"max_epochs", "baseline", "augmentation", "sample_images"}
    settings = (
        inputs.labels,
        spec.metric,
        spec.fence,
        (spec.goal or Goal()).model_dump(include={"min_recall", "min_precision"}),
        spec.assume_no_train_overlap,  # only a job that sets it reuses a baseline that needs it
        spec.budget.minutes,
        runtime.device.type,
        spec.training.model_dump(mode="json", include=training_fields),
    )
    return compute_cache_key(
        "baseline", inputs.data_key, compute_network_digest(inputs.network), settings
    )


def _make_baseline(
    spec: JobSpec, step: Step, runtime: StepRuntime, inputs: JobInputs
) -> PrepareResult:
    data, reporter, training = inputs.data, runtime.reporter, spec.training
    network = add_missing_norms(inputs.network, sample_norm_batches(data.train))
    info = BaselineInfo(
        train_digest=inputs.train_digest,
        seconds_per_image=measure_seconds_per_image(network, data.train),
        export_seconds=0.5 + EXPORT_SECONDS_PER_NODE * len(network.nodes),
    )
    check_budget(spec, data, info, runtime.deadline.elapsed_seconds)
    info.sample_images = training.sample_images or MAX_SAMPLE_IMAGES
    if not (training.sample_images or training.baseline.has_fixed_length):
        info.sample_images = choose_sample_images(step.seconds / 3, info.seconds_per_image)

    reporter.report_progress("fitting a head")
    head_images = count_head_images(info.sample_images, data.train.class_count)
    start = initialize_baseline(network, inputs.labels, data.dataset, head_images, reporter)
    check_holdout(spec, data, start.was_trained_on_dataset)
    if training.augmentation == "auto":
        reporter.report_progress("choosing augmentation")
        image_count = scale_sample(info.sample_images, 600)
        info.augmentations = select_augmentations(start.network, data.dataset, image_count)
        names = ", ".join(info.augmentations) or "none"
        reporter.log_message(f"Augmentation that keeps these labels: {names}.")
    else:
        info.augmentations = list(training.augmentation)

    network, recipe, training_seconds = start.network, None, 0.0
    if not start.is_trained:
        timer = Deadline(0)
        recipe = _train_baseline(spec, runtime, data, network, info)
        training_seconds = timer.elapsed_seconds + reporter.resumed_seconds
        network = _select_baseline(runtime, data, start, info)
    network, timer = calibrate_network(data, network, info.sample_images), Deadline(0)
    export_network(runtime, data, BASELINE, network)
    model, info.test_seconds = evaluate_model(spec, runtime, data, BASELINE, network)
    info.export_seconds = timer.elapsed_seconds
    if recipe:
        predictions = np.load(runtime.artifacts.get_path(BASELINE_PREDICTIONS))
        seconds = training_seconds, runtime.deadline.elapsed_seconds
        check_learned(spec, data, predictions, recipe, info.seconds_per_image, *seconds)
    return PrepareResult(
        step=step,
        metric=data.evaluator.metric,
        data=data.report,
        model=model.model_copy(update={"recipe": recipe}),
        baseline_info=info,
        training_seconds=training_seconds,
    )


def _train_baseline(
    spec: JobSpec, runtime: StepRuntime, data: JobData, network: Network, info: BaselineInfo
) -> Recipe:
    deadline = runtime.deadline
    final_seconds = info.export_seconds + info.seconds_per_image * len(data.val)
    seconds = max(deadline.remaining_seconds - final_seconds, deadline.seconds / 2)
    max_epochs = min(spec.training.max_epochs, data.task.max_baseline_epochs)
    run, batches = (
        TrainingRun(BASELINE, seconds, max_epochs, spec.seed),
        data.make_batches(info.augmentations),
    )
    return train_network(network, batches, spec.training.baseline, run, runtime.reporter)


def _select_baseline(
    runtime: StepRuntime, data: JobData, start: InitialBaseline, info: BaselineInfo
) -> Network:
    """Return the fine-tuned network, unless one of its references scores more on validation."""
    if not start.references:
        return start.network
    runtime.reporter.report_progress("scoring the baseline")
    networks = {BASELINE: start.network, **start.references}
    scores = data.compare_networks(networks, info.sample_images)
    best_name = max(scores, key=scores.__getitem__)
    info.fine_tuning_gain = scores[BASELINE] - max(scores[name] for name in start.references)
    if best_name != BASELINE:
        runtime.reporter.add_note(
            f"The baseline is {best_name}, which scores {scores[best_name]:.1%} on validation: "
            f"fine-tuning reached only {scores[BASELINE]:.1%}."
        )
    return networks[best_name]
