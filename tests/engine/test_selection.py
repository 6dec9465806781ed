"""The recommendation pools validation evidence, and the test split only sets the goal's status."""

import numpy as np
import pytest

from netlathe import report
from netlathe.search.frontier import recommend_model
from netlathe.search.goal_status import assess_goal, build_verdict_fields
from netlathe.search.score_model import ScoreModel
from netlathe.spec import Goal


def make_model(name, speedup, val_drop=0.0, test_drop=0.0, error=0.01, **fields):
    def make_interval(drop):
        return None if name == "baseline" else (-drop - 1.96 * error, -drop + 1.96 * error)

    return report.ModelReport(
        name=name,
        onnx="",
        params=int(1e7 / speedup),
        macs=int(1e9 / speedup),
        file_bytes=1,
        latency_ms=10 / speedup,
        val_score=0.9 - val_drop,
        val_interval=make_interval(val_drop),
        test_score=0.9 - test_drop,
        test_interval=make_interval(test_drop),
        **fields,
    )


def estimate_drops(models):
    return list(ScoreModel(models, "latency").estimate_drops().values())


BASELINE = make_model("baseline", 1)


def test_a_lucky_model_among_failing_neighbors_is_not_recommended():
    drops = {2: -0.002, 4: 0.008, 8: 0.03, 9: 0.034, 10: 0.009, 12: 0.045}
    models = [BASELINE, *(make_model(f"x{k}", k, drop) for k, drop in drops.items())]
    assert estimate_drops(models)[5].mean > 0.015
    assert recommend_model(models, Goal()) == (models[1], True)


@pytest.mark.parametrize(("error", "expected_name"), [(0.0005, "fast"), (0.01, "mild")])
def test_the_margin_follows_the_validation_error(error, expected_name):
    mild, fast = make_model("mild", 2, 0, error=error), make_model("fast", 8, 0.009, error=error)
    assert recommend_model([BASELINE, mild, fast], Goal())[0].name == expected_name


def test_a_collapsed_or_stock_model_does_not_move_the_other_estimates():
    models = [BASELINE, make_model("a", 2, 0.001), make_model("b", 4, 0.004)]
    outliers = [make_model("collapsed", 3, 0.7), make_model("stock", 3, 0.1, stock="timm:x")]
    expected = [estimate.mean for estimate in estimate_drops(models)]
    actual = [estimate.mean for estimate in estimate_drops(models + outliers)]
    assert actual[:3] == pytest.approx(expected, abs=0.003)
    assert actual[3:] == pytest.approx([0.7, 0.1], abs=0.01)


def test_the_baseline_is_named_when_validation_refutes_every_candidate():
    models = [BASELINE, make_model("a", 2, 0.05), make_model("b", 4, 0.1)]
    fields = build_verdict_fields(models, Goal(), [])
    assert (fields["recommended"], fields["goal_status"]) == ("baseline", "not_met")


def test_selection_ignores_test_scores_and_stays_on_the_frontier():
    random = np.random.default_rng(0)
    for _ in range(40):
        speedups, val_drops = random.uniform(1.1, 20, 5), random.normal(0.01, 0.015, 5)
        names = set()
        for test_drops in random.normal(0, 0.05, (2, 5)):
            rows = zip("abcde", speedups, val_drops, test_drops, strict=True)
            models = [BASELINE, *(make_model(*row) for row in rows)]
            selected = recommend_model(models, Goal())[0]
            names.add(selected.name)
            faster_models = [m for m in models if m.latency_ms < selected.latency_ms]
            assert all(model.val_score < selected.val_score for model in faster_models)
        assert len(names) == 1


@pytest.mark.parametrize(
    ("test_drop", "expected_status"),
    [(0.006, "met"), (0.007, "inconclusive"), (0.014, "inconclusive"), (0.015, "not_met")],
)
def test_the_status_compares_the_test_drop_with_its_standard_error(test_drop, expected_status):
    models = [BASELINE, make_model("a", 3, 0, test_drop, error=0.004)]
    fields = build_verdict_fields(models, Goal(), [])
    assert (fields["recommended"], fields["goal_status"]) == ("a", expected_status)
    assert fields["goal_met"] == (expected_status != "not_met")
    assert (fields["goal_explanation"] is None) == (expected_status == "met")


def test_a_recall_under_its_minimum_on_test_refutes_the_goal():
    detail = report.TestDetail(recall=[1, 0.84], precision=[1, 1])
    model = make_model("a", 3, error=0.001, val_classes={"crack": (0.95, 1)}, test_detail=detail)
    status, explanation = assess_goal(
        model, BASELINE, Goal(min_recall={"crack": 0.9}), ["free", "crack"]
    )
    assert status == "not_met" and "'crack' of 84.0%, under 90.0%" in explanation
