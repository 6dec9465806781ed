"""Extensions that run on the real engine."""

import shutil

import pytest

from netlathe_service.clients.local import LocalClient
from netlathe_service.orchestration.backend import Backend
from netlathe_service.schemas import ExtendRequest
from netlathe_service.settings import Settings
from netlathe_service.store.keys import ADMIN
from support.cluster import check_result_directory
from tests.compatibility.conftest import deployment  # noqa: F401
from tests.worker.step_runner import read_files, run_steps

REQUEST = ExtendRequest(minutes=1, candidates=1)
sqlite_only = pytest.mark.parametrize("deployment", ["sqlite"], indirect=True)


def run_extension(backend, child, parent_id, output_directory):
    """Extend a job, delete it and its model upload after `prepare`, and check the result."""
    client = LocalClient(backend)
    parent, parent_report = client.job(parent_id), client.report(parent_id)
    parent_directory = backend.storage.get_local_path(f"jobs/{parent_id}")
    parent_files = read_files(parent_directory)
    backend.delete_upload(parent.owner, parent.spec.model.removeprefix("upload:"))
    job_id = backend.extend_job(ADMIN, parent_id, REQUEST).id
    run_steps(backend, child, max_count=1)
    assert read_files(parent_directory) == parent_files
    client.delete(parent_id)
    run_steps(backend, child)
    job = client.job(job_id)
    assert job.state == "succeeded", job.error
    report = check_result_directory(client.download(job_id, output_directory))
    assert {model.name for model in report.models} > {model.name for model in parent_report.models}
    assert report.baseline.params == parent_report.baseline.params
    assert str(backend.settings.home) not in report.model_dump_json()


def test_extension_adds_models_to_its_parents(minimal_job, get_child, tmp_path):
    backend = Backend(Settings(home=tmp_path / "home"))
    fields = minimal_job | {"plans": [], "operations": ["narrow"], "budget": {"candidates": 1}}
    parent_id = LocalClient(backend).submit(**fields).id
    run_steps(backend, get_child())
    run_extension(backend, get_child(), parent_id, tmp_path / "download")


@sqlite_only
def test_job_of_release_0_1_0_can_be_extended(deployment, get_child, tmp_path):  # noqa: F811
    ids = deployment.expected["ids"]
    LocalClient(deployment.backend).cancel(ids["queued"])
    run_extension(deployment.backend, get_child(), ids["succeeded"], tmp_path / "download")


@sqlite_only
def test_extension_fails_if_the_parents_result_is_lost(deployment, get_child):  # noqa: F811
    backend, parent_id = deployment.backend, deployment.expected["ids"]["succeeded"]
    client = LocalClient(backend)
    client.cancel(deployment.expected["ids"]["queued"])
    job_id = backend.extend_job(ADMIN, parent_id, REQUEST).id
    shutil.rmtree(deployment.result_directory / "baseline")
    run_steps(backend, get_child())
    assert client.job(job_id).state == "failed"
    assert f"parent job {parent_id}" in client.job(job_id).error
    assert "baseline/model.onnx" in client.job(job_id).error

    client.delete(parent_id)
    client.retry(job_id)
    run_steps(backend, get_child())
    job = client.job(job_id)
    assert job.bad_input and f"parent job {parent_id} was deleted" in job.error
