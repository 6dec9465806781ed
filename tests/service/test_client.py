"""The Python client, over HTTP and in process."""

import os
import zipfile

import httpx
import pytest

from netlathe.errors import InputError
from netlathe_service import Client
from netlathe_service.artifacts import layout
from netlathe_service.clients.local import LocalClient
from netlathe_service.errors import Conflict, NotFound, TooLarge, Unauthorized, Unavailable
from support.fake_worker import JOB, run_ready_steps
from support.processes import ADMIN_KEY, find_free_port


@pytest.fixture(params=["over HTTP", "in process"])
def client(server, request):
    with Client(server[1], ADMIN_KEY) as client:
        yield client if request.param == "over HTTP" else LocalClient(server[0])


def test_directory_is_uploaded_once_regardless_of_timestamps(client, server, tmp_path):
    for directory in ("data/猫", "elsewhere"):
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / "1.png").write_text(directory)
    (tmp_path / "data/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    first_reference = client.submit("timm:resnet18", tmp_path / "data").spec.dataset
    os.utime(tmp_path / "data/猫/1.png", (0, 0))
    assert client.submit("timm:resnet18", tmp_path / "data").spec.dataset == first_reference
    stored_path = server[0].storage.get_local_path(
        layout.get_upload_key("admin", first_reference.removeprefix("upload:"))
    )
    assert zipfile.ZipFile(stored_path).namelist() == ["linked/1.png", "猫/1.png"]


def test_both_transports_raise_the_same_errors(client, server, tmp_path):
    (tmp_path / "big").write_bytes(bytes(100_001))
    for error, call in [
        (NotFound, lambda: client.job("../keys")),
        (Conflict, lambda: client.download(client.submit(**JOB).id, tmp_path / "out")),
        (TooLarge, lambda: client.upload(tmp_path / "big")),
        (InputError, lambda: client.submit("timm:resnet18", "no/such/directory")),
        (InputError, lambda: client.submit(**JOB, sead=1)),
        (InputError, lambda: client.submit("timm:resnet18", "/no/such/directory")),
        (InputError, lambda: next(client.jobs(state="done"))),
        (InputError, lambda: client.create_key("../ada")),
        (Unauthorized, lambda: Client(server[1], "wrong").job("1")),
        (
            Unavailable,
            lambda: Client(f"http://127.0.0.1:{find_free_port()}", retry_seconds=0).job("1"),
        ),
    ]:
        with pytest.raises(error):
            call()


def test_retry_after_a_lost_response_creates_one_job(server):
    class FirstResponseLostTransport(httpx.HTTPTransport):
        lost = False

        def handle_request(self, request):
            response = super().handle_request(request)
            if not self.lost:
                self.lost = True
                raise httpx.ReadError("the server was killed")
            return response

    with Client(server[1], ADMIN_KEY, transport=FirstResponseLostTransport()) as client:
        job = client.submit(**JOB)
        assert [listed_job.id for listed_job in client.jobs()] == [job.id]


def test_download_replaces_only_an_earlier_result(client, server, tmp_path):
    jobs = [client.submit(**JOB | {"budget": {"candidates": n}}) for n in (2, 1)]
    run_ready_steps(server[0])
    output_directory = client.download(jobs[0].id, tmp_path / "out")
    (output_directory / "notes.txt").write_text("user file")
    client.download(jobs[1].id, output_directory)
    names = {path.name for path in output_directory.glob("[!.]*")}
    assert names == {"baseline", "plan-1-0", "notes.txt", "report.json", "report.html"}


def test_batch_is_cancelled_retried_summarized_and_deleted(client, server):
    batch = client.submit_batch([JOB] * 3, "night", idempotency_key="1")
    assert client.submit_batch([JOB] * 3, "night", idempotency_key="1") == batch
    first, second, third = batch.jobs
    assert client.cancel(first).state == "cancelled"
    assert client.cancel_batch(batch.id).counts["cancelled"] == 3
    assert client.retry(second).state == "queued"
    run_ready_steps(server[0])
    client.delete(third)
    assert [job.id for job in client.jobs(state="succeeded")] == [second]
    assert client.events(second)[-1].text == "The job has succeeded"
    rows = [line.split(",")[:3] for line in client.batch_csv(batch.id).splitlines()[1:]]
    assert rows == [[first, "", "cancelled"], [second, "", "succeeded"]]


def test_job_listing_paginates(client):
    batch = client.submit_batch([JOB] * 120)
    assert [job.id for job in client.jobs(batch=batch.id)] == batch.jobs[::-1]
