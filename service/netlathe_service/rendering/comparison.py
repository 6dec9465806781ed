"""Sentences that describe the goal, and that compare a model with the baseline."""

from netlathe.report import ModelReport
from netlathe.search.frontier import SCORE_TOLERANCE
from netlathe_service import formatting
from netlathe_service.rendering.job_result import JobResult
from netlathe_service.schemas import ModelMetrics

EQUAL_RATIO_TOLERANCE = 1.05
Measurements = ModelReport | ModelMetrics


def describe_goal(result: JobResult) -> str:
    """Return the goal as a noun phrase: `the fastest model within 1 point of ...`."""
    goal = result.goal
    constraints = [describe_cost_limit(cost, limit) for cost, limit in goal.caps.items()]
    for metric, minimums in (("recall", goal.min_recall), ("precision", goal.min_precision)):
        for label, minimum in minimums.items():
            constraints.append(f"at least {minimum:.1%} {metric} on {label}")
    suffix = f", with {' and '.join(constraints)}" if constraints else ""
    if goal.maximize:
        return f"the most accurate model{suffix}"
    superlative = formatting.get_cost_terms(goal.minimize).superlative
    allowed_drop = describe_allowed_drop(result)
    return f"the {superlative} model {allowed_drop} of the baseline's {result.metric_name}{suffix}"


def describe_cost_limit(cost: str, limit: float) -> str:
    """Return a goal's limit on a cost as a phrase: `at most 1 ms`."""
    return f"at most {formatting.get_cost_terms(cost).format_value(limit)}"


def describe_allowed_drop(result: JobResult) -> str:
    """Return the goal's `max_accuracy_drop` as a phrase: `within 1 point`."""
    drop_points = round(result.goal.max_accuracy_drop * 100, 6)
    return f"within {formatting.pluralize(drop_points, 'point')}"


def describe_ratio(baseline_cost: float, model_cost: float, if_lower: str, if_higher: str) -> str:
    """Return a phrase such as `2.0x faster`, or an empty string if the costs are within 5%."""
    ratio = baseline_cost / model_cost
    if 1 / EQUAL_RATIO_TOLERANCE < ratio < EQUAL_RATIO_TOLERANCE:
        return ""
    return (
        f"{formatting.format_ratio(max(ratio, 1 / ratio))} {if_lower if ratio > 1 else if_higher}"
    )


def compute_score_delta(model: Measurements, baseline: Measurements) -> tuple[str, float]:
    """Return a split's name and the score difference on it: test if scored, else validation."""
    if model.test_score is None or baseline.test_score is None:
        return "validation", model.val_score - baseline.val_score
    return "test", model.test_score - baseline.test_score


def describe_cost_ratios(model: Measurements, baseline: Measurements) -> str:
    """Return the latency and parameter ratios as a phrase, empty if both are about 1."""
    phrases = (
        describe_ratio(baseline.latency_ms, model.latency_ms, "faster", "slower"),
        describe_ratio(baseline.params, model.params, "smaller", "larger"),
    )
    return " and ".join(filter(None, phrases))


def compare_with_baseline(result: JobResult, model: ModelReport) -> str:
    """Return the rest of a sentence that starts with the model's name."""
    ratios = describe_cost_ratios(model, result.baseline)
    costs = f"{ratios} than" if ratios else "as fast and as large as"
    split, delta = compute_score_delta(model, result.baseline)
    score_name = f"{split} {result.metric_name}"
    points = f"{abs(delta) * 100:.1f}"
    if points == "0.0":
        return f"is {costs} the baseline, with the same {score_name}."
    direction = "more" if delta > 0 else "less"
    return f"is {costs} the baseline, with {points} points {direction} {score_name}."


def describe_confidence(result: JobResult, model: ModelReport) -> str:
    """Return a sentence on the paired confidence interval, relative to the allowed drop."""
    bounds = model.test_interval or model.val_interval
    if bounds is None:
        return ""
    text = f"The 95% interval of that change is {formatting.format_interval(bounds)} points"
    # For the selected model, goal_status already states the outcome on the test split.
    has_status = result.report and result.report.goal_status and model is result.selected_model
    if result.goal.maximize or has_status:
        return f"{text}."
    min_delta = -result.goal.max_accuracy_drop - SCORE_TOLERANCE
    split, delta = compute_score_delta(model, result.baseline)
    if delta < min_delta:
        return f"{text}. On the {split} images it drops more than the goal allows."
    if bounds[0] < min_delta:
        return f"{text}, so these images cannot rule out a larger drop than the goal allows."
    return f"{text}, which is wholly within the drop that the goal allows."
