"""The text and plot data of a result's pages, without a browser."""

from dataclasses import replace

import pytest

from netlathe.plan import Invert, Narrow, Plan, Quantize, Resize
from netlathe.report import Report
from netlathe.report import TestDetail as Detail
from netlathe.search.frontier import recommend_model
from netlathe.spec import Goal
from netlathe_service import formatting
from netlathe_service.rendering import comparison, plots
from netlathe_service.rendering.job_result import JobResult
from netlathe_service.rendering.layer_changes import list_layer_changes
from netlathe_service.rendering.report_page import render_report


@pytest.fixture
def job_result(result_directory):
    return JobResult.from_report(
        Report.model_validate_json((result_directory / "report.json").read_bytes())
    )


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            {"latency_ms": 2, "params": 200_000, "test_score": 0.895},
            "is 4.0x faster and 20x smaller than the baseline, with 0.3 points less test accuracy.",
        ),
        (
            {"latency_ms": 16, "test_score": None, "val_score": 0.92},
            "is 2.0x slower than the baseline, with 2.0 points more validation accuracy.",
        ),
        ({}, "is as fast and as large as the baseline, with the same test accuracy."),
    ],
)
def test_comparison_states_the_direction_of_each_change(job_result, overrides, expected):
    model = job_result.baseline.model_copy(update=overrides)
    assert (
        comparison.compare_with_baseline(job_result, model).replace("\N{MULTIPLICATION SIGN}", "x")
        == expected
    )


@pytest.mark.parametrize(
    ("delta", "half_width", "expected"),
    [(-0.002, 0.003, "wholly within"), (-0.01, 0.003, "cannot rule out"), (-0.02, 0.003, "more")],
)
def test_confidence_sentence_relates_the_interval_to_the_allowed_drop(
    job_result, delta, half_width, expected
):
    overrides = {
        "test_score": job_result.baseline.test_score + delta,
        "test_interval": (delta - half_width, delta + half_width),
    }
    assert expected in comparison.describe_confidence(
        job_result, job_result.baseline.model_copy(update=overrides)
    )


@pytest.mark.parametrize(
    ("goal", "expected"),
    [
        ({"max_params": 10}, "No model meets the goal. The nearest, baseline, has 4,000,000"),
        ({"min_recall": {"<b>": 0.5}}, "at least 50.0% recall on &lt;b&gt;"),
        ({"max_accuracy_drop": 0}, "No model that is cheaper than the baseline meets the goal."),
        ({"maximize": "accuracy"}, "itself meets the goal, and no candidate does better"),
    ],
)
def test_unmet_goal_is_explained_once(job_result, result_directory, goal, expected):
    goal = Goal(**goal)
    worse_models = [model for model in job_result.models if model.val_score < 0.9]
    selected, is_goal_met = recommend_model([job_result.baseline, *worse_models], goal)
    changes = {"recommended": selected.name, "goal_met": is_goal_met, "candidates": worse_models}
    changes["spec"] = job_result.spec.model_copy(update={"goal": goal})
    # A report of release 0.1.0 has the explanation among its notes.
    changes["notes"] = [expected] if expected.startswith("No model") else []
    page = render_report(job_result.report.model_copy(update=changes), result_directory)
    overview = page.partition("<template data-view")[0]
    assert overview.count(expected) == 1


def test_inverted_resized_and_quantized_model_is_described_through_its_parents(
    job_result, result_directory
):
    parent, name = job_result.models_by_name["c1"], "blocks.3.conv"
    parts = [parent.layers[3].model_copy(update={"name": f"{name}:{part}"}) for part in "ab"]
    plan = Plan(name="c1", edits=[Invert(layer=name), Resize(size=24)])
    layers = [*parent.layers[:3], *parts, *parent.layers[3:]]
    parent = parent.model_copy(update={"plan": plan, "layers": layers})
    plan = Plan(name="c1-int8", parent="c1", edits=[Quantize()])
    int8 = parent.model_copy(update={"name": plan.name, "plan": plan})
    report = job_result.report.model_copy(
        update={"candidates": [parent, int8], "recommended": "c1"}
    )

    rows = list_layer_changes(JobResult.from_report(report), int8)
    assert [row.name for row in rows if row.changes == ["inverted"]] == [
        f"{name}:a",
        f"{name}:b",
        name,
    ]
    page = render_report(report, result_directory)
    assert (page.count("to 24 pixels internally"), page.count("in int8, with no further")) == (2, 1)


def test_kernel_size_reduction_is_listed_as_pruning(job_result):
    plan = Plan(name="c1", edits=[Narrow(layer="blocks.3.conv", window=1)])
    model = job_result.models_by_name["c1"].model_copy(update={"plan": plan})
    changes = {row.name: row.changes for row in list_layer_changes(job_result, model)}
    assert changes["blocks.3.conv"] == ["pruned"]


def test_layer_changes_are_relative_to_the_baseline(job_result):
    model = job_result.models_by_name["c1"]
    extra = model.layers[1].model_copy(update={"name": "extra"})
    model = model.model_copy(update={"layers": [*model.layers[:2], extra, *model.layers[2:]]})
    changes = {row.name: row.changes for row in list_layer_changes(job_result, model)}
    assert list(changes.items())[:5] == [
        ("blocks.0.conv", ["widened", "Volterra"]),
        ("blocks.1.conv", ["pruned"]),
        ("extra", ["added"]),
        ("blocks.2.conv", ["pruned"]),
        ("blocks.3.conv", []),
    ]
    assert (changes["blocks.13.conv"], changes["blocks.16.conv"]) == (["dropped"], ["grouped"])


def test_intervals_are_offset_by_the_baseline_and_a_collapsed_model_is_an_outlier(job_result):
    overrides = {"name": "collapsed", "val_score": 0.3, "val_interval": (-0.7, -0.5)}
    collapsed = job_result.models[1].model_copy(update=overrides)
    points = plots.build_frontier_data(
        replace(job_result, models=[*job_result.models, collapsed]), str
    )["points"]
    assert points[-1]["val"] == pytest.approx({"score": 0.3, "low": 0.2, "high": 0.4})
    assert [point["isOutlier"] for point in points] == [False] * 5 + [True]


def test_large_confusion_matrix_keeps_the_classes_with_errors():
    cells = [(label, label, 5) for label in range(1000)] + [(998, 500, 3)]
    matrix = plots.build_confusion_data(
        list(map(str, range(1000))), Detail(recall=[], precision=[], confusion=cells)
    )
    row, column = matrix["labels"].index("998"), matrix["labels"].index("500")
    assert len(matrix["labels"]) == plots.MAX_CONFUSION_CLASSES
    assert (row, column, 3) in matrix["cells"]
    assert matrix["totals"][row] == 8


def test_number_formats_round_correctly():
    assert [formatting.format_si(value) for value in (999, 999_999, 11_180_000)] == [
        "999",
        "1.00 M",
        "11.2 M",
    ]
    assert [formatting.format_score_delta(delta) for delta in (-0.0001, 0.012)] == ["0.0", "+1.2"]
    assert formatting.format_significant(0.000123456) == "0.000123"
