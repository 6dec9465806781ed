"""Restore a database dump together with a copy of the storage that was made later."""

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from netlathe_service.clients.local import LocalClient
from netlathe_service.orchestration.backend import Backend
from netlathe_service.schemas import JobView
from netlathe_service.settings import Settings
from netlathe_service.store import job_details
from netlathe_service.store.keys import ADMIN
from support.processes import find_program
from tests.worker.step_runner import read_files, run_steps


@dataclass(frozen=True)
class Backup:
    """A finished job's home, and dumps from before its steps, by step name."""

    job: JobView
    home: Path
    dumps: dict[str, bytes]


@pytest.fixture(scope="module")
def backup(postgres, minimal_job, get_child, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    url = postgres.create_database()
    dumps = {}
    backend = Backend(Settings(home=home, database_url=url))
    client = LocalClient(backend)
    job_id = client.submit(**minimal_job).id
    while not client.job(job_id).ended:
        states = get_step_states(backend, job_id)
        [name] = [name for name, state in states.items() if state == "ready"]
        dumps[name] = subprocess.check_output([find_program("pg_dump"), url])
        run_steps(backend, get_child(), max_count=1)
    job = client.job(job_id)
    assert job.state == "succeeded", job.error
    backend.db.close()
    return Backup(job, home, dumps)


@pytest.fixture
def restore_backup(backup, postgres, tmp_path):
    backends = []

    def restore_before_step(next_step):
        url = postgres.create_database()
        command = [find_program("psql"), "-v", "ON_ERROR_STOP=1", url]
        subprocess.run(command, input=backup.dumps[next_step], check=True, capture_output=True)
        shutil.copytree(backup.home, tmp_path / "home")
        backends.append(Backend(Settings(home=tmp_path / "home", database_url=url)))
        return backends[-1]

    yield restore_before_step
    for backend in backends:
        backend.db.close()


def get_step_states(backend, job_id):
    return {step.name: step.state for step in job_details.list_steps(backend.db, ADMIN, job_id)}


@pytest.mark.parametrize("next_step", ["prepare", "export-int8", "finalise"])
def test_result_that_finished_after_the_dump_is_adopted(
    backup, restore_backup, get_child, next_step
):
    backend, job_id = restore_backup(next_step), backup.job.id
    client = LocalClient(backend)
    if next_step == "finalise":
        client.retry(client.cancel(job_id).id)
    run_steps(backend, get_child())
    job = client.job(job_id)
    assert (job.state, job.outcome) == ("succeeded", backup.job.outcome), job.error
    assert read_files(backend.storage.get_local_path("jobs")) == read_files(
        backup.home / "storage/jobs"
    )
    assert get_step_states(backend, job_id) == dict.fromkeys(backup.dumps, "succeeded")
    assert (
        job_details.get_intermediate_results(backend.db, ADMIN, job_id).data
        == client.report(job_id).data
    )
    assert job.outcome.goal_status == client.report(job_id).goal_status


def test_missing_inputs_are_recomputed_and_a_failure_deletes_no_result(
    backup, restore_backup, get_child, tmp_path
):
    backend, job_id = restore_backup("finalise"), backup.job.id
    client = LocalClient(backend)
    result_directory = backend.storage.get_local_path(f"jobs/{job_id}/finalise/1")
    model_bytes = (result_directory / "baseline/model.onnx").read_bytes()
    (result_directory / "baseline/model.onnx").write_bytes(model_bytes[:100])
    truncated_result = read_files(result_directory)
    backend.storage.get_local_path("uploads").rename(tmp_path / "uploads")
    run_steps(backend, get_child())
    assert "does not exist" in client.job(job_id).error
    assert read_files(result_directory) == truncated_result

    (tmp_path / "uploads").rename(backend.storage.get_local_path("uploads"))
    client.retry(job_id)
    run_steps(backend, get_child(), max_count=2)
    [pixels_path] = backend.storage.get_local_path("jobs").rglob("pixels.u8")
    pixels_path.write_bytes(pixels_path.read_bytes()[:100])
    run_steps(backend, get_child())
    assert get_step_states(backend, job_id) == dict.fromkeys(backup.dumps, "succeeded")
    assert sum("recomputing" in event.text for event in client.events(job_id)) == 2
    downloaded = client.download(job_id, tmp_path / "download")
    assert (downloaded / "baseline/model.onnx").read_bytes() == model_bytes


def test_attempt_never_writes_to_an_existing_directory(backup, restore_backup, get_child):
    backend, job_id = restore_backup("prepare"), backup.job.id
    job_directory = backend.storage.get_local_path(f"jobs/{job_id}")
    (job_directory / "finalise").rename(job_directory / "prepare")
    existing_files = read_files(job_directory)
    shutil.rmtree(backend.storage.get_local_path("uploads"))
    run_steps(backend, get_child())
    assert LocalClient(backend).job(job_id).state == "failed"
    assert read_files(job_directory) == existing_files
