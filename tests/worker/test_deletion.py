"""Deleting jobs and uploads leaves none of their data on any host."""

import pytest

from netlathe_service.clients.local import LocalClient
from netlathe_service.orchestration.backend import Backend
from netlathe_service.settings import Settings
from netlathe_service.store.keys import ADMIN
from netlathe_worker.sweeper import Sweeper
from tests.worker.step_runner import read_files, run_steps


def list_data_files(backend):
    directories = [backend.settings.home / name for name in ("cache", "mirror", "storage")]
    names = [name for directory in directories for name in read_files(directory)]
    return [name for name in names if not name.endswith("lock")]


def is_cached(backend, filename):
    return any((backend.settings.home / "cache").rglob(filename))


def prepare_and_cancel(client, backend, child, fields):
    job_id = client.submit(**fields).id
    run_steps(backend, child, max_count=1)
    return client.cancel(job_id)


def test_entries_are_deleted_with_their_last_job_and_upload(minimal_job, get_child, tmp_path):
    backend = Backend(Settings(home=tmp_path))
    client = LocalClient(backend)
    jobs = [prepare_and_cancel(client, backend, get_child(), minimal_job) for _ in range(2)]
    backend.submit_inspection(ADMIN, jobs[0].spec)
    run_steps(backend, get_child())
    client.delete(jobs[0].id)
    assert is_cached(backend, "model.onnx")
    client.delete(jobs[1].id)
    assert not is_cached(backend, "model.onnx")
    assert is_cached(backend, "pixels.u8"), "the inspection still uses the decoded images"
    for reference in (jobs[0].spec.dataset, jobs[0].spec.model):
        backend.delete_upload(ADMIN.owner, reference.removeprefix("upload:"))
    assert list_data_files(backend) == []


@pytest.mark.parametrize("cause", ["upload_deleted", "retention"])
def test_worker_on_another_host_purges_its_copies(
    minimal_job, get_child, postgres, tmp_path, cause
):
    shared_settings = {
        "database_url": postgres.create_database(),
        "storage_url": str(tmp_path / "storage"),
    }
    api_backend = Backend(Settings(home=tmp_path / "api", **shared_settings))
    keep_days = 1e-9 if cause == "retention" else None
    backend = Backend(Settings(home=tmp_path / "worker", keep_days=keep_days, **shared_settings))
    job = prepare_and_cancel(LocalClient(api_backend), backend, get_child(), minimal_job)
    upload_id = job.spec.dataset.removeprefix("upload:")
    # With S3, a worker keeps such a copy of each upload that it reads.
    upload_copy = backend.storage.mirror_directory / "uploads" / ADMIN.owner / upload_id
    upload_copy.parent.mkdir(parents=True)
    upload_copy.write_bytes(b"images")
    if cause == "upload_deleted":
        Sweeper(backend, ["cpu"]).run_sweep(idle_slot_count=0)
        api_backend.delete_upload(ADMIN.owner, upload_id)
    assert is_cached(backend, "pixels.u8") and upload_copy.exists()
    Sweeper(backend, ["cpu"]).run_sweep(idle_slot_count=0)
    assert list_data_files(backend) == []
    backend.db.close()
    api_backend.db.close()
