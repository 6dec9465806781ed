"""A job that is submitted over HTTP reads no file outside the data roots and its own uploads."""

import shutil

import httpx
import pytest
from PIL import Image

from netlathe_service.orchestration.backend import Backend
from netlathe_service.schemas import JobRequest
from netlathe_service.settings import Settings
from netlathe_service.store import inference_requests
from netlathe_service.store.keys import ADMIN
from support.processes import ADMIN_KEY, serve_in_thread
from tests.worker.step_runner import run_steps

ESCAPE_MESSAGE = "outside the server's NETLATHE_DATA_ROOTS"


@pytest.fixture
def request_body(minimal_job, tmp_path):
    """A job in the data root `root`, beside the directory `secret`."""
    (tmp_path / "secret").mkdir()
    Image.new("RGB", (8, 8), "blue").save(tmp_path / "secret/image.png")
    paths = {
        field: str(shutil.copytree(minimal_job[field], tmp_path / "root" / field))
        for field in ("model", "dataset")
    }
    return minimal_job | paths


@pytest.fixture
def http(tmp_path):
    data_roots = [str(tmp_path / "root"), str(tmp_path / "second-root")]
    backend = Backend(Settings(home=tmp_path / "home", api_key=ADMIN_KEY, data_roots=data_roots))
    headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
    with (
        serve_in_thread(backend) as url,
        httpx.Client(base_url=f"{url}/api/v1", headers=headers) as client,
    ):
        yield client


def test_symbolic_link_out_of_the_data_roots_is_rejected(http, request_body, get_child, tmp_path):
    worker_backend = Backend(Settings(home=tmp_path / "home"))  # without data roots
    root, secret = tmp_path / "root", tmp_path / "secret"

    def run_inspection(change_files=lambda: None, **fields):
        inspection = http.post("inspections", json=request_body | fields).raise_for_status().json()
        change_files()
        run_steps(worker_backend, get_child())
        return http.get(f"errands/{inspection['id']}").json()

    def assert_rejected(view):
        assert view["bad_input"] and ESCAPE_MESSAGE in view["error"], view["error"]
        assert "secret" not in view["error"] and "second-root" not in view["error"]

    shutil.copytree(secret, tmp_path / "second-root")
    link = root / "dataset/red/link.png"
    link.symlink_to(tmp_path / "second-root/image.png")
    assert run_inspection()["state"] == "succeeded"

    # The same bytes as before, so the decoded dataset is in the cache.
    link.unlink()
    link.symlink_to(secret / "image.png")
    assert_rejected(run_inspection())
    job_id = http.post("jobs", json=request_body).json()["id"]
    run_steps(worker_backend, get_child())
    assert_rejected(http.get(f"jobs/{job_id}").json())
    # An operator's `netlathe retry` runs the job in the command's embedded worker.
    command_backend = Backend(Settings(home=tmp_path / "home"), private_queue="local-test")
    command_backend.retry_job(ADMIN, job_id)
    run_steps(command_backend, get_child())
    assert_rejected(http.get(f"jobs/{job_id}").json())

    holdout = (root / "dataset").rename(root / "holdout")
    shutil.copytree(holdout, root / "dataset", ignore=shutil.ignore_patterns("link.png"))
    assert_rejected(run_inspection(holdout_dataset=str(holdout)))

    def replace_with_link(path):
        path.symlink_to(path.rename(secret / path.name))

    assert_rejected(run_inspection(lambda: replace_with_link(root / "model/model.safetensors")))
    (secret / "model.safetensors").replace(root / "model/model.safetensors")
    assert_rejected(run_inspection(lambda: replace_with_link(root / "dataset")))
    for route in ("limits", "jobs", f"jobs/{job_id}/events"):
        assert "second-root" not in http.get(route).text


def test_local_command_follows_any_symbolic_link(request_body, get_child, tmp_path):
    (tmp_path / "root/dataset/red/link.png").symlink_to(tmp_path / "secret/image.png")
    settings = Settings(home=tmp_path / "home", data_roots=[str(tmp_path / "root")])
    backend = Backend(settings, private_queue="local-test")
    request_id = backend.submit_inspection(ADMIN, JobRequest(**request_body).to_spec()).id
    run_steps(backend, get_child())
    assert (
        sum(
            inference_requests.get_request(
                backend.db, ADMIN, request_id
            ).inspection.data.images.values()
        )
        == 41
    )
