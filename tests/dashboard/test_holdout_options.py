"""The holdout dataset and its alternative, on the new-job form and on the command line."""

import shlex
import subprocess

import pytest
from playwright.sync_api import expect

from netlathe_service.cli.reports import print_inspection
from netlathe_service.dashboard import job_form
from netlathe_service.schemas import JobRequest
from netlathe_service.store import job_views, leases, transitions
from netlathe_service.store.keys import ADMIN
from support.processes import ADMIN_KEY, NETLATHE_COMMAND, build_environment, wait_until
from tests.dashboard.browser import click_and_wait_for_load
from tests.dashboard.replay import build_inspection, complete_inference_request

INPUTS = {"model": "timm:resnet18", "dataset": "sample:digits"}
CHECKBOX = "The model was not trained on any image"
NOTE = "The outputs are in <i>alphabetical order."


def list_specs(backend):
    return [job.spec for job in job_views.list_jobs(backend.db, ADMIN).items]


def start_command(arguments, url, tmp_path):
    variables = build_environment(NETLATHE_API_KEY=ADMIN_KEY, NETLATHE_HOME=tmp_path / "cli")
    command = [*NETLATHE_COMMAND, *arguments, "--server", url]
    return subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE, text=True)


def test_form_asks_for_a_holdout_and_starts_only_with_one(page, backend):
    page.goto("/new")
    question, start = page.locator("#holdout-question"), page.get_by_text("Start job")
    expect(question).to_be_hidden()
    page.get_by_label("Model", exact=True).fill(INPUTS["model"])
    page.get_by_label("Dataset", exact=True).fill(INPUTS["dataset"])
    page.keyboard.press("Tab")
    complete_inference_request(
        backend, inspection=build_inspection(needs_holdout=True, notes=[NOTE])
    )
    expect(question).to_be_visible()
    expect(page.locator("#inspection")).to_contain_text(NOTE)
    expect(page.locator("#commands")).to_be_hidden()
    start.click()
    expect(question).to_be_focused()
    assert list_specs(backend) == []

    archive = {"name": "new.zip", "mimeType": "application/zip", "buffer": b"holdout"}
    page.get_by_label("Upload a holdout dataset").set_input_files(archive)
    holdout = complete_inference_request(backend, inspection=build_inspection()).holdout_dataset
    assert holdout.startswith("upload:")
    expect(question).to_be_hidden()
    expect(page.locator("#cli")).to_contain_text(f"--holdout-dataset {holdout}")

    page.get_by_label(CHECKBOX).check()
    expect(page.get_by_label(CHECKBOX)).to_have_accessible_description(
        "Clear this checkbox or the holdout dataset: they exclude each other."
    )
    page.get_by_label(CHECKBOX).uncheck()
    start.click()
    expect(page.locator("#state")).to_have_text("queued")
    [job] = job_views.list_jobs(backend.db, ADMIN).items
    assert job.spec.holdout_dataset == holdout
    page.goto(f"/new?like={job.id}")
    expect(page.get_by_label("Holdout dataset", exact=True)).to_have_value(holdout)


def test_job_that_failed_for_a_holdout_leads_to_the_question(page, backend):
    job_id = backend.submit_request(ADMIN, JobRequest(**INPUTS))
    lease = leases.claim_step(backend.db, "replay", ["cpu"], 600)
    error = "give --holdout-dataset or --assume-no-train-overlap"
    transitions.fail_job(backend.db, lease, error, bad_input=True)
    page.goto("/")
    expect(page.get_by_role("link", name="Needs a holdout dataset")).to_be_visible()
    page.goto(f"/jobs/{job_id}")
    click_and_wait_for_load(page, page.get_by_role("link", name="Give a holdout dataset"))
    question = page.locator("#holdout-question")
    expect(question).to_be_in_viewport()
    page.get_by_text("Start job").click()  # no worker has completed the inspection
    expect(question).to_be_focused()
    page.get_by_label(CHECKBOX).check()
    page.get_by_text("Start job").click()
    expect(page.locator("#state")).to_have_text("queued")
    assert [spec.assume_no_train_overlap for spec in list_specs(backend)] == [True, False]
    page.goto(f"/new?like={page.url.rpartition('/')[2]}")
    expect(page.get_by_label(CHECKBOX)).to_be_checked()


@pytest.mark.parametrize(
    "option", [{"holdout_dataset": "hf:a/b"}, {"assume_no_train_overlap": True}]
)
def test_shown_command_submits_the_option(backend, url, tmp_path, option):
    command = job_form.build_commands(INPUTS | option, url)["cli"].replace("\\\n", "")
    with start_command(shlex.split(command)[1:-2], url, tmp_path) as process:
        [spec] = wait_until(lambda: list_specs(backend), "a job")
        process.kill()
    assert spec == JobRequest(**INPUTS, **option).to_spec()


def test_inspect_sends_the_option_and_prints_the_question_and_notes(backend, url, tmp_path):
    arguments = ["inspect", *INPUTS.values(), "--holdout-dataset", "hf:a/b"]
    with start_command(arguments, url, tmp_path) as process:
        inspection = build_inspection(needs_holdout=True, notes=[NOTE])
        assert (
            complete_inference_request(backend, inspection=inspection).holdout_dataset == "hf:a/b"
        )
        output = process.stdout.read()
    assert process.returncode == 0
    assert NOTE in output
    assert "Needs a holdout dataset" in output and "--assume-no-train-overlap" in output


@pytest.mark.parametrize(
    ("split", "available_count", "expected"),
    [
        ("all", 500, "all 500 images"),
        ("val", 9000, "a random sample of 500 of the 9,000 validation images"),
    ],
)
def test_inspect_names_the_images_that_it_scored(capsys, split, available_count, expected):
    counts = {"scored_image_count": 500, "available_image_count": available_count}
    print_inspection(build_inspection(scored_split=split, **counts), has_dataset=True)
    assert f"scores 95.00% on {expected}\n" in capsys.readouterr().out
