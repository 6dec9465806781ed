"""Check the goal on the test split, which is never used for model selection. Imports no torch."""

from collections.abc import Sequence
from typing import Any

from netlathe.report import GoalStatus, ModelReport, get_standard_error
from netlathe.search.frontier import (
    SCORE_TOLERANCE,
    explain_unmet_goal,
    find_class_shortfalls,
    recommend_model,
    satisfies_constraints,
)
from netlathe.spec import Goal


def build_verdict_fields(
    models: Sequence[ModelReport], goal: Goal, labels: Sequence[str]
) -> dict[str, Any]:
    """Return the report's fields on the recommended model. The baseline is `models[0]`."""
    selected = recommend_model(models, goal)[0]
    status, explanation = assess_goal(selected, models[0], goal, labels)
    return {
        "recommended": selected.name,
        "goal_met": status != "not_met",
        "goal_status": status,
        "goal_explanation": explanation,
    }


def assess_goal(
    model: ModelReport, baseline: ModelReport, goal: Goal, labels: Sequence[str]
) -> tuple[GoalStatus, str | None]:
    """Return the goal's status and, unless it is met, a sentence that explains it."""
    if not satisfies_constraints(model, baseline, goal):
        return "not_met", explain_unmet_goal(model, baseline, goal)
    if detail := model.test_detail:
        by_label = dict(zip(labels, zip(detail.recall, detail.precision, strict=True), strict=True))
        if shortfalls := find_class_shortfalls(by_label, goal):
            return "not_met", f"On the test split, {model.name} has {' and '.join(shortfalls)}."
    if goal.maximize or model.test_score is None or baseline.test_score is None:
        return "met", None
    drop, error = baseline.test_score - model.test_score, get_standard_error(model.test_interval)
    figures = (
        f"On the test split, {model.name} is {abs(100 * drop):.1f} ± {100 * error:.1f} points "
        f"{'below' if drop > 0 else 'above'} the baseline (one standard error), and the goal "
        f"allows {100 * goal.max_accuracy_drop:g} below."
    )
    if drop + error <= goal.max_accuracy_drop + SCORE_TOLERANCE:
        return "met", None
    if drop - error > goal.max_accuracy_drop + SCORE_TOLERANCE:
        return "not_met", figures
    return "inconclusive", f"{figures} More test images would decide it."
