"""The goal status, and what qualifies a model's scores, on the pages, in the CLI and in CSV."""

import csv
import re
import sys

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from netlathe.export import predict
from netlathe.plan import Recipe
from netlathe.report import Prediction, Report
from netlathe_service.cli.listing import print_jobs
from netlathe_service.cli.reports import print_predictions, print_report
from netlathe_service.rendering.report_page import render_report
from netlathe_service.rendering.snippets import build_threshold_snippet
from netlathe_service.reporting.batch_summary import build_summary_csv
from netlathe_service.schemas import BatchRequest, JobRequest
from netlathe_service.store import job_views
from netlathe_service.store.keys import ADMIN
from tests.dashboard.browser import download_file, export_table
from tests.dashboard.replay import JobReplay, complete_inference_request, write_fake_result

LABELS = ("cat", "<b>dog", "eel")
EXPLANATION = "On test, c2 loses 2.0 points."
SPLITS_CSV = "file,dataset,split\ncat/1.png,dataset,train\n"


def write_result(directory, goal_status):
    """Write a result that selects c2, which has class thresholds. c3 is untrained."""
    write_fake_result(directory, LABELS)
    report = Report.model_validate_json((directory / "report.json").read_bytes())
    report.recommended, report.goal_status = "c2", goal_status
    report.goal_met = goal_status != "not_met"
    report.goal_explanation = None if goal_status == "met" else EXPLANATION
    report.unpredicted_classes = list(LABELS[1:])
    report.candidates[1].class_thresholds = {"<b>dog": 0.125}
    report.candidates[1].recipe = Recipe(stages=(5, 5), epochs=2)
    report.candidates[2].recipe = Recipe(stages=(), epochs=0)
    (directory / "report.json").write_text(report.model_dump_json())
    (directory / "splits.csv").write_text(SPLITS_CSV)
    (directory / "c2" / "model.pt2").touch()
    return report


def read_lines(capsys):
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(
    ("goal_status", "marker", "role", "expected"),
    [
        ("met", "*", "recommended", "Goal met."),
        ("inconclusive", "*", "recommended", f"Goal inconclusive. {EXPLANATION}"),
        ("not_met", "~", "nearest", f"Goal not met. {EXPLANATION}"),
    ],
)
def test_cli_table_follows_goal_status(tmp_path, capsys, goal_status, marker, role, expected):
    print_report(write_result(tmp_path, goal_status), tmp_path)
    lines = read_lines(capsys)
    assert expected in lines
    assert [line[:4] for line in lines if re.match(r"[*~] c\d", line)] == [f"{marker} c2"]
    assert lines[-1] == f"{role.capitalize()} model: {tmp_path}/c2/model.onnx"
    assert any("recommended" in line.lower() for line in lines) == (role == "recommended")
    assert re.findall(r"(\w+) \(untrained\)", "\n".join(lines)) == ["c3"]
    assert "On validation, the baseline never predicts 2 classes: <b>dog, eel." in lines
    assert "Class thresholds of c2: <b>dog at 0.125" in lines
    assert f"Splits: {tmp_path}/splits.csv" in lines


def test_cli_explains_a_missed_goal_of_release_0_1_0_once(result_directory, capsys):
    report = Report.model_validate_json((result_directory / "report.json").read_bytes())
    note = "No model that is cheaper than the baseline meets the goal."
    print_report(report.model_copy(update={"goal_met": False, "notes": [note]}))
    assert [line for line in read_lines(capsys) if note in line] == [f"Goal not met. {note}"]


def test_lists_and_batch_csv_follow_goal_status(page, backend, tmp_path, capsys, result_directory):
    statuses = ["met", "inconclusive", "not_met"]
    directories = [tmp_path / status for status in statuses]
    for directory in directories:
        spec = write_result(directory, directory.name).spec
    request = JobRequest(**dict(spec) | {"goal": {}})
    batch_id = backend.submit_request(ADMIN, BatchRequest(jobs=[request] * 4))
    jobs = job_views.list_jobs(backend.db, ADMIN).items[::-1]
    for job, directory in zip(jobs, [*directories, result_directory], strict=True):
        JobReplay(backend, directory, job_id=job.id).run_to_completion()

    rows = list(csv.DictReader(build_summary_csv(backend.db, ADMIN, batch_id).splitlines()))
    assert list(rows[0])[-2:] == ["error", "goal_status"]
    assert [row["goal_status"] for row in rows] == [*statuses, ""]

    jobs = job_views.list_jobs(backend.db, ADMIN).items[::-1]
    assert [job.goal_missed for job in jobs] == [False, False, True, False]  # exit status 3
    print_jobs(jobs)
    suffixes = [line.rpartition("points")[2] for line in read_lines(capsys)[1:]]
    assert suffixes == ["", "; goal inconclusive", "; goal not met", ""]

    page.goto("/")
    expected = [r"points\s*$", "goal was not met", "points inconclusive", r"points\s*$"]
    expect(page.locator("#jobs-table td.prose")).to_have_text(list(map(re.compile, expected)))


