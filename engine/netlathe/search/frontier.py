"""The Pareto frontier, and model selection on validation. Imports no torch."""

import math
from collections.abc import Mapping, Sequence

from netlathe.report import ModelReport
from netlathe.spec import Cost, Goal

# Scores are ratios of counts, and 0.97 - 0.96 is a little above 0.01 in floating point.
SCORE_TOLERANCE = 1e-9
BOUND_STDS = 1.0  # between a pooled estimate and the bound that selects; see docs/methods.md
_UNITS: dict[Cost, str] = {
    "latency": "{:.3g} ms",
    "params": "{:,.0f} parameters",
    "macs": "{:,.0f} multiply-adds",
}
ClassMetrics = Mapping[str, tuple[float | None, float | None]]  # recall and precision


def is_on_frontier(model: ModelReport, models: Sequence[ModelReport]) -> bool:
    """Whether no other is as good in validation score, latency and size, and better in one."""

    def get_objectives(m: ModelReport) -> tuple[float, ...]:
        return (-m.val_score, m.latency_ms, m.params)

    objectives = get_objectives(model)
    return not any(
        other != objectives and all(a <= b for a, b in zip(other, objectives, strict=True))
        for other in map(get_objectives, models)
    )


def find_class_shortfalls(by_label: ClassMetrics, goal: Goal) -> dict[str, float]:
    """Return a description of each recall or precision under its minimum, with the difference."""
    missed = {}
    for index, minimums in enumerate((goal.min_recall, goal.min_precision)):
        for label, minimum in minimums.items():
            value = by_label.get(label, (0, 0))[index] or 0
            if value < minimum - SCORE_TOLERANCE:
                name = ("recall", "precision")[index]
                description = f"a {name} on {label!r} of {value:.1%}, under {minimum:.1%}"
                missed[description] = minimum - value
    return missed


def find_cap_shortfalls(model: ModelReport, goal: Goal) -> dict[str, float]:
    """Return a description of each cost over its cap, with the fraction that must go."""
    return {
        f"{_UNITS[cost]}, over {_UNITS[cost]}".format(value, cap): 1 - cap / value
        for cost, cap in goal.caps.items()
        if (value := model.get_cost(cost)) > cap
    }


def _find_score_shortfalls(
    model: ModelReport, baseline: ModelReport, goal: Goal
) -> dict[str, float]:
    """Return a description of each validation score under the goal, with the difference."""
    missed, min_score = {}, baseline.val_score - goal.max_accuracy_drop
    if not goal.maximize and model.val_score < min_score - SCORE_TOLERANCE:
        description = f"a score of {model.val_score:.1%}, under {min_score:.1%}"
        missed[description] = min_score - model.val_score
    return missed | find_class_shortfalls(model.val_classes, goal)


def satisfies_constraints(model: ModelReport, baseline: ModelReport, goal: Goal) -> bool:
    """Whether the model meets all of the goal but the allowed drop, on validation.

    The baseline does not itself meet a goal to minimize a cost.
    """
    is_cheaper = model.get_cost(goal.minimize) < baseline.get_cost(goal.minimize)
    return bool(goal.maximize or is_cheaper) and not _sum_constraint_shortfalls(model, goal)


def _sum_constraint_shortfalls(model: ModelReport, goal: Goal) -> float:
    missed = find_class_shortfalls(model.val_classes, goal) | find_cap_shortfalls(model, goal)
    return sum(missed.values())


def recommend_model(models: Sequence[ModelReport], goal: Goal) -> tuple[ModelReport, bool]:
    """Return the model to recommend, and whether it may meet the goal, going by validation.

    The baseline is `models[0]`. The function is pure, and reads no test figure. It selects the
    cheapest model whose pooled lower confidence bound is within the allowed drop; failing that,
    the one with the best bound, unless validation refutes it; failing that, the nearest. A model
    off the frontier is selected only where it alone meets a minimum or a cap.
    """
    from netlathe.search.score_model import ScoreModel  # commands that only print need no numpy

    baseline = models[0]
    estimates = ScoreModel(models, goal.minimize).estimate_drops()
    max_drop = math.inf if goal.maximize else goal.max_accuracy_drop + SCORE_TOLERANCE

    def get_drop_bound(model: ModelReport) -> float:
        return estimates[model.name].mean + BOUND_STDS * estimates[model.name].std

    def sum_shortfalls(model: ModelReport) -> float:
        min_drop = estimates[model.name].mean - estimates[model.name].std
        return max(min_drop - max_drop, 0) + _sum_constraint_shortfalls(model, goal)

    def get_rank(model: ModelReport) -> tuple[float, ...]:
        cost, bound = model.get_cost(goal.minimize), get_drop_bound(model)
        if goal.maximize or bound > max_drop:
            return (1, bound, cost)
        return (0, cost, bound)

    feasible = [model for model in models if satisfies_constraints(model, baseline, goal)]
    # A dominated model is left out even where the curve prefers it: it is worse in every figure.
    undominated = [model for model in feasible if is_on_frontier(model, feasible)]
    if unrefuted := [model for model in undominated if not sum_shortfalls(model)]:
        return min(unrefuted, key=get_rank), True
    eligible = [*undominated, *(model for model in models if is_on_frontier(model, models))]
    return min(eligible, key=lambda model: (sum_shortfalls(model), get_rank(model))), False


def explain_unmet_goal(best: ModelReport, baseline: ModelReport, goal: Goal) -> str:
    """Return the sentence that explains why `best`, the nearest model, misses the goal."""
    if missed := _find_score_shortfalls(best, baseline, goal) | find_cap_shortfalls(best, goal):
        return f"No model meets the goal. The nearest, {best.name}, has {' and '.join(missed)}."
    return "No model that is cheaper than the baseline meets the goal."
