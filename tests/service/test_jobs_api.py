import io
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from netlathe_service.store import inference_requests, transitions, workers
from support.fake_worker import JOB, claim_step, run_ready_steps


def submit_job(client, **fields):
    response = client.post("jobs", json=JOB | fields)
    assert response.status_code == 202, response.text
    return response.json()["id"]


def test_job_progresses_from_queued_to_succeeded(user_client, backend):
    job_id = submit_job(user_client, name="first")
    view = user_client.get(f"jobs/{job_id}").json()
    assert (view["state"], view["place_in_queue"], view["seconds_left"]) == ("queued", 1, 600)
    assert user_client.get(f"jobs/{job_id}/report").status_code == 409

    run_ready_steps(backend, max_count=6)
    view = user_client.get(f"jobs/{job_id}").json()
    assert (view["state"], view["progress"], view["seconds_left"]) == ("running", 6 / 600, 594)
    assert user_client.get(f"jobs/{job_id}/findings").json()["data"]["labels"] == ["a", "b"]
    frontier_flags = [
        (m["name"], m["on_frontier"]) for m in user_client.get(f"jobs/{job_id}/models").json()
    ]
    assert frontier_flags == [("baseline", False), ("plan-1-0", True)]
    assert (
        user_client.get(f"jobs/{job_id}/models/plan-1-0/model.onnx").text == "weights of plan-1-0"
    )

    run_ready_steps(backend)
    view, report = (
        user_client.get(f"jobs/{job_id}").json(),
        user_client.get(f"jobs/{job_id}/report").json(),
    )
    assert (view["state"], view["progress"]) == ("succeeded", 1)
    assert view["outcome"]["recommended"]["name"] == report["recommended"] == "plan-1-1"
    assert [m["test_score"] for m in user_client.get(f"jobs/{job_id}/models").json()] == [0.8] * 3
    assert (
        user_client.get(f"jobs/{job_id}/files/{report['baseline']['onnx']}").text
        == "weights of baseline"
    )
    archive = zipfile.ZipFile(io.BytesIO(user_client.get(f"jobs/{job_id}/result.zip").content))
    assert json.loads(archive.read("report.json")) == report
    assert (
        archive.read("report.html").decode() == user_client.get(f"jobs/{job_id}/report.html").text
    )
    assert archive.read("plan-1-1/model.onnx") == b"weights of plan-1-1"
    assert (
        user_client.get(f"jobs/{job_id}/files/..%2F..%2Fprepare/1/baseline/model.onnx").status_code
        == 404
    )


def test_invalid_field_is_reported_and_queues_nothing(user_client):
    for fields, field, expected_message in [
        ({"budget": {"minuts": 1}}, "budget", "did you mean 'minutes'"),
        ({"budget": {"minutes": 0}}, "budget.minutes", "greater than 0"),
        ({"operations": ["shrink"]}, "operations.0", "narrow"),
        ({"name": "a\0b"}, "name", "pattern"),
        ({"dataset": "upload:abc"}, "dataset", "upload the file first"),
        ({"arch": "/tmp/arch"}, "arch", "timm:resnet18"),
    ]:
        response = user_client.post("jobs", json=JOB | fields)
        field_error = response.json()["error"]["fields"][0]
        assert (response.status_code, field_error["field"]) == (422, field)
        assert expected_message in field_error["message"]
    assert user_client.get("jobs").json()["items"] == []


def test_references_are_confined_to_data_roots(user_client, tmp_path):
    root = tmp_path / "data"
    root.mkdir()
    (root / "link").symlink_to(tmp_path)
    for allowed_reference in (f"{root}/cats", "s3://data/shared/cats.zip", "hf:owner/name"):
        submit_job(user_client, dataset=allowed_reference)
    for rejected_reference in (
        str(tmp_path),
        f"{root}/../home",
        f"{root}-private",
        f"{root}/link/home",
        "data/cats",
        "s3://data/shared-not/cats",
        "s3://data/shared/../private",
        "http://127.0.0.1:1/cats.zip",
        f"file://{root}/cats",
        "timm:local-dir:/tmp",
        "hf:../..",
        "upload:../bob/1",
    ):
        for field in ("model", "dataset"):
            response = user_client.post("jobs", json=JOB | {field: rejected_reference})
            assert response.status_code == 422, rejected_reference


@pytest.mark.parametrize(
    "method, path, content, status, code",
    [
        ("GET", "jobs/nothing", None, 404, "not_found"),
        ("GET", "nowhere", None, 404, "not_found"),
        ("PUT", "jobs", None, 405, "method_not_allowed"),
        ("POST", "jobs", b"{", 422, "bad_input"),
        ("POST", "jobs", b'{"\\ud800": 1}', 422, "bad_input"),
        ("POST", "jobs", iter([b" " * 2**20] * 9), 413, "too_large"),
        ("GET", "keys", None, 403, "forbidden"),
    ],
)
@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_errors_share_one_schema(user_client, method, path, content, status, code):
    headers = {"Content-Type": "application/json"}
    response = user_client.request(method, path, content=content, headers=headers)
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)
    assert response.json()["error"].keys() == {"code", "message", "fields"}


def test_idempotency_key_creates_one_job(user_client, create_client):
    def post_job(client=user_client, **fields):
        return client.post("jobs", json=JOB | fields, headers={"Idempotency-Key": "tonight"})

    ids = set(ThreadPoolExecutor(4).map(lambda _: post_job().json()["id"], range(8)))
    assert [job["id"] for job in user_client.get("jobs").json()["items"]] == list(ids)
    assert post_job(seed=1).status_code == 409
    assert post_job(create_client("bob")).json()["id"] not in ids