def test_report_page_calls_a_model_that_misses_the_goal_the_nearest(page, tmp_path):
    directory = tmp_path / "result"
    report = write_result(directory, "not_met")
    (directory / "report.html").write_text(render_report(report, directory), encoding="utf-8")
    page.goto((directory / "report.html").as_uri())
    expect(page.locator("#selection h2")).to_have_text(EXPLANATION)
    expect(page.locator("#selection")).to_contain_text("never predicts 2 classes: <b>dog, eel.")
    statuses = {row["Model"]: row["Status"] for row in export_table(page, "models")}
    assert statuses["c2"] == "nearest"
    assert [name for name, status in statuses.items() if "untrained" in status] == ["c3"]
    expect(page.locator("#frontier .scatterlayer .point")).to_have_count(5)
    traces = page.evaluate("document.querySelector('#frontier .plot').data")
    point_counts = {trace.get("name"): len(trace["x"]) for trace in traces}
    assert (point_counts["recommended"], point_counts["nearest"]) == (0, 1)
    assert "recommended" not in page.locator("main").inner_text().lower()

    page.locator("#model-c2 a").click()
    expect(page.locator("#summary .badge")).to_have_text(["nearest", "goal not met"])
    expect(page.locator("#summary")).to_contain_text(EXPLANATION)
    expect(page.locator("#summary")).to_contain_text("Class thresholds: <b>dog at 0.125.")
    expect(page.locator("#apply-thresholds")).to_contain_text("thresholds = {1: 0.125}")
    assert "recommended" not in page.locator("main").inner_text().lower()

    page.get_by_role("link", name="Overview").click()
    page.locator("#model-c3 a").click()
    expect(page.locator("#summary")).to_contain_text("c3 is untrained")
    page.get_by_role("link", name="Data").click()
    expect(page.get_by_role("link", name="splits.csv")).to_have_attribute("href", "splits.csv")


def test_job_pages_show_status_splits_and_the_thresholded_label(
    page, backend, tmp_path, result_directory
):
    write_result(tmp_path / "result", "inconclusive")
    job = JobReplay(backend, tmp_path / "result").run_to_completion()
    page.goto(f"/jobs/{job.id}")
    expect(page.locator("#selection .eyebrow")).to_contain_text("Recommended goal inconclusive")
    expect(page.locator("#selection")).to_contain_text(EXPLANATION)

    page.goto(f"/jobs/{job.id}/models/c2")
    expect(page.locator("#summary .badge")).to_have_text(["recommended", "goal inconclusive"])
    Image.new("RGB", (8, 8)).save(tmp_path / "image.png")
    for predicted, expected in ((["<b>dog"], "<b>dog"), ([], "no label")):
        page.get_by_label("Choose an image").set_input_files(tmp_path / "image.png")
        labels = [("<b>dog", 0.2), ("cat", 0.4)]
        complete_inference_request(
            backend, prediction=Prediction(image="", labels=labels, predicted=predicted)
        )
        expect(page.locator("#predicted")).to_have_text(f"Predicted: {expected}")
        expect(page.locator(".top-predictions .predicted")).to_have_count(len(predicted))

    page.goto(f"/jobs/{job.id}/data")
    assert (
        download_file(page, page.get_by_role("link", name="splits.csv")).read_text() == SPLITS_CSV
    )
    page.goto(f"/jobs/{JobReplay(backend, result_directory).run_to_completion().id}/data")
    expect(page.locator("#classes-table")).to_be_visible()
    expect(page.get_by_role("link", name="splits.csv")).to_have_count(0)


def test_cli_prints_only_the_predicted_labels(capsys):
    print_predictions(
        [
            Prediction(image="1.png", labels=[("crack", 0.2), ("ok", 0.8)], predicted=["crack"]),
            Prediction(image="2.png", labels=[("a", 0.9), ("b", 0.3)], predicted=["a", "b"]),
            Prediction(image="3.png", labels=[("a", 0.4), ("b", 0.1)], predicted=[]),
        ]
    )
    expected = ["1.png crack 20.0%", "2.png a 90.0%", "2.png b 30.0%", "3.png (no label)"]
    assert read_lines(capsys)[1:] == expected


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("classification", [1, 0]),
        ("multilabel", [[True, True, False], [True, False, False]]),
        ("segmentation", [[[1, 0]]]),
    ],
)
def test_pytorch_snippet_applies_class_thresholds(tmp_path, monkeypatch, task, expected):
    import torch

    images = torch.tensor([[0.5, -1.0, -2.0], [0.5, -4.0, -2.0]])  # also the logits
    if task == "segmentation":
        images = images.T.reshape(1, 3, 1, 2)
    program = torch.export.export(torch.nn.Identity(), (images,))
    torch.export.save(program, tmp_path / "model.pt2")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "predict", predict)
    variables = {"images": images}
    exec(build_threshold_snippet({"<b>dog": 0.125}, LABELS, task), variables)
    np.testing.assert_array_equal(variables["predicted"], expected)
