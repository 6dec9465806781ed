"""The scheduler and the budget policy, with steps that do no work."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from netlathe.pipeline.scheduler import get_remaining_seconds, schedule_next_steps
from netlathe.pipeline.step_types import STEP_RESULT_ADAPTER, build_search_state
from netlathe.plan import Plan, Quantize
from netlathe.report import DataReport, ModelReport
from netlathe.search.state import Trial
from netlathe.spec import JobSpec

JOB = {"model": "m", "dataset": "d"}
DATA = DataReport(labels=[], counts={}, image_size=8)


def make_model(name, latency_ms=1):
    sizes = {"params": 1, "macs": 1, "file_bytes": 1}
    return ModelReport(name=name, onnx="", latency_ms=latency_ms, val_score=1, **sizes)


def make_result(step, **fields):
    """Return the result of a step that uses its allowance, or a quarter of it to plan."""
    edits = (Quantize(),) if step.sampler == "int8" else ()
    plans = [Plan(name=f"{step.name}-{index}", edits=edits) for index in range(step.count)]
    defaults = {
        "step": step,
        "seconds": step.seconds / 4 if step.kind == "plan" else step.seconds,
        "training_seconds": 0 if step.kind == "plan" else step.seconds,
        "metric": "top1",
        "data": DATA,
        "model": make_model(step.plan.name if step.plan else "baseline"),
        "trials": [Trial(plan=plan) for plan in plans],
    }
    return STEP_RESULT_ADAPTER.validate_python(defaults | fields)


def schedule_steps(spec, results, slot_count=1):
    state = build_search_state(results)
    return schedule_next_steps(spec, state, get_remaining_seconds(spec, state), slot_count)


def run_job(spec, **seconds_by_kind):
    results = []
    while steps := schedule_steps(spec, results):
        results.append(
            make_result(steps[0], seconds=seconds_by_kind.get(steps[0].kind, steps[0].seconds))
        )
    return results


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.integers(1, 20),
    st.floats(1, 600),
    st.sampled_from(["search", "separation"]),
    st.integers(1, 4),
    st.randoms(),
)
def test_each_step_runs_once_within_the_budget(candidates, minutes, strategy, slot_count, random):
    spec = JobSpec(**JOB, budget={"candidates": candidates, "minutes": minutes}, strategy=strategy)
    results, queue, queued_names = [], [], []
    while True:
        steps = [s for s in schedule_steps(spec, results, slot_count) if s.name not in queued_names]
        queued_names += [step.name for step in steps]
        if not (queue := queue + steps):
            break
        assert len(queue) <= max(slot_count, 2) or strategy == "separation"
        step = queue.pop(random.randrange(len(queue)))  # workers finish in any order
        assert set(step.needs) <= {result.step.name for result in results if not result.error}
        error = "diverged" if step.plan and random.random() < 0.2 else None
        results.append(make_result(step, error=error))
    names = [result.step.name for result in results]
    assert len(set(names)) == len(names)
    assert (names[:2], names[-1]) == (["prepare", "analyse"], "finalise")
    assert len(build_search_state(results).trials) == candidates + 2  # in int8
    assert 0 <= get_remaining_seconds(spec, build_search_state(results)) <= 0.11 * minutes * 60


def test_export_and_final_timing_need_no_accelerator():
    for runtime, cpu_kinds in {"onnxruntime": {"export", "finalise"}, "cuda": set()}.items():
        results = run_job(JobSpec(**JOB, operations=["narrow"], target={"runtime": runtime}))
        assert {r.step.kind for r in results if not r.step.needs_accelerator} == cpu_kinds


def test_export_is_ready_while_another_candidate_trains():
    spec, results = JobSpec(**JOB), []
    while (steps := schedule_steps(spec, results, 2))[0].kind != "candidate":
        results.append(make_result(steps[0]))
    results.append(make_result(steps[0]))
    assert [step.kind for step in schedule_steps(spec, results, 2)] == ["export", "candidate"]


@pytest.mark.parametrize(("remaining_seconds", "expected"), [(15, "finalise"), (60, "plan-2")])
def test_no_round_starts_whose_overhead_would_overrun_the_budget(remaining_seconds, expected):
    training = {"disturb_label": 0, "volterra": False, "stretch_split": False}
    spec = JobSpec(**JOB, budget={"minutes": 2}, operations=["narrow"], training=training)
    state = build_search_state(run_job(spec, plan=11, export=9)[:5])
    assert [step.name for step in schedule_next_steps(spec, state, remaining_seconds)] == [expected]


@pytest.mark.parametrize(("candidates", "expected_counts"), [(None, [6, 5]), (6, [6, 6])])
def test_slow_export_reduces_only_a_default_candidate_count(candidates, expected_counts):
    spec = JobSpec(**JOB, budget={"minutes": 5, "candidates": candidates}, operations=["narrow"])
    jobs = [run_job(spec, plan=5, export=seconds) for seconds in (1, 10)]
    assert [len(build_search_state(results).trials) for results in jobs] == expected_counts


def test_later_timing_replaces_earlier_latencies():
    results = run_job(JobSpec(**JOB, budget={"candidates": 2}, operations=["narrow"]))
    first, second = (result for result in results if result.step.kind == "export")
    second.latencies_ms = {first.model.name: 0.25}
    assert [model.latency_ms for model in build_search_state(results).models] == [1, 0.25, 1]
