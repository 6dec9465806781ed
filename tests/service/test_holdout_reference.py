"""`holdout_dataset` is a reference like `dataset`, in the store and in the worker."""

from pathlib import Path

from netlathe_service.store import leases
from netlathe_worker import workspace
from support.fake_worker import JOB, claim_step


def upload_bytes(client, content):
    return client.post("uploads", files={"file": content}).raise_for_status().json()


def test_holdout_upload_is_owned_protected_and_searchable(create_client):
    owner_client, other_client = create_client("ada"), create_client("bob")
    upload = upload_bytes(owner_client, b"holdout images")
    request = JOB | {"holdout_dataset": upload["reference"]}
    [field_error] = other_client.post("jobs", json=request).json()["error"]["fields"]
    assert field_error["field"] == "holdout_dataset"

    job_id = owner_client.post("jobs", json=request).json()["id"]
    other_job_id = owner_client.post("jobs", json=JOB).json()["id"]
    for search, expected_ids in ((upload["id"], [job_id]), ("digits", [other_job_id, job_id])):
        page = owner_client.get("jobs", params={"search": search}).json()
        assert [job["id"] for job in page["items"]] == expected_ids
    assert owner_client.delete(f"uploads/{upload['id']}").status_code == 409
    owner_client.post(f"jobs/{job_id}/cancel")
    assert owner_client.delete(f"uploads/{upload['id']}").status_code == 204


def test_holdout_upload_is_staged_for_steps_and_inspections(backend, user_client):
    reference = upload_bytes(user_client, b"holdout images")["reference"]
    for route in ("jobs", "inspections"):
        user_client.post(route, json=JOB | {"holdout_dataset": reference}).raise_for_status()
        lease = claim_step(backend)
        request = workspace.stage_request(backend, lease, leases.start_attempt(backend.db, lease))
        assert Path(request.spec.holdout_dataset).read_bytes() == b"holdout images"
        assert request.path_aliases[request.spec.holdout_dataset] == reference