def test_job_list_is_paginated_and_filtered(user_client):
    ids = [
        submit_job(user_client, name=name) for name in ("Cats", "100%", "dogs", "cats 2", "birds")
    ]
    user_client.post(f"jobs/{ids[2]}/cancel")

    def list_job_ids(**query):
        return [job["id"] for job in user_client.get("jobs", params=query).json()["items"]]

    first_page = user_client.get("jobs", params={"limit": 3}).json()
    submit_job(user_client)  # a new job does not shift the pages
    last_page = user_client.get("jobs", params={"limit": 3, "before": first_page["next"]}).json()
    assert [job["id"] for job in first_page["items"] + last_page["items"]] == ids[::-1]
    assert last_page["next"] is None
    assert list_job_ids(state="cancelled") == [ids[2]]
    assert list_job_ids(search="cats") == [ids[3], ids[0]]
    assert list_job_ids(search="%") == [ids[1]]
    assert len(list_job_ids(search="resnet", state=["queued", "running"])) == 5


@pytest.mark.parametrize("feed", ["events", "curves"])
def test_cursor_returns_only_newer_items(user_client, backend, feed):
    path = f"jobs/{submit_job(user_client)}/{feed}"
    run_ready_steps(backend, max_count=1)
    first_page = user_client.get(path).json()
    empty_page = user_client.get(path, params={"after": first_page["cursor"]}).json()
    assert first_page["items"] and empty_page == {
        "items": [],
        "cursor": first_page["cursor"],
        "more": False,
    }
    run_ready_steps(backend)
    second_page = user_client.get(path, params={"after": first_page["cursor"]}).json()
    assert first_page["items"] + second_page["items"] == user_client.get(path).json()["items"]
    assert user_client.get(path, params={"limit": 1}).json()["more"]


def test_etag_is_stable_until_the_job_changes(user_client, backend):
    path = f"jobs/{submit_job(user_client)}"
    headers = {"If-None-Match": user_client.get(path).headers["ETag"]}
    response = user_client.get(path, headers=headers)
    assert (response.status_code, response.content) == (304, b"")
    claim_step(backend)
    assert user_client.get(path, headers=headers).json()["activity"][0]["step"] == "prepare"


def test_cancel_retry_and_delete(user_client, backend):
    path = f"jobs/{submit_job(user_client)}"
    run_ready_steps(backend, max_count=1)
    assert (
        user_client.post(f"{path}/retry").status_code == user_client.delete(path).status_code == 409
    )
    assert [user_client.post(f"{path}/cancel").json()["state"] for _ in range(2)] == [
        "cancelled"
    ] * 2
    assert user_client.post(f"{path}/retry").json()["state"] == "queued"
    run_ready_steps(backend)
    assert user_client.post(f"{path}/cancel").status_code == 409
    assert backend.storage.list_file_sizes("jobs")
    assert user_client.delete(path).status_code == 204
    assert user_client.get(path).status_code == 404
    assert backend.storage.list_file_sizes("jobs") == {}


def test_job_reports_when_no_worker_reads_its_queue(user_client, backend):
    paths = [f"jobs/{submit_job(user_client, device=device)}" for device in ("auto", "cuda")]
    assert [user_client.get(path).json()["no_worker"] for path in paths] == [True, True]
    workers.record_heartbeat(backend.db, "live", ["cpu"], ["cpu:0"], lease_seconds=60)
    workers.record_heartbeat(backend.db, "dead", ["cpu", "gpu"], ["cuda:0"], lease_seconds=-1)
    assert [user_client.get(path).json()["no_worker"] for path in paths] == [False, True]
    claim_step(backend, worker="live")
    assert [(w["name"], w["busy"]) for w in user_client.get("workers").json()] == [("live", 1)]


def test_old_jobs_expire_with_their_files_and_uploads(user_client, backend):
    old_upload, used_upload = (
        user_client.post("uploads", content=body).json() for body in (b"old", b"needed")
    )
    submit_job(user_client, dataset=old_upload["reference"])
    run_ready_steps(backend)
    queued_job_id = submit_job(user_client, dataset=used_upload["reference"])
    backend.delete_expired_data(3600)
    assert (
        len(user_client.get("jobs").json()["items"])
        == len(user_client.get("uploads").json()["items"])
        == 2
    )
    backend.delete_expired_data(-1)
    assert [job["id"] for job in user_client.get("jobs").json()["items"]] == [queued_job_id]
    assert backend.storage.list_file_sizes("jobs") == {}
    assert list(backend.storage.list_file_sizes("uploads")) == [f"ada/{used_upload['id']}"]


def test_inference_request_is_claimed_first_and_is_not_listed(
    user_client, create_client, backend, monkeypatch
):
    job_id = submit_job(create_client("bob"), priority=100)
    inspection = user_client.post("inspections", json=JOB).json()
    assert (inspection["state"], inspection["no_worker"]) == ("queued", True)
    assert user_client.post("inspections", json=JOB | {"dataset": "/private"}).status_code == 422
    assert user_client.get("jobs").json()["items"] == []
    assert user_client.get(f"jobs/{inspection['id']}").status_code == 404
    first_lease, second_lease = claim_step(backend), claim_step(backend)
    assert (first_lease.job, second_lease.job) == (inspection["id"], job_id)
    transitions.fail_job(backend.db, first_lease, "one class", bad_input=True)
    assert user_client.get(f"errands/{inspection['id']}").json()["error"] == "one class"
    monkeypatch.setattr(inference_requests, "RETENTION_SECONDS", -1)
    backend.delete_expired_data(None)
    assert user_client.get(f"errands/{inspection['id']}").status_code == 404
