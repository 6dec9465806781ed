"""`plan`: run a sampler for one round, with the refit probes that the allowance has time for."""

from functools import cache

import numpy as np

from netlathe.export.bundle import save_bundle
from netlathe.graph.network import Network
from netlathe.pipeline.artifacts import REFITTED_BUNDLE
from netlathe.pipeline.parent_model import ParentModel
from netlathe.pipeline.runtime import JobData, StepRuntime
from netlathe.pipeline.scheduler import get_remaining_seconds
from netlathe.pipeline.step_types import PlanResult, Step
from netlathe.pipeline.training_options import add_training_options
from netlathe.plan import Edit, Plan
from netlathe.progress import Deadline
from netlathe.report import get_standard_error
from netlathe.search.budget import BudgetPolicy
from netlathe.search.experiment import add_controls_and_stock_models
from netlathe.search.lagrangian_sampler import LagrangianSampler
from netlathe.search.paper_planner import sweep_lambdas
from netlathe.search.samplers import QuantizationSampler, SeparationSampler, UserPlanSampler
from netlathe.search.state import BASELINE, RefitProbe, SearchState, Trial
from netlathe.spec import Cost, JobSpec
from netlathe.surgery.batch_norm import fold_norms

MAX_PROBES_PER_PLAN = 4


def plan_round(spec: JobSpec, state: SearchState, step: Step, runtime: StepRuntime) -> PlanResult:
    """Return the round's trials."""
    runtime.reporter.report_progress("planning")
    if step.sampler == "plans":
        result = PlanResult(
            step=step, trials=UserPlanSampler(spec, state).propose_plans(step.count)
        )
    elif step.sampler == "int8":
        trials = QuantizationSampler(spec, state).propose_plans(step.count)
        result = PlanResult(step=step, trials=trials)
    else:
        result = _RoundPlanner(spec, state, step, runtime).plan_candidates()
    for trial in result.trials:
        trial.base_model = trial.plan.stock or state.get_model(trial.plan.parent).stock or "source"
    return result


class _RoundPlanner:
    """Gives a sampler the allocation paths and probe results that it asks for."""

    def __init__(self, spec: JobSpec, state: SearchState, step: Step, runtime: StepRuntime) -> None:
        self._spec, self._state, self._step, self._runtime = spec, state, step, runtime
        self._data, self._result = JobData(runtime, spec.metric), PlanResult(step=step)
        self._refitted: dict[tuple[str, tuple[Edit, ...]], Network] = {}
        self._get_parent, self._predict_parent = (
            cache(self._load_parent),
            cache(self._predict_validation),
        )

    def plan_candidates(self) -> PlanResult:
        spec, state = self._spec, self._state
        trials = self._run_search() if self._step.sampler == "search" else self._sweep_separation()
        for trial in trials:
            parent = self._get_parent(trial.plan.parent)
            trial.plan = add_training_options(spec, state, trial.plan, parent.folded_network)
            if self._step.sampler == "search":
                trial.plan = self._save_refit(trial.plan, parent)
        if not state.rounds:
            by_name = {trial.plan.name: trial for trial in trials}
            plans = add_controls_and_stock_models([trial.plan for trial in trials], spec)
            trials = [by_name.get(plan.name, Trial(plan=plan)) for plan in plans]
            for trial, plan in zip(trials, plans, strict=True):
                trial.plan = plan
        self._result.trials = trials
        return self._result

    def _run_search(self) -> list[Trial]:
        spec, state, count = self._spec, self._state, self._step.count
        policy = BudgetPolicy(spec, state, get_remaining_seconds(spec, state))
        sampler = LagrangianSampler(
            policy, cache(lambda n, cost: self._get_parent(n).get_paths(cost))
        )
        probe_seconds = 0.0
        for index in range(MAX_PROBES_PER_PLAN * count):
            # A candidate needs its refit in any case, so one probe for each costs next to nothing.
            if index >= count and self._runtime.deadline.remaining_seconds < probe_seconds:
                break
            if not (unprobed := sampler.list_probes(count)):
                break
            timer = Deadline(0)
            self._result.probes.append(self._run_probe(unprobed[0], sampler.cost))
            sampler.record_result(self._result.probes[-1])
            probe_seconds = timer.elapsed_seconds
        return sampler.propose_plans(count)

    def _sweep_separation(self) -> list[Trial]:
        spec, analysis = self._spec, self._state.analysis
        assert analysis is not None
        network = fold_norms(self._runtime.artifacts.load_network(BASELINE, self._runtime.device))[
            0
        ]
        count = self._step.count + len(self._state.trials)
        fenced = network.match_layers(spec.fence)
        reasons = sweep_lambdas(network, analysis.separation, spec.operations, count, fenced)
        if not reasons and {"stretch", "split"}.intersection(spec.operations):
            largest = max((s.xi * max(s.p, s.q) for s in analysis.separation), default=0)
            self._runtime.reporter.add_note(
                f"The paper's rule changes nothing here: the largest of xi p and xi q is "
                f"{largest:.3f}, and no layer between the first and the last both reaches lambda "
                "and can change."
            )
        return SeparationSampler(spec, self._state, reasons).propose_plans(self._step.count)

    def _load_parent(self, name: str) -> ParentModel:
        model, sample_images = self._state.get_model(name), self._state.sample_images.get(name)
        parent = ParentModel(self._spec, self._runtime, self._data, model, sample_images)
        self._result.sample_images[name] = parent.sample_images
        return parent

    def _predict_validation(self, name: str) -> np.ndarray:
        parent = self._get_parent(name)
        return self._data.predict_validation(parent.folded_network, parent.sample_images)

    def _run_probe(self, trial: Trial, cost: Cost) -> RefitProbe:
        self._runtime.reporter.report_progress("probing refits")
        plan, evaluator = trial.plan, self._data.evaluator
        parent = self._get_parent(plan.parent)
        network = parent.make_child(plan.edits, self._spec.seed)
        self._refitted[plan.parent, plan.edits] = network
        reference = self._predict_parent(plan.parent)
        predictions = self._data.predict_validation(network, parent.sample_images)
        return RefitProbe(
            parent=plan.parent,
            edits=plan.edits,
            cost=cost,
            cost_fraction=trial.cost_fraction or 1,
            drop=evaluator.compute_score(reference) - evaluator.compute_score(predictions),
            standard_error=get_standard_error(evaluator.compute_interval(predictions, reference)),
        )

    def _save_refit(self, plan: Plan, parent: ParentModel) -> Plan:
        """Save the plan's network if a probe has refitted it, and record the sample size."""
        network = self._refitted.get((plan.parent, plan.edits))
        if network and not plan.recipe.from_scratch:
            directory = self._runtime.artifacts.output_directory / REFITTED_BUNDLE.format(plan.name)
            save_bundle(self._data.make_bundle(network), directory)
        recipe = plan.recipe.model_copy(update={"sample_images": parent.sample_images})
        return plan.model_copy(update={"recipe": recipe})
