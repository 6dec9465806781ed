"""The `netlathe` command, run as a process."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from netlathe_service import Client
from netlathe_service.store import transitions
from support.fake_worker import JOB, claim_step, run_ready_steps, run_step
from support.processes import ADMIN_KEY, NETLATHE_COMMAND, build_environment
from tests.onnx_models import write_onnx_model


@pytest.fixture
def netlathe(tmp_path):
    def run_command(*arguments, **variables):
        variables = build_environment(
            NETLATHE_API_KEY=ADMIN_KEY, **{"NETLATHE_HOME": tmp_path / "cli-home"} | variables
        )
        process = subprocess.run(
            [*NETLATHE_COMMAND, *arguments],
            env=variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert "Traceback" not in process.stderr, process.stderr
        return process

    return run_command


@contextmanager
def run_fake_worker(backend, should_crash=lambda lease: False):
    """Complete or crash every ready step in a thread, while a command waits."""
    stop_event = threading.Event()

    def process_steps():
        while not stop_event.wait(0.01):
            if not (lease := claim_step(backend)):
                continue
            if should_crash(lease):
                transitions.record_crash(backend.db, lease, "simulated crash", max_crashes=1)
                continue
            try:
                run_step(backend, lease)
            except Exception as error:  # fail the job, or the command would wait forever
                transitions.record_crash(backend.db, lease, repr(error), max_crashes=1)
                raise

    with ThreadPoolExecutor() as executor:
        future = executor.submit(process_steps)
        try:
            yield
        finally:
            stop_event.set()
        future.result()


def is_candidate_step(lease):
    return lease.step.startswith("candidate")


@pytest.mark.parametrize(
    "arguments, expected",
    [
        (["timm:resnet18"], "a MODEL and a DATASET"),
        (["timm:resnet18", "missing.zip"], "missing.zip does not exist"),
        (["timm:resnet18", "sample:digits", "--operations", "narow"], "operations.0"),
        (["timm:resnet18", "sample:digits", "--minutes", "nan"], "budget.minutes"),
        (["timm:resnet18", "sample:digits", "--spec", "typo.json"], "did you mean 'budget'"),
        (["timm:resnet18", "sample:digits", "--spec", "missing.json"], "cannot read"),
        (
            ["timm:resnet18", "sample:digits", "--out", "typo.json"],
            "cannot create the output",
        ),
        (["timm:resnet18", "sample:digits", "--image-size", "1x2x3"], "as 48x96"),
        (["timm:resnet18", "sample:digits", "--costs", "typo.json"], "measure --costs"),
        (["old/c1", "sample:digits", "--out", "old"], "would change the job's input old/c1"),
        (["timm:resnet18", "sample:digits", "--server", "localhost"], "http://"),
    ],
)
def test_bad_input_exits_2_with_one_line(netlathe, tmp_path, arguments, expected):
    (tmp_path / "typo.json").write_text('{"budgit": {}}')
    (tmp_path / "old/c1").mkdir(parents=True)
    (tmp_path / "old/report.json").touch()
    process = netlathe("refine", *arguments)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1)
    assert expected in process.stderr
    assert not (tmp_path / "result").exists()


@pytest.mark.parametrize(
    "goal, should_crash, status",
    [
        ([], is_candidate_step, 0),
        (["--max-accuracy-drop", "0"], is_candidate_step, 3),
        (["--max-accuracy-drop", "0"], lambda lease: False, 0),
        ([], lambda lease: True, 1),
    ],
)
def test_refine_exit_status(netlathe, server, tmp_path, goal, should_crash, status):
    backend, url = server
    job = ["timm:resnet18", "sample:digits", "--candidates", "1", "--operations", "narrow", *goal]
    with run_fake_worker(backend, should_crash):
        process = netlathe("refine", *job, "--server", url, "--json")
    assert process.returncode == status
    if status != 1:
        assert json.loads(process.stdout) == json.loads(
            (tmp_path / "result/report.json").read_text()
        )


def test_options_override_the_spec_file_and_the_cost_table_reaches_the_server(
    netlathe, server, tmp_path
):
    backend, url = server
    write_onnx_model(tmp_path / "model.onnx", 8)
    assert netlathe("measure", "model.onnx", "--batch", "2", "--costs", "pi.json").returncode == 0
    (tmp_path / "job.json").write_text(json.dumps(JOB | {"goal": {"max_macs": 5000}}))
    options = "--spec job.json --candidates 1 --costs pi.json --maximize accuracy --fence a,b.*"
    options += " --disturb-label on --volterra off --std 0.5 --group-by patient"
    options += " --task segmentation --metric miou --ignore-index 0"
    with run_fake_worker(backend):
        process = netlathe("refine", *options.split(), "--server", url, "--json")
    spec = json.loads(process.stdout)["spec"]
    assert spec["target"]["costs"] == json.loads((tmp_path / "pi.json").read_bytes())
    assert spec["target"]["batch"] == 2
    assert (spec["goal"]["maximize"], spec["goal"]["max_macs"]) == ("accuracy", 5000)
    assert (spec["training"]["disturb_label"], spec["training"]["volterra"]) == (0.1, False)
    assert (spec["fence"], spec["group_by"]) == (["a", "b.*"], "patient")
    assert spec["preprocessing"]["std"] == [0.5]
    assert (spec["task"], spec["metric"], spec["ignore_index"]) == ("segmentation", "miou", 0)


def test_batch_is_idempotent_and_reports_failure_in_its_exit_status(netlathe, server, tmp_path):
    backend, url = server
    (tmp_path / "nightly.json").write_text(json.dumps([JOB, JOB | {"seed": 1}]))
    command = ["batch", "nightly.json", "--server", url, "--idempotency-key"]
    batch = netlathe(*command, "monday").stdout.strip()
    with run_fake_worker(backend):
        process = netlathe(*command, "monday", "--wait", "--csv", "out/summary.csv")
    assert process.returncode == 0 and f"Batch {batch}: 2 succeeded" in process.stdout
    assert len((tmp_path / "out/summary.csv").read_text().splitlines()) == 3
    assert netlathe("download", batch, "--server", url, "--out", "all").returncode == 0
    assert len(list((tmp_path / "all").glob("*/report.json"))) == 2
    with run_fake_worker(backend, lambda lease: True):
        assert netlathe(*command, "tuesday", "--wait").returncode == 1


def test_jobs_show_and_cancel_escape_user_text(netlathe, server):
    backend, url = server
    client, name = Client(url, ADMIN_KEY), "[red]:smile:[/x] {0}"
    succeeded_job = client.submit(**JOB, name=name)
    run_ready_steps(backend)
    failed_job = client.submit(**JOB)
    transitions.fail_job(backend.db, claim_step(backend), "no class \x1b[2J", bad_input=True)
    output = netlathe("jobs", NETLATHE_SERVER=url).stdout
    assert name in output and "no class \\x1b[2J" in output
    assert "3.0x faster, 3.0x smaller" in netlathe("show", succeeded_job.id, "--server", url).stdout
    assert "queued" in netlathe("retry", failed_job.id, "--server", url, "--json").stdout
    assert netlathe("cancel", failed_job.id, "--server", url).stdout.split()[1] == "cancelled"
    assert netlathe("show", "nothing", "--server", url).returncode == 2


def test_keys_are_managed_without_a_server(netlathe):
    new_key = json.loads(netlathe("keys", "create", "Ada", "--json").stdout)
    assert netlathe("keys", "revoke", new_key["id"]).returncode == 0
    [key] = json.loads(netlathe("keys", "list", "--json").stdout)
    assert key["owner"] == "ada" and key["revoked_at"]


@pytest.mark.parametrize(
    "variables, status, expected",
    [
        ({"NETLATHE_LEASE_SECONDS": "soon"}, 2, "lease_seconds"),
        ({"NETLATHE_BROKER_URL": ":hunter2@localhost"}, 2, "redis://"),
        ({"NETLATHE_DATABASE_URL": "mysql://x"}, 2, "postgresql://"),
        ({"NETLATHE_DATABASE_URL": "postgresql://u:hunter2@127.0.0.1:1/x"}, 1, "cannot be used"),
    ],
)
def test_invalid_setting_is_named_in_the_error(netlathe, variables, status, expected):
    process = netlathe("migrate", **variables)
    assert (
        process.returncode == status
        and expected in process.stderr
        and "hunter2" not in process.stderr
    )


@pytest.mark.parametrize("is_remote, unused_module", [(True, "sqlalchemy"), (False, "httpx")])
def test_client_commands_import_only_their_dependencies(netlathe, server, is_remote, unused_module):
    backend, url = server
    job = Client(url, ADMIN_KEY).submit(**JOB).id
    run_ready_steps(backend)
    variables = {"NETLATHE_SERVER": url} if is_remote else {"NETLATHE_HOME": backend.settings.home}
    process = netlathe("download", job, PYTHONPROFILEIMPORTTIME=1, **variables)
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0 and "typer" in imported_modules
    assert not {"torch", "numpy", "fastapi", "celery", "alembic", unused_module} & imported_modules
