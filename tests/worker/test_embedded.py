"""Embedded mode, on one host without servers: `netlathe refine` and `netlathe serve`."""

import json
import os
import signal
import sqlite3
import subprocess
from contextlib import closing

import psutil
import pytest

from support.cluster import check_result_directory
from support.processes import (
    NETLATHE_COMMAND,
    Api,
    build_environment,
    filter_running_processes,
    wait_until,
)
from tests.service.fixtures import skip_unless


def test_refine_resumes_after_ctrl_c(long_job, tmp_path):
    (tmp_path / "job.json").write_text(json.dumps(long_job))
    command = [*NETLATHE_COMMAND, "refine", "--spec", "job.json"]
    variables = build_environment(NETLATHE_HOME=tmp_path / "home")
    options = {"cwd": tmp_path, "env": variables, "text": True}

    def is_training():
        with closing(sqlite3.connect(tmp_path / "home/netlathe.db")) as db:
            return db.execute("SELECT 1 FROM curve_points WHERE model = 'long'").fetchone()

    with subprocess.Popen(
        command, stderr=subprocess.PIPE, process_group=0, **options
    ) as first_process:
        wait_until(is_training, "training", errors=[sqlite3.OperationalError])
        descendants = psutil.Process(first_process.pid).children(recursive=True)
        os.killpg(first_process.pid, signal.SIGINT)
        assert "The same command resumes" in first_process.stderr.read()
    assert first_process.returncode == 130 and not filter_running_processes(descendants)

    second_process = subprocess.run(command, capture_output=True, **options)
    assert second_process.returncode == 0, second_process.stderr
    assert (
        "Resumed training long" in second_process.stderr and "prepare" not in second_process.stderr
    )
    report = check_result_directory(tmp_path / "result")
    assert second_process.stdout.splitlines()[-1].endswith(
        f"result/{report.recommended}/model.onnx"
    )
    hidden_names = {path.name for path in (tmp_path / "result").glob(".*")}
    assert hidden_names - {".netlathe-lock"} == {".netlathe-files.json"}


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount_process = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", disk])
    skip_unless(
        mount_process.returncode == 0, "a full disk needs a tmpfs, which only root may mount"
    )
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill_disk(disk):
    with (disk / "filler").open("wb", buffering=0) as filler, pytest.raises(OSError):
        while True:
            filler.write(bytes(4096))


def test_full_disk_fails_the_step_without_corruption(small_disk, short_job, long_job, tmp_path):
    """The database, the storage and the caches are all on the disk that fills."""
    home = small_disk / "home"
    server = Api(home, NETLATHE_CHECKPOINT_SECONDS=0.2)
    server.log = tmp_path / "log"
    with server, server.create_client() as client:
        earlier_job = client.wait(client.submit(**short_job).id)
        job_id = client.submit(**long_job).id
        wait_until(lambda: any(a.phase == "training long" for a in client.job(job_id).activity))
        fill_disk(small_disk)
        failed_job = client.wait(job_id)
        assert failed_job.state == "failed" and "disk is full" in failed_job.error
        check_result_directory(client.download(earlier_job.id, tmp_path / "earlier"))

        (small_disk / "filler").unlink()
        assert client.wait(client.retry(job_id).id).state == "succeeded"
        check_result_directory(client.download(job_id, tmp_path / "retried"))
        cache_hit_messages = [
            event.text for event in client.events(job_id) if "Reused" in event.text
        ]
        assert len(cache_hit_messages) == 3, (
            cache_hit_messages
        )  # the data, the baseline and the analysis

        other_client = server.create_client(client.create_key("bob").key)
        other_job = other_client.wait(other_client.submit(**short_job).id)
        assert not any("Reused" in event.text for event in other_client.events(other_job.id))
    with closing(sqlite3.connect(home / "netlathe.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_training_is_preempted_by_inference_request_and_resumes(short_job, tmp_path):
    endless_job = short_job | {"plans": [{"name": "endless", "recipe": {"epochs": 10_000}}]}
    with Api(tmp_path, NETLATHE_CHECKPOINT_SECONDS=0.2) as server, server.create_client() as client:
        child = server.find_step_process()
        job_id = client.submit(**endless_job).id
        wait_until(lambda: "training endless" in str(client.job(job_id).activity))
        assert client.inspect(**short_job).layers
        wait_until(lambda: "Resumed training endless" in str(client.events(job_id)))
        assert "Retrying:" not in str(client.events(job_id)) and server.find_step_process() == child


def test_stalled_step_is_killed_after_timeout(long_job, tmp_path):
    server = Api(tmp_path, NETLATHE_STALL_SECONDS=2, NETLATHE_MAX_CRASHES=1)
    with server, server.create_client() as client:
        child = server.find_step_process()
        job_id = client.submit(**long_job).id
        wait_until(
            lambda: any(activity.phase != "starting" for activity in client.job(job_id).activity)
        )
        child.suspend()
        assert "sent no progress event for 2 s" in client.wait(job_id).error
        assert not filter_running_processes([child])


def test_only_the_first_start_prints_a_key(tmp_path):
    server = Api(tmp_path, NETLATHE_API_KEY="")
    for _ in range(2):
        assert server.start().stop() == 0
    [key] = [
        word for word in server.log.read_text().split() if word.startswith("NETLATHE_API_KEY=")
    ]
    with server, server.create_client(key.partition("=")[2]) as client:
        [stored_key] = client.keys()
        assert stored_key.admin
