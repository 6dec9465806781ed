"""`options`: try each training option that is left at `auto` against a control."""

from collections.abc import Sequence

import numpy as np

from netlathe.errors import CandidateError
from netlathe.graph.network import Network
from netlathe.pipeline.parent_model import ParentModel
from netlathe.pipeline.runtime import JobData, StepRuntime
from netlathe.pipeline.sample_sizes import measure_seconds_per_image
from netlathe.pipeline.step_types import OptionsResult, Step
from netlathe.pipeline.training_options import (
    AUTO_DISTURB_RATE,
    make_separation_edits,
    make_volterra_edits,
)
from netlathe.plan import MIN_SAMPLE_IMAGES, Edit, Recipe
from netlathe.progress import Deadline
from netlathe.report import Effect, Option
from netlathe.search.state import SearchState
from netlathe.spec import JobSpec
from netlathe.surgery.apply import apply_edits
from netlathe.training.loop import TrainingRun, train_network

MIN_TRIAL_IMAGES = 2000  # a shorter run could show no effect


def try_options(
    spec: JobSpec, state: SearchState, step: Step, runtime: StepRuntime
) -> OptionsResult:
    """Train the cheapest model briefly with each option. Only a significant gain keeps one."""
    data, reporter, result = (
        JobData(runtime, spec.metric),
        runtime.reporter,
        OptionsResult(step=step),
    )
    model = min((m for m in state.models if not m.stock), key=lambda model: model.macs)
    student = ParentModel(spec, runtime, data, model, 4 * MIN_SAMPLE_IMAGES)
    variants = _list_variants(spec, state, student.folded_network)
    seconds = step.seconds / (len(variants) + 1)
    if not variants:
        return result
    # A training step costs about three forward passes.
    if seconds < MIN_TRIAL_IMAGES * 3 * measure_seconds_per_image(student.network, data.train):
        names = " or ".join(variants)
        reporter.add_note(f"The budget left no time to try {names}, so none is used.")
        return result
    batches, recipe = data.make_batches(state.baseline_info.augmentations, distill=True), Recipe()

    def run_trial(name: str, edits: Sequence[Edit], disturb_rate: float) -> np.ndarray:
        nonlocal recipe  # the clock sets the first run's steps, and the others take the same
        network, timer = apply_edits(student.statistics, edits, {}), Deadline(0)
        run = TrainingRun(
            f"a trial of {name}", seconds, spec.training.max_epochs, spec.seed, is_trial=True
        )
        recipe = recipe.model_copy(update={"disturb_label": disturb_rate})
        recipe = train_network(network, batches, recipe, run, reporter)
        result.training_seconds += timer.elapsed_seconds
        reporter.report_progress("scoring a trial")
        return data.predict_validation(network)

    try:
        predictions = {option: run_trial(option, *variant) for option, variant in variants.items()}
        control = run_trial("the control", (), 0.0)
    except CandidateError as error:
        reporter.add_note(f"A trial of {' and '.join(variants)} failed, so none is used: {error}.")
        return result
    for option, treated in predictions.items():
        change = data.evaluator.compute_score(treated) - data.evaluator.compute_score(control)
        interval = data.evaluator.compute_interval(treated, control)
        effect = Effect(option=option, change=change, interval=interval, kept=interval[0] > 0)
        result.effects.append(effect)
    return result


def _list_variants(
    spec: JobSpec, state: SearchState, network: Network
) -> dict[Option, tuple[Sequence[Edit], float]]:
    """Return each option's edits and DisturbLabel rate, the slowest to train first."""
    training, fenced = spec.training, network.match_layers(spec.fence)
    variants: dict[Option, tuple[Sequence[Edit], float]] = {}
    volterra_edits = [edit for edit in make_volterra_edits(network) if edit.layer not in fenced]
    if volterra_edits and training.volterra == "auto" and "volterra" in spec.operations:
        variants["volterra"] = (volterra_edits, 0.0)
    tries_paper = training.stretch_split == "auto" and spec.strategy == "search"
    if tries_paper and (paper_edits := make_separation_edits(spec, state, network)):
        variants["stretch_split"] = (paper_edits, 0.0)
    if training.disturb_label == "auto":
        variants["disturb_label"] = ((), AUTO_DISTURB_RATE)
    return variants
