"""The `search` strategy: the allocation along the Lagrangian path that promises the most."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from netlathe.plan import Plan, Recipe
from netlathe.search.acquisition import Acquisition, Action, choose_search_cost
from netlathe.search.allocation import Allocation
from netlathe.search.budget import BudgetPolicy
from netlathe.search.samplers import Sampler
from netlathe.search.state import BASELINE, RefitProbe, Trial
from netlathe.spec import Cost, Goal

# Allocations count as equally cheap if their costs are within this factor.
COST_TOLERANCE = 1.15
COLLAPSE_FRACTION = 0.55  # of its parent's score: training does not repair a refit that loses more
FIRST_PROBE_FRACTION = 0.2
MIN_EXPECTED_IMPROVEMENT = 0.001

# Returns a parent's allocations at each working resolution, each from the most to the least costly.
PathFunction = Callable[[str, Cost], Sequence[Sequence[Allocation]]]


class LagrangianSampler(Sampler):
    """Takes the action with the highest expected improvement, and finds edits of that cost."""

    def __init__(self, policy: BudgetPolicy, get_paths: PathFunction) -> None:
        super().__init__(policy.spec, policy.state)
        self._policy, self._get_paths = policy, get_paths
        self._goal = policy.spec.goal or Goal()
        self._parents = [
            model
            for model in self.state.models
            if not (model.stock or (model.plan and model.plan.quantizes))
        ]
        self.cost = choose_search_cost(self._parents, self._goal)
        self._traced_parents: set[str] = set()  # tracing a path takes seconds, so it is done lazily
        self._untraced_max_step = math.inf

    def propose_plans(self, count: int) -> list[Trial]:
        if len(self._traced_parents) >= count:  # the time for probes is over, so trace no more
            self._untraced_max_step = 1.0
        return self._propose_trials(count, prefer_unprobed=False)

    def list_probes(self, count: int) -> list[Trial]:
        if not (self.state.probes or self.state.trials or self._goal.caps or self._goal.maximize):
            # A mild cut loses too little to measure, and would leave the curve unknown.
            for path in filter(None, self._get_paths(BASELINE, self.cost)):
                allocation = min(path, key=lambda a: abs(a.cost_fraction - FIRST_PROBE_FRACTION))
                plan = Plan(name="probe", edits=allocation.edits)
                return [Trial(plan=plan, cost_fraction=allocation.cost_fraction)]
        return [
            trial
            for trial in self._propose_trials(count, prefer_unprobed=True)
            if trial.plan.edits and not self._find_probe(trial.plan.parent, trial.plan.edits)
        ]

    def _propose_trials(self, count: int, prefer_unprobed: bool) -> list[Trial]:
        policy, trials = self._policy, list[Trial]()
        round_count = math.ceil(max(policy.count_future_candidates(), 1) / count)
        acquisition = Acquisition(
            self.state, self._goal, self.cost, policy.get_training_seconds(), round_count
        )
        while len(trials) < count and (action := self._choose_action(acquisition, trials)):
            allocation = Allocation((), 1.0)
            if action.cost_fraction < 1:
                paths = self._list_untried_paths(action.parent, trials)
                allocation = self._choose_allocation(acquisition, action, paths, prefer_unprobed)
            trials.append(self._make_trial(acquisition, action.parent, allocation, len(trials)))
            acquisition.add_pending(action.parent, allocation.cost_fraction)
        return trials

    def _choose_action(self, acquisition: Acquisition, pending: list[Trial]) -> Action | None:
        """Return None if nothing is left to try, or worth trying."""
        max_steps = {model.name: self._get_max_step(model.name, pending) for model in self._parents}
        trained_further = {
            t.plan.parent for t in [*self.state.trials, *pending] if not t.plan.edits
        }
        for action in acquisition.rank_actions(max_steps):
            is_required = self.spec.budget.candidates or not (self.state.training_trials or pending)
            if action.expected_improvement < MIN_EXPECTED_IMPROVEMENT and not is_required:
                return None
            if action.cost_fraction < 1 and action.parent not in self._traced_parents:
                self._traced_parents.add(action.parent)
                return self._choose_action(acquisition, pending)
            if action.cost_fraction < 1 or action.parent not in trained_further:
                return action
        return None

    def _get_max_step(self, parent: str, pending: list[Trial]) -> float:
        if parent not in self._traced_parents:
            return self._untraced_max_step
        costs = [
            a.cost_fraction for path in self._list_untried_paths(parent, pending) for a in path
        ]
        # Near a path's end, the last few percent of cost take all that is left of the network.
        return 1 / min(min(costs) * COST_TOLERANCE, max(costs)) if costs else 1.0

    def _list_untried_paths(self, parent: str, pending: list[Trial]) -> list[list[Allocation]]:
        trials = [*self.state.trials, *pending]
        tried_costs = {trial.cost_fraction for trial in trials if trial.plan.parent == parent}
        # A cap has to be met, whatever it loses.
        max_drop = COLLAPSE_FRACTION * self.state.get_model(parent).val_score
        max_drop = math.inf if self._goal.caps else max_drop
        paths = []
        for path in self._get_paths(parent, self.cost):
            probes = filter(None, (self._find_probe(parent, a.edits) for a in path))
            collapse_cost = max((p.cost_fraction for p in probes if p.drop > max_drop), default=0)
            min_cost = collapse_cost ** (2 / 3)  # its neighbors would collapse too
            paths.append(
                [
                    a
                    for a in path
                    if a.cost_fraction > min_cost and a.cost_fraction not in tried_costs
                ]
            )
        return [path for path in paths if path]

    def _choose_allocation(
        self,
        acquisition: Acquisition,
        action: Action,
        paths: list[list[Allocation]],
        prefer_unprobed: bool,
    ) -> Allocation:
        """Return the allocation of about the action's cost that does best after the refit."""
        parent, target = action.parent, action.cost_fraction

        def get_distance(allocation: Allocation) -> float:
            return abs(math.log(allocation.cost_fraction / target))

        def get_excess_drop(allocation: Allocation) -> float:
            probe = self._find_probe(parent, allocation.edits)
            if probe is None:
                return -math.inf if prefer_unprobed else math.inf
            return probe.drop - acquisition.predict_refit_drop(parent, allocation.cost_fraction)

        if self._goal.caps:  # a costlier allocation could miss a cap
            paths = [[a for a in path if a.cost_fraction <= target] or path for path in paths]
        # A probed allocation near the target saves a refit, above all once probing is over.
        tolerance = COST_TOLERANCE ** (1 if prefer_unprobed else 3)
        options = []
        for path in paths:
            nearby = (
                a
                for a in path
                if 1 / tolerance <= a.cost_fraction / target <= COST_TOLERANCE * tolerance
            )
            probed = [a for a in nearby if self._find_probe(parent, a.edits)]
            options.append(min(probed or path, key=get_distance))
        max_distance = min(map(get_distance, options)) + math.log(COST_TOLERANCE * tolerance)
        return min((a for a in options if get_distance(a) <= max_distance), key=get_excess_drop)

    def _find_probe(self, parent: str, edits: Sequence[object]) -> RefitProbe | None:
        return next((p for p in self.state.probes if (p.parent, p.edits) == (parent, edits)), None)

    def _make_trial(
        self, acquisition: Acquisition, parent: str, allocation: Allocation, offset: int
    ) -> Trial:
        baseline = self.state.get_model(BASELINE)
        drops = np.minimum(acquisition.predict_trained(parent, allocation.cost_fraction).drop, 1)
        lower, median, upper = np.percentile(drops, [16, 50, 84]).tolist()
        # Distillation would hold back more training of the baseline, and then its better children.
        model = self.state.get_model(parent)
        trains_on_labels = not allocation.edits
        if model.recipe and parent != BASELINE:
            trains_on_labels = not model.recipe.distil and model.val_score > baseline.val_score
        change = f"at {allocation.cost_fraction:.0%} of its {self.cost}"
        plan = Plan(
            name=self.make_candidate_name(offset),
            parent=parent,
            edits=allocation.edits,
            recipe=Recipe(distil=not trains_on_labels),
            reason=f"From {parent}, {change if allocation.edits else 'with more training'}.",
        )
        return Trial(
            plan=plan,
            cost_fraction=allocation.cost_fraction,
            predicted_score=min(max(baseline.val_score - median, 0), 1),
            predicted_score_std=(upper - lower) / 2,
            predicted_latency_ms=model.latency_ms * allocation.cost_fraction,
        )
