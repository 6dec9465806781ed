"""Jobs succeed in spite of files that are damaged or that an earlier release wrote."""

import os
import zipfile

import pytest

from netlathe_service.clients.local import LocalClient
from netlathe_service.orchestration.backend import Backend
from netlathe_service.settings import Settings
from netlathe_service.store import jobs, leases, transitions
from netlathe_service.store.keys import ADMIN
from tests.compatibility.conftest import deployment  # noqa: F401
from tests.worker.step_runner import read_files, run_steps


@pytest.mark.parametrize("deployment", ["sqlite"], indirect=True)
def test_unfinished_jobs_of_release_0_1_0_complete_with_current_splits(deployment, get_child):  # noqa: F811
    backend, ids = deployment.backend, deployment.expected["ids"]
    client = LocalClient(backend)
    # The upgrade interrupted this job's candidate step, whose lease has expired since.
    jobs.retry_job(backend.db, ADMIN, ids["cancelled"], backend.admission)
    lease = leases.claim_step(backend.db, "old-worker", ["cpu"], -1)
    assert (lease.job, leases.start_attempt(backend.db, lease).step.kind) == (
        ids["cancelled"],
        "candidate",
    )
    transitions.reclaim_expired_leases(backend.db, max_crashes=4)
    run_steps(backend, get_child())
    queued_job = client.job(ids["queued"])
    assert queued_job.state == "succeeded", queued_job.error
    job = client.job(ids["cancelled"])
    assert job.state == "succeeded", job.error
    messages = [event.text for event in client.events(job.id)]
    restart_index = next(i for i, text in enumerate(messages) if "recomputing" in text)
    assert not any("Reused" in text for text in messages[restart_index:])


def test_truncated_cache_entries_are_rebuilt(minimal_job, get_child, tmp_path):
    backend = Backend(Settings(home=tmp_path))
    client, outputs = LocalClient(backend), []
    for _ in range(2):
        job_id = client.submit(**minimal_job).id
        run_steps(backend, get_child(), max_count=1)
        client.cancel(job_id)
        outputs.append(backend.storage.get_local_path(f"jobs/{job_id}/prepare/1"))
        for filename in ("pixels.u8", "model.pt2"):
            [path] = (tmp_path / "cache").rglob(filename)
            os.truncate(path, path.stat().st_size // 2)
    first_files, second_files = map(read_files, outputs)
    assert first_files["_dataset/pixels.u8"] == second_files["_dataset/pixels.u8"]
    for directory in outputs:
        assert zipfile.is_zipfile(directory / "baseline/model.pt2")
