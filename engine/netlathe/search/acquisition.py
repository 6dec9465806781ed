"""The expected improvement of the Pareto frontier, for each way to spend the next round.

An action is a parent and a fraction of its cost, where 1 means more training. Children inherit
their parent's training, so an action is valued together with the best chain of cuts that the
remaining rounds could add to it. Imports no torch.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from netlathe.report import ModelReport, get_standard_error
from netlathe.search.frontier import find_class_shortfalls
from netlathe.search.score_model import (
    RELATIVE_DEVIATION,
    CurvePoint,
    ScoreModel,
    count_training_images,
)
from netlathe.search.state import BASELINE, RefitProbe, SearchState
from netlathe.spec import Cost, Goal

SAMPLE_COUNT = 128
FIRST_STEPS = np.geomspace(1, 32, 21)  # the parent's cost over the child's
LATER_STEPS = np.array([1, 1.3, 1.7, 2.3])
# The frontier is valued at the goal's drop, and this far beyond it.
EXTRA_DROPS = (0, 0.02, 0.045)
# Of an action's own gain, beside its chain's. A gain that comes early also informs later rounds.
IMMEDIATE_WEIGHT = 0.5
NEAR_MISS_DROP = 0.01
SCORE_WEIGHT = 10  # under a cap, a point of score is worth a tenth in log cost
CAP_MARGIN = 0.92  # a child's cost is only predicted
THROUGHPUT_EXPONENT = 0.6  # of training speed against the reduction in cost


@dataclass(frozen=True)
class Action:
    """A proposal's parent, and the fraction of the parent's cost that it keeps."""

    parent: str
    cost_fraction: float
    expected_improvement: float  # about the gain in log speed-up


class Acquisition:
    """Ranks actions for a round whose candidates each train for `training_seconds`."""

    def __init__(
        self, state: SearchState, goal: Goal, cost: Cost, training_seconds: float, round_count: int
    ) -> None:
        self._goal, self._cost, self._round_count = goal, cost, round_count
        self._models = {model.name: model for model in state.models}
        probes = _select_informative_probes([p for p in state.probes if p.cost == cost])
        self._baseline_images = training_seconds * _estimate_baseline_throughput(state, cost)
        # Restarting the learning rate loses score, so only a longer run than its first can raise
        # the baseline's.
        is_longer_run = self._baseline_images > count_training_images(state.models[0])
        fine_tuning_gain = state.baseline_info.fine_tuning_gain * is_longer_run
        model = ScoreModel(state.models, cost, probes, fine_tuning_gain)
        random = np.random.default_rng(0)
        self._posterior = model.sample_posterior(SAMPLE_COUNT, random)
        self._deviations = 1 + RELATIVE_DEVIATION * random.normal(size=(round_count, SAMPLE_COUNT))
        # Selection takes a model only if its drop is within the goal by a margin of uncertainty.
        errors = [get_standard_error(m.val_interval) for m in state.models[1:]]
        margin = min(float(np.median(errors or [1])), goal.max_accuracy_drop) / 2
        self._max_drops = goal.max_accuracy_drop + np.array([-margin, *EXTRA_DROPS])
        self._values = np.full((len(self._max_drops) + 1, 1, SAMPLE_COUNT), -SCORE_WEIGHT, float)
        self._values[:-1] = 0
        for name, point in self._posterior.points.items():
            self._add_to_frontier(name, 1.0, point.drop)

    def rank_actions(self, max_steps: Mapping[str, float]) -> list[Action]:
        """Return all actions, best first. `max_steps` has each parent's deepest possible cut."""
        actions = []
        for parent, max_step in max_steps.items():
            cap_step = self._get_cap_excess(parent) / CAP_MARGIN
            steps = np.unique(np.clip([*FIRST_STEPS, cap_step], 1, max(max_step, 1)))
            first, later = (grid.reshape(-1, 1) for grid in np.meshgrid(steps, LATER_STEPS))
            values, total_step = self._values, np.ones_like(first)
            point = self._get_start(parent, first)
            gains = []
            for index in range(self._round_count):
                step = np.minimum(later if index else first, max(max_step, 1) / total_step)
                total_step = total_step * step
                point = self._predict_child(point, step, self._deviations[index])
                values = np.maximum(values, self._compute_values(parent, total_step, point.drop))
                gains.append((values - self._values).mean((0, 2)))
            gain_by_chain = np.average([gains[0], gains[-1]], 0, [IMMEDIATE_WEIGHT, 1])
            improvements = gain_by_chain.reshape(-1, len(steps)).max(0)
            actions += [
                Action(parent, 1 / step, gain)
                for step, gain in zip(steps.tolist(), improvements.tolist(), strict=True)
            ]
        return sorted(actions, key=lambda action: -action.expected_improvement)

    def add_pending(self, parent: str, cost_fraction: float) -> None:
        """Count a proposal of this round as made, so that the next one complements it."""
        drop = self.predict_trained(parent, cost_fraction).drop
        self._add_to_frontier(parent, 1 / cost_fraction, drop)

    def predict_trained(self, parent: str, cost_fraction: float) -> CurvePoint:
        """Return posterior draws of a child after this round's training."""
        step = 1 / cost_fraction
        return self._predict_child(self._get_start(parent, step), step, self._deviations[0])

    def predict_refit_drop(self, parent: str, cost_fraction: float) -> float:
        """Return the median of what a child loses from its parent's score before training."""
        start = self._posterior.points[parent]
        child = self._posterior.curves.predict_child(start, 1 / cost_fraction, 0)
        return float(np.median(child.drop - start.drop))

    def _get_start(self, parent: str, step: np.ndarray | float) -> CurvePoint:
        point = self._posterior.points[parent]
        if parent != BASELINE:
            return point
        # An edited child is distilled from the baseline, and so cannot recover what that lacks.
        recoverable_loss = point.recoverable_loss * (step == 1)
        return CurvePoint(point.reduction, recoverable_loss, self._posterior.offset)

    def _predict_child(
        self, parent: CurvePoint, step: np.ndarray | float, deviation: np.ndarray
    ) -> CurvePoint:
        images = self._baseline_images * (parent.reduction * step) ** THROUGHPUT_EXPONENT
        child = self._posterior.curves.predict_child(parent, step, images)
        return child._replace(drop=parent.drop + (child.drop - parent.drop) * deviation)

    def _add_to_frontier(self, name: str, step: float, drop: np.ndarray) -> None:
        values = self._compute_values(name, np.full((1, 1), step), drop[None])
        self._values = np.maximum(self._values, values)

    def _compute_values(self, parent: str, step: np.ndarray, drop: np.ndarray) -> np.ndarray:
        """Return (terms, chains, draws): a descendant's log speed-up at each drop, and its score.

        The frontier's utility is the mean over terms of the best value that any model has.
        """
        goal, model = self._goal, self._models[parent]
        if shortfall := max(find_class_shortfalls(model.val_classes, goal).values(), default=0):
            drop = np.maximum(drop, goal.max_accuracy_drop + shortfall)
        reduction = step * self._models[BASELINE].get_cost(self._cost) / model.get_cost(self._cost)
        excess = self._get_cap_excess(parent) / step
        is_within_caps = excess <= np.where(step > 1, CAP_MARGIN + 1e-9, 1)
        # A near miss keeps part of its value: neither validation nor a user can tell it from a hit.
        margin = (self._max_drops[:, None, None] - drop) / NEAR_MISS_DROP
        accuracy = np.clip((1 + margin) / 2, 0, 1)
        speedups = np.log(reduction) * accuracy * is_within_caps * (not goal.maximize)
        missed = drop if goal.maximize else np.maximum(drop - goal.max_accuracy_drop, 0)
        # Any model within the caps is better than one outside them, and a nearer one is next best.
        missed = np.where(is_within_caps, np.minimum(missed, 0.5), 1 - 0.1 / np.maximum(excess, 1))
        return np.concatenate([speedups, -SCORE_WEIGHT * missed[None]])

    def _get_cap_excess(self, name: str) -> float:
        caps = self._goal.caps.items()
        return max((self._models[name].get_cost(cost) / cap for cost, cap in caps), default=0)


