"""Which steps of a job can run now, with their inputs and allowances. Pure; imports no torch."""

import math

from netlathe.pipeline.step_types import PARENT_INPUT, SamplerName, Step
from netlathe.search.budget import BudgetPolicy
from netlathe.search.state import BASELINE, SearchState, Trial
from netlathe.spec import JobSpec


def get_remaining_seconds(spec: JobSpec, state: SearchState) -> float:
    """Return the part of the budget that no finished step has used."""
    return spec.budget.minutes * 60 - state.seconds


def schedule_first_step(spec: JobSpec, is_extension: bool = False) -> Step:
    """Return the step that a new job starts with."""
    state = SearchState(is_extension=is_extension)
    return schedule_next_steps(spec, state, get_remaining_seconds(spec, state))[0]


def schedule_next_steps(
    spec: JobSpec, state: SearchState, remaining_seconds: float, slot_count: int = 1
) -> list[Step]:
    """Return every unfinished step whose inputs are ready; none once the job is done.

    A step is returned until its result is in `state`, so a queue must skip those that it has.
    """
    policy = BudgetPolicy(spec, state, remaining_seconds)
    if state.phase == "done":
        return []
    if state.phase == "prepare":
        needs = [PARENT_INPUT] if state.is_extension else []
        return [Step(name="prepare", kind="prepare", needs=needs, seconds=policy.baseline_seconds)]
    if state.phase == "analyse":
        seconds = policy.analysis_seconds
        return [Step(name="analyse", kind="analyse", needs=["prepare"], seconds=seconds)]
    if pending := [trial for trial in state.trials if trial.status in ("proposed", "trained")]:
        training_seconds = policy.get_training_seconds()
        return [_make_trial_step(spec, state, trial, training_seconds) for trial in pending]
    if future_count := policy.count_future_candidates():
        return [_make_search_step(policy, future_count, slot_count)]
    if state.phase != "finalise" and (count := policy.count_int8_models()):
        return [
            Step(
                name="plan-int8", kind="plan", needs_accelerator=False, sampler="int8", count=count
            )
        ]
    return [
        Step(
            name="finalise",
            kind="finalise",
            needs=_list_model_steps(state),
            needs_accelerator=spec.target.runtime == "cuda",
            seconds=policy.final_seconds,
        )
    ]


def _make_search_step(policy: BudgetPolicy, future_count: int, slot_count: int) -> Step:
    spec, state = policy.spec, policy.state
    needs = [*_list_model_steps(state), "analyse"]
    # Halfway through a search, its cheapest model is small enough for trials of many steps.
    is_halfway = len(state.training_trials) + 1 >= future_count
    if spec.tries_options and state.effects is None and (is_halfway or not spec.searches):
        return Step(name="options", kind="options", needs=needs, seconds=policy.options_seconds)

    sampler: SamplerName = "plans" if spec.plans else "search" if spec.searches else "separation"
    count = spec.budget.max_candidates
    if sampler == "search":
        # One candidate for each slot, since a later one inherits the training of an earlier one.
        # At most half at once, so that a second round can use the first one's results.
        stock_count = 0 if state.rounds else len(spec.compare_with)
        count = min(max(future_count - stock_count, 1), slot_count, max(math.ceil(count / 2), 2))
    return Step(
        name=f"plan-{len(state.rounds) + 1}",
        kind="plan",
        needs=[*needs, *(search_round.step_name for search_round in state.rounds)],
        seconds=policy.planning_seconds,
        sampler=sampler,
        count=count,
    )


def _make_trial_step(
    spec: JobSpec, state: SearchState, trial: Trial, training_seconds: float
) -> Step:
    plan = trial.plan
    parent_step = "prepare" if plan.parent == BASELINE else state.get_trial(plan.parent).step_name
    if trial.status == "proposed" and not plan.quantizes:
        round_steps = [search_round.step_name for search_round in state.rounds]
        return Step(
            name=f"candidate-{plan.name}",
            kind="candidate",
            needs=list(dict.fromkeys(["prepare", "analyse", parent_step, *round_steps])),
            seconds=training_seconds,
            plan=plan,
        )
    # A search ranks by latency, so each of its exports times all its models again, side by side.
    timed_steps = _list_model_steps(state) if spec.searches else ["prepare"]
    return Step(
        name=f"export-{plan.name}",
        kind="export",
        needs=list(
            dict.fromkeys([*timed_steps, parent_step if plan.quantizes else trial.step_name])
        ),
        needs_accelerator=spec.target.runtime == "cuda",
        plan=plan,
    )


def _list_model_steps(state: SearchState) -> list[str]:
    """Return the steps whose output has the measured models' files."""
    return list(dict.fromkeys(["prepare", *(t.step_name for t in state.trials if t.model)]))
