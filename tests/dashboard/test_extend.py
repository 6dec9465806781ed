"""Extending a job: through the form, the command and the client."""

import json
import subprocess

import pytest
from playwright.sync_api import expect

from netlathe.errors import InputError
from netlathe.spec import Goal, JobSpec
from netlathe_service import Client
from netlathe_service.clients.local import LocalClient
from netlathe_service.dashboard import job_form
from netlathe_service.errors import Conflict
from support.fake_worker import JOB, run_ready_steps
from support.processes import ADMIN_KEY, NETLATHE_COMMAND, build_environment
from tests.dashboard.browser import click_and_wait_for_load
from tests.dashboard.replay import JobReplay
from tests.file_trees import read_tree
from tests.service.test_cli import run_fake_worker

PARENT_GOAL = {"max_accuracy_drop": 0.007, "max_params": 5000, "min_recall": {"cat": 0.9}}


@pytest.fixture
def client(url):
    with Client(url, ADMIN_KEY) as client:
        yield client


@pytest.fixture
def parent_id(client, backend):
    job = client.submit(**JOB, goal={"max_accuracy_drop": 0.02, "max_macs": 5000})
    run_ready_steps(backend)
    return job.id


@pytest.fixture
def netlathe(url, tmp_path):
    def run_command(*arguments):
        variables = build_environment(NETLATHE_API_KEY=ADMIN_KEY, NETLATHE_HOME=tmp_path / "cli")
        command = [*NETLATHE_COMMAND, *arguments, "--server", url]
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    return run_command


def test_form_is_prefilled_validated_and_creates_a_linked_job(
    page, backend, client, result_directory
):
    parent = JobReplay(backend, result_directory, goal=PARENT_GOAL, budget={"minutes": 3})
    page.goto(f"/jobs/{parent.id}")
    expect(page.locator("#extend")).to_have_count(0)
    parent.run_to_completion()
    page.get_by_text("Extend", exact=True).click()
    minutes = page.get_by_label("Additional minutes")
    expect(minutes).to_have_value("3")
    expect(page.get_by_label("Points of accuracy")).to_have_value("0.7")
    expect(page.get_by_label("Maximum parameters")).to_have_value("5000")
    expect(page.get_by_label("Minimum recall")).to_have_value("cat=0.9")

    minutes.fill("0")
    page.get_by_role("button", name="Start extension").click()
    expect(minutes).to_have_accessible_description("Input should be greater than 0.")
    expect(minutes).to_be_focused()

    minutes.fill("2.5")
    page.get_by_label("Objective").select_option("smallest")
    page.get_by_label("Maximum parameters").fill("")
    click_and_wait_for_load(page, page.get_by_role("button", name="Start extension"))
    extension, _ = client.jobs()
    assert page.url.endswith(f"/jobs/{extension.id}")
    assert (extension.parent_job_id, extension.spec.budget.minutes) == (parent.id, 2.5)
    assert extension.spec.goal == Goal(**PARENT_GOAL | {"minimize": "params", "max_params": None})
    click_and_wait_for_load(page, page.get_by_role("link", name=parent.id))
    expect(page.locator("#state")).to_have_text("succeeded")


def test_unchanged_form_states_no_goal_and_minutes_are_required():
    spec = JobSpec(model="timm:resnet18", dataset="sample:digits")
    form = {"goal.minimize": ["latency"], "goal.max_accuracy_drop": ["1"]}
    assert job_form.parse_extension_form(form, spec).errors.keys() == {"budget.minutes"}
    parsed = job_form.parse_extension_form(form | {"budget.minutes": ["2"]}, spec)
    assert parsed.body == {"minutes": 2, "candidates": None}


def test_command_keeps_omitted_goal_options_and_writes_the_result(
    netlathe, backend, client, parent_id, tmp_path
):
    with run_fake_worker(backend):
        options = "--minutes 2 --candidates 1 --minimize params --out more --json"
        process = netlathe("extend", parent_id, *options.split())
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == json.loads((tmp_path / "more/report.json").read_text())
    extension, _ = client.jobs()
    assert extension.spec.goal == Goal(minimize="params", max_accuracy_drop=0.02, max_macs=5000)
    assert (extension.spec.budget.minutes, extension.spec.budget.candidates) == (2, 1)
    assert f"Extends job {parent_id}" in netlathe("show", extension.id).stdout


def test_command_exits_2_before_submitting(netlathe, client, parent_id, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/report.html").write_text("user file")
    queued_id = client.submit(**JOB).id
    for arguments, expected in [
        ([parent_id, "--minutes", "0"], "minutes"),
        ([parent_id, "--minutes", "1", "--out", "mine"], "report.html"),
        ([queued_id, "--minutes", "1"], "queued"),
    ]:
        process = netlathe("extend", *arguments)
        assert (process.returncode, process.stderr.count("\n")) == (2, 1)
        assert expected in process.stderr
    assert len(list(client.jobs())) == 2
    assert read_tree(tmp_path / "mine") == {"report.html": b"user file"}
    assert not (tmp_path / "result").exists()


@pytest.mark.parametrize("is_remote", [True, False])
def test_client_extends_once_per_idempotency_key(client, backend, parent_id, is_remote):
    client = client if is_remote else LocalClient(backend)
    first, second = (
        client.extend(parent_id, 2, goal={"max_macs": None}, idempotency_key="1") for _ in range(2)
    )
    assert (second.id, second.parent_job_id) == (first.id, parent_id)
    assert first.spec.goal == Goal(max_accuracy_drop=0.02)
    with pytest.raises(Conflict):
        client.extend(first.id, 2)
    with pytest.raises(InputError, match="candidate"):
        client.extend(parent_id, 2, candidate=1)
