"""The commands that write files follow the output policy."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from netlathe.errors import InputError
from netlathe_service import Client
from netlathe_service.cli.job_runner import run_job
from netlathe_service.clients.batch_output import download_batch, write_summary
from support.fake_worker import JOB, run_ready_steps
from support.processes import ADMIN_KEY, wait_until
from tests.file_trees import read_tree, write_files
from tests.service.test_cli import netlathe  # noqa: F401


@pytest.fixture
def client(server):
    with Client(server[1], ADMIN_KEY) as client:
        yield client


def test_commands_refuse_before_submitting(netlathe, server, client, tmp_path):  # noqa: F811
    files = {"baseline/model.onnx": b"source", "report.html": b"user", "labels.csv": b"id,label"}
    write_files(tmp_path / "proj", files)
    (tmp_path / "batch.json").write_text(json.dumps([JOB]))
    for arguments, expected_path in [
        ("refine proj/baseline/model.onnx sample:digits --out proj", "proj/baseline/model.onnx"),
        ("refine timm:a sample:digits --out proj", "proj/baseline/model.onnx"),
        ("batch batch.json --csv proj/labels.csv", "proj/labels.csv"),
    ]:
        process = netlathe(*arguments.split(), "--server", server[1])
        assert process.returncode == 2 and expected_path in process.stderr
    assert read_tree(tmp_path / "proj") == files and not list(client.jobs())


def test_file_created_during_the_job_is_kept_with_the_result(server, client, tmp_path, monkeypatch):
    def create_file_and_run_job():
        wait_until(lambda: list(client.jobs()), "the job")
        (tmp_path / "out/report.html").write_text("user")
        run_ready_steps(server[0])

    monkeypatch.setenv("NETLATHE_API_KEY", ADMIN_KEY)
    with ThreadPoolExecutor() as executor, pytest.raises(InputError, match="netlathe download"):
        executor.submit(create_file_and_run_job)
        run_job(JOB, tmp_path / "out", server[1], as_json=True)
    assert read_tree(tmp_path / "out") == {"report.html": b"user"}
    assert (client.download(next(client.jobs()).id, tmp_path / "other") / "report.json").exists()


def test_batch_download_replaces_an_earlier_batch_only(server, client, tmp_path):
    first, second = (client.submit_batch([JOB]) for _ in range(2))
    single_id, output_directory = client.submit(**JOB).id, tmp_path / "out"
    run_ready_steps(server[0])
    client.download(single_id, output_directory / single_id)
    download_batch(client, first.id, output_directory)
    download_batch(client, second.id, output_directory)
    assert {path.name for path in output_directory.glob("[!.]*")} == {
        "summary.csv",
        single_id,
        *second.jobs,
    }

    with (output_directory / "summary.csv").open("a") as file:
        file.write("a row of the user's")
    before = read_tree(output_directory)
    with pytest.raises(InputError, match=r"summary\.csv"):
        download_batch(client, first.id, output_directory)
    with pytest.raises(InputError, match=r"summary\.csv"):
        write_summary(client, first.id, output_directory / "summary.csv")
    assert read_tree(output_directory) == before
