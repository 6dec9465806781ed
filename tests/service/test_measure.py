"""`netlathe measure`, with only the packages that the docs tell a device to install."""

import json
import subprocess
import sys

import pytest

from netlathe.report import ModelReport, Report
from netlathe.search.frontier import explain_unmet_goal
from netlathe.spec import JobSpec
from netlathe.target import Target
from support.fake_worker import ANALYSIS, DATA
from tests.onnx_models import write_onnx_model

BLOCKED_MODULES = (
    "torch timm scipy sklearn PIL pyarrow sqlalchemy fastapi celery httpx yaml fsspec psutil"
)
BLOCKED_MODULES += " safetensors ruamel tenacity"
DEVICE_SCRIPT = f"""
import sys
sys.modules.update(dict.fromkeys({BLOCKED_MODULES.split()}))
from netlathe_service.cli import main
main()
"""


@pytest.fixture
def measure(tmp_path):
    def run_command(*arguments):
        command = [sys.executable, "-c", DEVICE_SCRIPT, "measure", *arguments]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert "Traceback" not in process.stderr, process.stderr
        return process

    return run_command


@pytest.fixture
def result(tmp_path):
    """A result whose candidate was reported as slower, though it has a thousandth of the MACs."""

    def write_model(name, width, latency_ms, params):
        write_onnx_model(tmp_path / "result" / name / "model.onnx", width)
        metrics = {"params": params, "macs": 1, "file_bytes": 1, "latency_ms": latency_ms}
        return ModelReport(name=name, onnx=f"{name}/model.onnx", val_score=0.9, **metrics)

    baseline, small = write_model("baseline", 256, 1, 10), write_model("c1", 8, 2, 10)
    spec = JobSpec(model="m", dataset="d", goal={}, target={"batch": 2})
    report = Report(
        netlathe_version="0",
        spec=spec,
        metric="top1",
        labels=DATA.labels,
        recommended="baseline",
        goal_met=False,
        baseline=baseline,
        candidates=[small.model_copy(update={"on_frontier": False})],
        hardware="a server",
        seconds=1,
        data=DATA,
        analysis=ANALYSIS,
        notes=["A note.", explain_unmet_goal(baseline, baseline, spec.goal)],
    )
    (tmp_path / "result" / "report.json").write_text(report.model_dump_json())
    return tmp_path / "result"


def test_result_is_remeasured_into_a_separate_report(measure, result, tmp_path):
    before = {file: file.read_bytes() for file in result.rglob("*") if file.is_file()}
    process = measure("result", "--name", "pi", "--costs", "pi.json")
    assert process.returncode == 0, process.stderr
    assert all(file.read_bytes() == content for file, content in before.items())

    report = Report.model_validate_json((result / "report-pi.json").read_bytes())
    assert (report.recommended, report.goal_met) == ("c1", True)
    assert [model.on_frontier for model in report.models] == [False, True]
    assert report.baseline.peak_activation_bytes == 2 * 4 * 3 * 256 * 8 * 8
    assert report.notes == [
        "A note.",
        "Timed again after the job, which chose baseline by: a server.",
    ]
    assert report.hardware in (result / "report-pi.html").read_text(encoding="utf-8")
    target = Target(costs=json.loads((tmp_path / "pi.json").read_bytes()))
    assert (target.batch, target.costs.hardware) == (2, report.hardware)


def test_user_file_with_the_report_name_is_kept(measure, result):
    (result / "report-measured.html").write_text("user file")
    process = measure("result")
    assert process.returncode == 2 and "report-measured.html" in process.stderr
    assert (result / "report-measured.html").read_text() == "user file"


def test_single_model_is_measured(measure, result):
    measurement = json.loads(measure("result/c1", "--batch", "3", "--json").stdout)
    assert measurement["latency_ms"] > 0
    assert measurement["peak_activation_bytes"] == 3 * 4 * 3 * 8 * 8 * 8
    assert "batch 3" in measurement["hardware"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["."], "give a job's result"),
        (["result/report.json"], "give a model.onnx"),
        (["result", "--costs", "result/report.json"], "give a new file"),
        (["result", "--name", "../report"], "no path separator"),
        (["result", "--threads", "256"], "256 threads"),
    ],
)
def test_bad_input_exits_2_with_one_line(measure, result, arguments, expected):
    process = measure(*arguments)
    assert (process.returncode, len(process.stderr.splitlines())) == (2, 1)
    assert expected in process.stderr
