"""The search's policy, on hand-made states and in the simulator."""

import numpy as np
import pytest

from netlathe.pipeline.simulator import Scenario, Simulation
from netlathe.plan import Narrow, Plan, Recipe
from netlathe.report import ModelReport
from netlathe.search.allocation import Allocation
from netlathe.search.budget import BudgetPolicy
from netlathe.search.frontier import recommend_model
from netlathe.search.lagrangian_sampler import LagrangianSampler
from netlathe.search.state import BaselineInfo, RefitProbe, SearchState, Trial
from netlathe.spec import JobSpec

JOB = {"model": "m", "dataset": "d", "operations": ["narrow"]}
PATH = [Allocation((Narrow(layer="a", channels=n),), n / 100) for n in range(99, 1, -1)]


def make_model(name, speedup, drop=0.0, parent="baseline", error=0.003, images=10_000):
    is_candidate = name != "baseline"
    return ModelReport(
        name=name,
        onnx="",
        params=round(1e6 / speedup),
        macs=1,
        file_bytes=1,
        latency_ms=10 / speedup,
        val_score=0.95 - drop,
        val_interval=(-drop - 1.96 * error, -drop + 1.96 * error) if is_candidate else None,
        plan=Plan(name=name, parent=parent, edits=PATH[0].edits) if is_candidate else None,
        recipe=Recipe(stages=(images // 50,), batch_size=50),
    )


def make_sampler(models, future_count=1, goal=None, path=PATH, **info):
    spec = JobSpec(**JOB, goal=goal, budget={"candidates": len(models) + future_count})
    state = SearchState(
        phase="search",
        baseline=make_model("baseline", 1, images=2000),
        baseline_info=BaselineInfo(seconds_per_image=0.002, **info),
        trials=[Trial(plan=model.plan, model=model, status="complete") for model in models],
        effects=[],
    )
    return LagrangianSampler(BudgetPolicy(spec, state, 45 * future_count + 60), lambda *_: [path])


def get_speedup(sampler, trial):
    return 10 / sampler.state.get_model(trial.plan.parent).latency_ms / trial.cost_fraction


def run_probes(sampler, compute_drop, max_count=4):
    for _ in range(max_count):
        for trial in sampler.list_probes(1):
            fields = {"parent": trial.plan.parent, "edits": trial.plan.edits, "cost": "latency"}
            drop = compute_drop(trial.cost_fraction)
            sampler.record_result(
                RefitProbe(
                    **fields, cost_fraction=trial.cost_fraction, drop=drop, standard_error=0.01
                )
            )


def test_search_prunes_further_while_no_score_is_lost():
    trials = make_sampler([make_model("c1", 3)], future_count=2).propose_plans(2)
    assert [(trial.plan.name, trial.plan.parent) for trial in trials] == [
        ("c2", "c1"),
        ("c3", "c1"),
    ]
    assert len({trial.cost_fraction for trial in trials} - {1}) == 2


def test_parent_with_no_allocation_left_is_trained_further():
    [trial] = make_sampler([make_model("c1", 3, 0.012, images=1000)], path=[]).propose_plans(1)
    assert (trial.plan.parent, trial.plan.edits) == ("c1", ())


def test_sampler_backs_off_from_a_collapsed_refit():
    sampler = make_sampler([make_model("c1", 3)])
    run_probes(sampler, lambda cost_fraction: 0.8 if cost_fraction < 0.7 else 0.01)
    assert sampler.propose_plans(1)[0].cost_fraction >= 0.7


def test_proposal_lies_between_a_hit_and_a_miss():
    models = [make_model("hit", 2), make_model("miss", 12, 0.035, "hit")]
    sampler = make_sampler(models)
    [trial] = sampler.propose_plans(1)
    assert trial.plan.parent == "hit" and 3 < get_speedup(sampler, trial) < 10


def test_milder_cut_follows_when_nothing_meets_the_goal():
    sampler = make_sampler([make_model("miss", 10, 0.035)])
    [trial] = sampler.propose_plans(1)
    assert trial.plan.parent == "baseline" and 0.1 < trial.cost_fraction < 0.6


def test_proposal_meets_a_cap():
    models = [make_model("c1", 3, 0.02), make_model("c2", 10, 0.07, "c1")]
    sampler = make_sampler(models, goal={"maximize": "accuracy", "max_latency_ms": 0.5})
    [trial] = sampler.propose_plans(1)
    assert 0.4 < trial.predicted_latency_ms < 0.5


def test_undertrained_baseline_is_trained_further_without_distillation():
    sampler = make_sampler(
        [make_model("c1", 3, 0.02)], goal={"maximize": "accuracy"}, fine_tuning_gain=0.08
    )
    [trial] = sampler.propose_plans(1)
    assert (trial.plan.parent, trial.plan.edits, trial.plan.recipe.distil) == (
        "baseline",
        (),
        False,
    )
    assert trial.predicted_score > 0.95


def test_baseline_is_not_restarted_for_a_shorter_run_than_its_first():
    sampler = make_sampler([], future_count=4, fine_tuning_gain=0.17)
    sampler.state.baseline.recipe = Recipe(stages=(200,), batch_size=50)
    run_probes(sampler, lambda cost_fraction: 0.2 * (0.2 / cost_fraction))
    assert sampler.propose_plans(1)[0].plan.edits


def test_proposal_stays_clear_of_the_end_of_the_path():
    path = [
        Allocation(a.edits, cost) for a, cost in zip(PATH, (0.9, 0.69, 0.62, 0.6), strict=False)
    ]
    assert make_sampler([make_model("c1", 3)], path=path).propose_plans(1)[0].cost_fraction == 0.69


def test_one_good_probe_does_not_send_the_first_cut_too_deep():
    def compute_drop(cost_fraction):
        return 0.008 * (0.2 / cost_fraction) ** 3.7  # as ResNet-18's refits on EuroSAT

    sampler = make_sampler([], future_count=6)
    run_probes(sampler, compute_drop, max_count=1)
    assert compute_drop(sampler.propose_plans(1)[0].cost_fraction) < 0.035


def simulate_jobs(scenario, count=4, **fields):
    spec = JobSpec(**JOB | {"budget": {"minutes": 6}} | fields)
    return [Simulation(spec, scenario, seed).run_job() for seed in range(count)]


@pytest.mark.parametrize("knee", [2, 6, 35])
def test_simulated_search_comes_near_the_ideal_frontier(knee):
    scenario, ratios = Scenario(knee=knee, standard_error=0.005), []
    for simulation in simulate_jobs(scenario):
        assert 300 < simulation.state.seconds <= 360
        for drop in (0.01, 0.02, 0.04):
            ideal = (1 + drop / 0.03 * (knee**scenario.exponent - 1)) ** (1 / scenario.exponent)
            ratios.append(simulation.get_speedup(drop) / ideal)
    assert np.exp(np.log(ratios).mean()) > 0.7


def test_simulated_recommendation_holds_on_new_images():
    simulations = simulate_jobs(Scenario(standard_error=0.005), count=6)
    models = [recommend_model(s.state.models, JobSpec(**JOB, goal={}).goal)[0] for s in simulations]
    assert all(s.true_drops[m.name] < 0.015 for s, m in zip(simulations, models, strict=True))
    assert np.median([model.latency_ms for model in models]) < 0.65


def test_simulated_search_stops_when_nothing_is_left_to_gain():
    [simulation] = simulate_jobs(Scenario(knee=300, max_speedup=3, standard_error=0.002), count=1)
    assert simulation.get_speedup(0.01) > 2.4 and len(simulation.state.trials) < 6
