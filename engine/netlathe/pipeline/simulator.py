"""Run the real scheduler, budget policy and sampler against a synthetic model, with no training.

The synthetic scores follow another law than the score model's, so that a policy cannot pass by
assuming it: recovery is a power law, and the parent's shortfall carries over only in part.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from netlathe.pipeline.scheduler import get_remaining_seconds, schedule_next_steps
from netlathe.pipeline.step_types import (
    STEP_RESULT_ADAPTER,
    Step,
)
from netlathe.plan import Narrow, Plan, Recipe
from netlathe.report import Z_95, DataReport, ModelReport
from netlathe.search.allocation import Allocation
from netlathe.search.budget import BudgetPolicy
from netlathe.search.lagrangian_sampler import LagrangianSampler
from netlathe.search.state import BASELINE, BaselineInfo, RefitProbe, SearchState, Trial
from netlathe.spec import Cost, JobSpec


@dataclass(frozen=True)
class Scenario:
    """A synthetic model, dataset and machine."""

    knee: float = 6.0  # the speed-up at which a fully trained model loses 3 points
    exponent: float = 1.5
    standard_error: float = 0.01  # of a paired validation difference
    images_per_second: float = 200.0  # in training, for the baseline
    planning_seconds: float = 8.0  # for a round from the baseline
    export_seconds: float = 4.0
    max_speedup: float = 300.0


@dataclass
class Simulation:
    """One job. `true_drops` has each model's drop on unlimited new images."""

    spec: JobSpec
    scenario: Scenario
    seed: int = 0
    state: SearchState = field(default_factory=SearchState)
    true_drops: dict[str, float] = field(default_factory=lambda: {BASELINE: 0.0})

    def __post_init__(self) -> None:
        self._random = np.random.default_rng(self.seed)
        self._baseline_error = self._sample_error()

    def run_job(self, slot_count: int = 1) -> "Simulation":
        """Run all steps, and return this simulation."""
        spec, state = self.spec, self.state
        while steps := schedule_next_steps(
            spec, state, get_remaining_seconds(spec, state), slot_count
        ):
            fields = {"step": steps[0], "seconds": steps[0].seconds} | self._run_step(steps[0])
            STEP_RESULT_ADAPTER.validate_python(fields).update_state(state)
        return self

    def get_speedup(self, max_drop: float) -> float:
        """Return the speed-up of the fastest model whose true drop is at most `max_drop`."""
        models = (m for m in self.state.models if self.true_drops[m.name] <= max_drop)
        return max(1 / model.latency_ms for model in models)

    def _run_step(self, step: Step) -> dict[str, object]:
        scenario = self.scenario
        if step.kind == "prepare":
            info = BaselineInfo(
                seconds_per_image=1 / (3 * scenario.images_per_second),
                export_seconds=scenario.export_seconds,
            )
            data = DataReport(labels=[], counts={}, image_size=8)
            model = self._make_report(BASELINE, 1.0)
            fields = {"metric": "top1", "data": data, "model": model, "baseline_info": info}
            return fields | {"training_seconds": 0.75 * step.seconds}
        if step.kind == "plan" and step.sampler == "search":
            return self._plan_round(step)
        if step.plan is None:
            return {"training_seconds": step.seconds}
        trial = self.state.get_trial(step.plan.name)
        cost = self.state.get_model(step.plan.parent).latency_ms * (trial.cost_fraction or 1)
        if step.kind == "candidate":
            images = round(step.seconds * scenario.images_per_second * cost**-0.65)
            self.true_drops[step.plan.name] = self._compute_drop(step.plan.parent, cost, images)
            recipe = Recipe(stages=(images // 2,), batch_size=2)
            return {"recipe": recipe, "training_seconds": step.seconds}
        model = self._make_report(step.plan.name, cost, trial)
        return {"model": model, "seconds": scenario.export_seconds}

    def _plan_round(self, step: Step) -> dict[str, object]:
        policy = BudgetPolicy(self.spec, self.state, get_remaining_seconds(self.spec, self.state))
        sampler, probes = LagrangianSampler(policy, self._get_paths), []
        for _ in range((2 if self.state.rounds else 3) * step.count):
            for trial in sampler.list_probes(step.count)[:1]:
                probes.append(self._run_probe(trial.plan, trial.cost_fraction or 1, sampler.cost))
                sampler.record_result(probes[-1])
        trials = sampler.propose_plans(step.count)
        parent_costs = [self.state.get_model(trial.plan.parent).latency_ms for trial in trials]
        seconds = self.scenario.planning_seconds * (1 + max(parent_costs, default=0)) / 2
        return {"trials": trials, "probes": probes, "seconds": seconds}

    def _run_probe(self, plan: Plan, cost_fraction: float, cost: Cost) -> RefitProbe:
        child_cost = self.state.get_model(plan.parent).latency_ms * cost_fraction
        drop = self._compute_drop(plan.parent, child_cost, 0) - self.true_drops[plan.parent]
        return RefitProbe(
            parent=plan.parent,
            edits=plan.edits,
            cost=cost,
            cost_fraction=cost_fraction,
            drop=drop + self._random.normal(0, self.scenario.standard_error),
            standard_error=self.scenario.standard_error,
        )

    def _get_paths(self, parent: str, cost: Cost) -> list[list[Allocation]]:
        min_fraction = 1 / self.scenario.max_speedup / self.state.get_model(parent).latency_ms
        fractions = [0.93**power for power in range(1, 60) if 0.93**power >= min_fraction]
        edits = [(Narrow(layer="all", channels=round(1e4 * f)),) for f in fractions]
        return [list(map(Allocation, edits, fractions))]

    def _compute_drop(self, parent: str, cost: float, images: int) -> float:
        scenario, parent_cost = self.scenario, self.state.get_model(parent).latency_ms
        floor, parent_floor = (
            0.03 * (c**-scenario.exponent - 1) / (scenario.knee**scenario.exponent - 1)
            for c in (cost, parent_cost)
        )
        damage = 2.5 * (floor - parent_floor) * (parent_cost / cost) ** 0.4
        shortfall = (self.true_drops[parent] - parent_floor + damage) / (1 + images / 400) ** 0.8
        return min(floor + shortfall * self._random.lognormal(0, 0.2), 0.85)

    def _sample_error(self) -> float:
        return float(self._random.normal(0, self.scenario.standard_error / math.sqrt(2)))

    def _make_report(self, name: str, cost: float, trial: Trial | None = None) -> ModelReport:
        error = self._sample_error() - self._baseline_error if trial else 0
        change, margin = error - self.true_drops[name], Z_95 * self.scenario.standard_error
        return ModelReport(
            name=name,
            onnx="",
            params=round(1e7 * cost),
            macs=round(1e9 * cost),
            file_bytes=0,
            latency_ms=cost,
            val_score=0.9 + change,
            val_interval=(change - margin, change + margin) if trial else None,
            plan=trial.plan if trial else None,
            recipe=trial.recipe if trial else None,
            training_seconds=trial.training_seconds if trial else None,
        )
