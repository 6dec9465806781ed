"""What a job adds to its plans: a control, replicas on other seeds and stock models."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from netlathe.plan import Plan, Recipe
from netlathe.report import ModelReport, Spread
from netlathe.search.state import BASELINE
from netlathe.spec import JobSpec

CONTROL = "control"


def add_controls_and_stock_models(plans: Sequence[Plan], spec: JobSpec) -> list[Plan]:
    """Return the plans, replicated with a control if the job has a recipe, and the stock models."""
    stock_plans = [
        Plan(name=f"stock-{number}", stock=name, reason=f"{name}, fine-tuned.")
        for number, name in enumerate(spec.compare_with, 1)
    ]
    if spec.recipe is None:
        return [*plans, *stock_plans]
    control = Plan(name=CONTROL, reason="The baseline's architecture, with the same recipe.")
    replicas = [
        _make_replica(plan, spec, index)
        for plan in (control, *plans)
        for index in range(spec.seeds)
    ]
    return replicas + stock_plans


def _make_replica(plan: Plan, spec: JobSpec, index: int) -> Plan:
    def add_suffix(name: str) -> str:
        return name if spec.seeds == 1 or name == BASELINE else f"{name}-seed-{index + 1}"

    assert spec.recipe is not None
    fields: dict[str, float] = {"seed": spec.seed, "from_scratch": spec.training.from_scratch}
    if spec.training.disturb_label != "auto" and plan.name != CONTROL:
        fields["disturb_label"] = spec.training.disturb_label
    # By value, since a stored job has every field filled in.
    fields |= spec.recipe.model_dump(exclude_defaults=True)
    fields |= plan.recipe.model_dump(exclude_defaults=True)
    recipe = Recipe.model_validate(fields | {"seed": (fields["seed"] + index) % 2**32})
    names = {"name": add_suffix(plan.name), "parent": add_suffix(plan.parent)}
    return plan.model_copy(update={"recipe": recipe, "replica_of": plan.name, **names})


def compute_spreads(models: Sequence[ModelReport]) -> list[Spread]:
    """Return the mean and standard deviation of each replicated plan's scores."""
    replicas_by_plan = defaultdict(list)
    for model in models:
        if model.plan and model.plan.replica_of:
            replicas_by_plan[model.plan.replica_of].append(model)

    def summarize_scores(split: str, scores: list[float]) -> dict[str, float | None]:
        deviation = statistics.stdev(scores) if len(scores) > 1 else None
        return {f"{split}_mean": statistics.fmean(scores), f"{split}_std": deviation}

    return [
        Spread.model_validate(
            {"plan": plan, "models": [model.name for model in replicas]}
            | summarize_scores("val", [model.val_score for model in replicas])
            | summarize_scores("test", [model.test_score or 0 for model in replicas])
        )
        for plan, replicas in replicas_by_plan.items()
    ]