def choose_search_cost(models: Iterable[ModelReport], goal: Goal) -> Cost:
    """Return the cost to reduce: the most exceeded cap's while it binds, or else the goal's."""
    excesses = [
        max(((model.get_cost(cost) / cap, cost) for cost, cap in goal.caps.items()), default=None)
        for model in models
    ]
    nearest = min(filter(None, excesses), default=None)
    return nearest[1] if nearest and (goal.maximize or nearest[0] > 1) else goal.minimize


def _select_informative_probes(probes: Sequence[RefitProbe]) -> list[RefitProbe]:
    """Leave out a probe if a similar or cheaper one of its parent lost less: it is not trained."""
    return [
        probe
        for probe in probes
        if not any(
            other.parent == probe.parent
            and other.cost_fraction * CAP_MARGIN < probe.cost_fraction
            and other.drop < probe.drop
            for other in probes
        )
    ]


def _estimate_baseline_throughput(state: SearchState, cost: Cost) -> float:
    """Return training images per second at the baseline's cost, from all runs so far."""
    baseline_cost = state.models[0].get_cost(cost)
    throughputs = [
        images
        / model.training_seconds
        * (model.get_cost(cost) / baseline_cost) ** THROUGHPUT_EXPONENT
        for model in state.models
        if model.training_seconds and (images := count_training_images(model))
    ]
    # A training step costs about three forward passes.
    return float(np.median(throughputs or [1 / (3 * state.baseline_info.seconds_per_image)]))
