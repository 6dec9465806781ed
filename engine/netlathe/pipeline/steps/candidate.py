"""`candidate`: apply a plan to its parent, and train the result."""

import torch

from netlathe.export.bundle import save_bundle
from netlathe.graph.network import Network
from netlathe.pipeline.artifacts import REFITTED_BUNDLE, TRAINED_BUNDLE
from netlathe.pipeline.calibration import calibrate_network
from netlathe.pipeline.parent_model import ParentModel
from netlathe.pipeline.runtime import JobData, StepRuntime
from netlathe.pipeline.sample_sizes import count_head_images
from netlathe.pipeline.step_types import CandidateResult, Step
from netlathe.pipeline.stock import load_stock_network
from netlathe.plan import MAX_SAMPLE_IMAGES, Plan
from netlathe.progress import Deadline
from netlathe.search.state import SearchState
from netlathe.spec import JobSpec
from netlathe.training.baseline import attach_fitted_head
from netlathe.training.loop import TrainingRun, train_network


def train_candidate(
    spec: JobSpec, state: SearchState, step: Step, runtime: StepRuntime
) -> CandidateResult:
    """Write the trained and calibrated network as a bundle."""
    plan, data, info = step.plan, JobData(runtime, spec.metric), state.baseline_info
    assert plan is not None
    default_sample = MAX_SAMPLE_IMAGES if plan.recipe.has_fixed_length else info.sample_images
    sample_images = plan.recipe.sample_images or default_sample
    seed = spec.seed if plan.recipe.seed is None else plan.recipe.seed
    torch.manual_seed(seed)
    network = _make_network(spec, state, runtime, data, plan, sample_images, seed)

    refitted, timer = network.copy(), Deadline(runtime.deadline.remaining_seconds)
    distill = plan.recipe.uses_distillation and not plan.stock
    batches = data.make_batches(info.augmentations, distill, plan.recipe.views)
    run = TrainingRun(plan.name, timer.seconds, spec.training.max_epochs, seed)
    recipe = train_network(network, batches, plan.recipe, run, runtime.reporter)
    training_seconds = timer.elapsed_seconds + runtime.reporter.resumed_seconds
    views = batches.view_count if distill else None
    recipe = recipe.model_copy(update={"views": views, "sample_images": sample_images})

    runtime.reporter.report_progress(f"scoring {plan.name}")
    if not plan.recipe.has_fixed_length:
        scores = data.compare_networks({"trained": network, "refitted": refitted}, sample_images)
        if scores["refitted"] > scores["trained"]:
            network, recipe = refitted, recipe.model_copy(update={"stages": (), "epochs": 0})
    bundle = data.make_bundle(calibrate_network(data, network, sample_images))
    save_bundle(bundle, runtime.artifacts.output_directory / TRAINED_BUNDLE.format(plan.name))
    return CandidateResult(step=step, recipe=recipe, training_seconds=training_seconds)


def _make_network(
    spec: JobSpec,
    state: SearchState,
    runtime: StepRuntime,
    data: JobData,
    plan: Plan,
    sample_images: int,
    seed: int,
) -> Network:
    if plan.stock:
        indices = data.train.sample_balanced_indices(
            count_head_images(sample_images, data.train.class_count), 0
        )
        return attach_fitted_head(
            load_stock_network(plan.stock, runtime, data), data.train, indices
        )
    if runtime.artifacts.find_path(REFITTED_BUNDLE.format(plan.name)):
        return runtime.artifacts.load_network(REFITTED_BUNDLE.format(plan.name), runtime.device)
    runtime.reporter.report_progress(f"refitting {plan.name}")
    recipe = plan.recipe
    parent = ParentModel(spec, runtime, data, state.get_model(plan.parent), sample_images)
    network = parent.make_child(plan.edits, seed, recipe.refit and not recipe.from_scratch)
    if recipe.from_scratch:
        for layer in network.layers_by_name.values():
            if reset_parameters := getattr(layer, "reset_parameters", None):
                reset_parameters()
    return network
