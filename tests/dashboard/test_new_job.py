"""The new-job form."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from netlathe.spec import Goal
from netlathe_service.dashboard import job_form
from netlathe_service.store import job_views
from netlathe_service.store.keys import ADMIN
from support.processes import ADMIN_KEY, build_environment, wait_until
from tests.service.fixtures import require_programs

VALID_FORM = {
    "model": ["timm:resnet18"],
    "dataset": ["sample:digits"],
    "operations": job_form.list_choices("operations"),
}


def list_jobs(backend):
    return job_views.list_jobs(backend.db, ADMIN).items


def build_file_payload(name, content):
    return {"name": name, "mimeType": "application/zip", "buffer": content}


@pytest.mark.parametrize(
    ("field", "values", "expected"),
    [
        ("model", [" "], "select a model"),
        ("dataset", ["/etc"], "NETLATHE_DATA_ROOTS"),
        ("budget.minutes", ["ten"], "valid number"),
        ("goal.max_accuracy_drop", ["100"], "under 100"),
        ("goal.max_accuracy_drop", ["nan"], "under 100"),
        ("training.disturb_label", ["2"], "less than 1"),
        ("image_size", ["64px"], "not a size"),
        ("image_size", ["4x64"], "greater than or equal to 8"),
        ("goal.min_recall", ["crack"], "crack=0.95"),
        ("goal.min_recall", ["crack=95"], "less than or equal to 1"),
        ("operations", [], "at least one"),
        ("operations", ["polish"], "narrow"),
    ],
)
def test_validation_error_is_reported_for_its_field(field, values, expected):
    errors = job_form.parse_job_form(VALID_FORM | {field: values}, []).errors
    assert errors.keys() == {field}
    assert expected in errors[field]


def test_cross_field_error_is_reported_for_the_job():
    form = VALID_FORM | {"target.runtime": ["cuda"], "target.threads": ["2"]}
    assert "leave them out for cuda" in job_form.parse_job_form(form, []).errors["job"]


def test_errors_appear_beside_their_inputs_and_values_are_kept(page, backend):
    page.goto("/new")
    page.get_by_label("Minutes").fill("0")
    page.keyboard.press("Tab")
    expect(page.get_by_label("Minutes")).to_have_accessible_description(
        "Input should be greater than 0."
    )
    page.get_by_role("button", name="Start job").click()
    model = page.get_by_label("Model", exact=True)
    expect(model).to_be_focused()
    expect(model).to_have_accessible_description("Select a model, or upload one.")

    dataset_error = page.locator("#dataset-error")
    page.get_by_label("Upload a dataset").set_input_files(
        build_file_payload("big.zip", b"0" * (10**6 + 1))
    )
    expect(dataset_error).to_contain_text("NETLATHE_MAX_UPLOAD_BYTES")
    page.get_by_label("Upload a dataset").set_input_files(build_file_payload("empty.zip", b""))
    expect(dataset_error).to_contain_text("That file is empty")
    assert list_jobs(backend) == []

    model.fill("timm:resnet18")
    page.get_by_label("Dataset", exact=True).fill("sample:digits")
    page.get_by_label("Objective").select_option("most accurate")
    expect(page.get_by_label("Points of accuracy")).to_be_hidden()
    page.get_by_label("Minutes").fill("3")
    # A slow click on the lower edge, which misses if clearing the error moves the button.
    page.get_by_role("button", name="Start job").click(delay=200, position={"x": 20, "y": 26})
    expect(page.locator("#state")).to_have_text("queued")
    [job] = list_jobs(backend)
    assert (job.spec.budget.minutes, job.spec.goal) == (3, Goal(maximize="accuracy"))


def test_upload_shows_progress_and_submission_waits_for_it(page, backend):
    page.goto("/new")
    page.get_by_label("Model", exact=True).fill("timm:resnet18")
    network = page.context.new_cdp_session(page)
    network.send("Network.enable")
    throttled = {
        "offline": False,
        "latency": 0,
        "downloadThroughput": -1,
        "uploadThroughput": 40_000,
    }
    network.send("Network.emulateNetworkConditions", throttled)
    page.get_by_label("Upload a dataset").set_input_files(
        build_file_payload("<i>.zip", b"0" * 10**6)
    )
    page.get_by_text(re.compile(r"^[1-9]\d?% sent")).wait_for()
    page.get_by_role("button", name="Start job").click()
    network.send("Network.emulateNetworkConditions", throttled | {"uploadThroughput": -1})
    expect(page.get_by_role("heading", level=1)).to_have_text("timm:resnet18 on <i>.zip")


def test_shown_commands_submit_the_same_job_as_the_form(page, backend, tmp_path):
    require_programs("curl")
    name = '-it\'s "$(touch ran)" `touch ran` \\n é'
    page.goto("/new")
    page.get_by_label("Model", exact=True).fill("timm:resnet18")
    page.get_by_label("Dataset", exact=True).fill("sample:digits")
    page.get_by_label("Objective").select_option("smallest")
    page.get_by_label("Points of accuracy").fill("0.7")
    page.get_by_label("Maximum latency").fill("2")
    page.get_by_label("Name", exact=True).fill(name)
    page.get_by_text("More options", exact=True).click()
    page.get_by_label("stretch").uncheck()
    page.get_by_label("Priority").fill("-5")
    page.get_by_label("Image size").fill("32 x 48")
    page.get_by_label("Mask value to ignore").fill("0")
    page.get_by_label("Mean").fill("0.5, 0.4, 0.3")
    page.get_by_label("Minimum recall").fill("a, b=0.9\n-x=y = 0.5")
    page.get_by_label("Batch size").fill("4")
    page.get_by_label("Pretrained models").fill("timm:a, hf:b/c")
    page.get_by_label("Augmentation").fill("none")
    page.get_by_label("Volterra convolution").select_option("off")
    expect(page.locator("#curl")).to_contain_text('"volterra": false')

    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = build_environment(
        NETLATHE_API_KEY=ADMIN_KEY, NETLATHE_HOME=tmp_path / "cli", PATH=path
    )
    for count, selector in enumerate(("#curl", "#cli"), 1):
        command = ["sh", "-c", page.locator(selector).inner_text()]
        with subprocess.Popen(command, cwd=tmp_path, env=variables) as shell:
            new_job = wait_until(
                lambda count=count: list_jobs(backend)[count - 1 :] and list_jobs(backend)[0]
            )
            page.evaluate(f"fetch('/api/v1/jobs/{new_job.id}/cancel', {{method: 'POST'}})")
            shell.wait()
    page.get_by_role("button", name="Start job").click()
    expect(page.locator("#state")).to_have_text("queued")

    submissions = [(job.name, job.priority, job.spec) for job in list_jobs(backend)]
    assert submissions == [(name, -5, submissions[0][2])] * 3
    spec, min_recall = submissions[0][2], {"a, b": 0.9, "-x=y": 0.5}
    assert spec.goal == Goal(
        minimize="params", max_accuracy_drop=0.007, max_latency_ms=2, min_recall=min_recall
    )
    assert "stretch" not in spec.operations
    assert (spec.image_size, spec.preprocessing.mean) == ((32, 48), (0.5, 0.4, 0.3))
    assert (spec.target.batch, spec.compare_with) == (4, ("timm:a", "hf:b/c"))
    assert (spec.training.augmentation, spec.ignore_index) == ((), 0)
    assert not (tmp_path / "ran").exists()

    page.goto(f"/new?like={list_jobs(backend)[0].id}")
    page.get_by_role("button", name="Start job").click()
    expect(page.locator("#state")).to_have_text("queued")
    assert [job.spec for job in list_jobs(backend)] == [spec] * 4
