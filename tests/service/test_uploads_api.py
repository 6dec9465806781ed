import tracemalloc
from hashlib import sha256

import pytest

from netlathe_service import Client
from netlathe_service.orchestration.backend import Backend
from netlathe_service.settings import Settings
from support.fake_worker import JOB
from support.processes import ADMIN_KEY, serve_in_thread


def test_upload_id_is_the_content_digest(user_client, backend):
    form_upload = user_client.post("uploads", files={"file": ("cats <1>.zip", b"content")}).json()
    assert user_client.post("uploads", content=b"content").json() == form_upload
    assert form_upload["reference"] == f"upload:{sha256(b'content').hexdigest()}"
    assert (form_upload["name"], form_upload["bytes"]) == ("cats <1>.zip", 7)
    assert backend.storage.list_file_sizes("uploads") == {f"ada/{form_upload['id']}": 7}


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_rejected_upload_leaves_no_file(user_client, backend):
    oversized_content = b"x" * (user_client.get("limits").json()["upload_bytes"] + 1)
    for body, status in [
        ({"content": oversized_content}, 413),
        ({"content": iter([oversized_content])}, 413),  # with no Content-Length
        ({"files": {"file": oversized_content}}, 413),
        ({"content": b""}, 422),
        ({"files": {"other": b"x"}}, 422),
    ]:
        assert user_client.post("uploads", **body).status_code == status
    assert [path for path in backend.storage.local_root.rglob("*") if path.is_file()] == []


def test_upload_in_use_cannot_be_deleted(user_client, backend):
    upload = user_client.post("uploads", content=b"content").json()
    job = user_client.post("jobs", json=JOB | {"dataset": upload["reference"]}).json()
    assert user_client.delete(f"uploads/{upload['id']}").status_code == 409
    user_client.post(f"jobs/{job['id']}/cancel")
    assert user_client.delete(f"uploads/{upload['id']}").status_code == 204
    assert backend.storage.list_file_sizes("uploads") == {}


def test_upload_is_streamed_in_bounded_memory(tmp_path):
    large_path = tmp_path / "big"
    with large_path.open("wb") as file:
        file.truncate(100 * 2**20)
    backend = Backend(Settings(home=tmp_path / "home", api_key=ADMIN_KEY))
    with serve_in_thread(backend) as url, Client(url, ADMIN_KEY) as client:
        client.upload(__file__)  # excludes lazy imports from the measurement
        tracemalloc.start()
        try:
            client.upload(large_path)
            with large_path.open("rb") as file:
                client._transport.http.post("uploads", files={"file": file})
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert max(backend.storage.list_file_sizes("uploads").values()) == 100 * 2**20
    assert peak_bytes < 10 * 2**20
