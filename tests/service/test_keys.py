from fastapi.testclient import TestClient
from sqlalchemy import select

from netlathe_service.store import transitions
from netlathe_service.store.tables import Key
from support.fake_worker import JOB, claim_step, run_ready_steps


def list_routes(app):
    paths = app.openapi()["paths"]
    return [(method.upper(), path) for path in paths for method in paths[path]]


def test_every_route_but_health_needs_a_key(app):
    for headers in ({}, {"Authorization": "Bearer nl_wrong"}, {"Authorization": "Basic eA=="}):
        client = TestClient(app, headers=headers)
        public_paths = {
            path
            for method, path in list_routes(app)
            if client.request(method, path).status_code != 401
        }
        assert public_paths == {"/healthz", "/readyz"}


def test_key_is_stored_hashed_and_rejected_after_revocation(app, backend, create_client):
    admin_client = create_client("root", admin=True)
    new_key = admin_client.post("keys", json={"owner": "ada"}).json()
    user_client = TestClient(app, headers={"Authorization": f"Bearer {new_key['key']}"})
    backend.settings = backend.settings.model_copy(update={"api_key": new_key["key"]})
    assert [user_client.get(f"/api/v1/{path}").status_code for path in ("jobs", "keys")] == [
        200,
        403,
    ]
    assert (
        new_key["key"]
        not in repr(backend.db.fetch_rows(select(Key))) + admin_client.get("keys").text
    )
    assert admin_client.delete(f"keys/{new_key['id']}").status_code == 204
    assert user_client.get("/api/v1/jobs").status_code == 401
    assert admin_client.post("keys", json={"owner": "../ada"}).status_code == 422


def test_no_route_exposes_another_owners_data(app, backend, user_client, create_client):
    upload = user_client.post("uploads", content=b"ada's data").json()
    job = JOB | {"dataset": upload["reference"], "name": "secret"}
    batch = user_client.post("batches", json={"jobs": [job] * 3, "name": "secret"}).json()
    run_ready_steps(backend, max_count=8)
    user_client.post(f"jobs/{batch['jobs'][1]}/cancel")  # one succeeded, one cancelled, one queued
    inspection_id = user_client.post("inspections", json=job).json()["id"]
    lease = claim_step(backend)
    backend.storage.get_local_path(lease.output_prefix).mkdir(parents=True)
    (backend.storage.get_local_path(lease.output_prefix) / "report.json").write_text("secret")
    transitions.complete_inference_request(backend.db, lease, {})
    admin_client, other_client = create_client("root", admin=True), create_client("bob")
    path_parameters = {
        "batch_id": batch["id"],
        "errand_id": inspection_id,
        "upload_id": upload["id"],
        "key_id": admin_client.get("keys").json()[0]["id"],
        "name": "baseline",
        "file": "model.onnx",
        "path": "report.json",
    }
    original_lists = [user_client.get(path).json() for path in ("jobs", "batches", "uploads")]
    secrets = ["secret", batch["id"], upload["id"], *batch["jobs"]]

    for method, route in list_routes(app):
        urls = [
            f"http://testserver{route.format(job_id=job_id, **path_parameters)}"
            for job_id in batch["jobs"]
        ]
        for url in urls:
            is_job_list = (method, route) == ("GET", "/api/v1/jobs")
            query = {"owner": "ada", "batch": batch["id"]} if is_job_list else {}
            body = b"an image" if route.endswith("predictions") else None
            fields = {"minutes": 1} if route.endswith("extend") else None
            response = other_client.request(method, url, params=query, content=body, json=fields)
            if "{" in route:
                assert response.status_code in (403, 404), (method, route)
            else:
                assert not any(secret in response.text for secret in secrets), (method, route)
        if method == "GET" and "{" in route:  # the same URL works for its owner
            assert user_client.get(urls[0]).status_code == 200, route

    assert other_client.post("jobs", json=job).status_code == 422
    assert other_client.post("batches", json={"jobs": [job]}).status_code == 422
    assert other_client.get("jobs").json()["items"] == []
    assert [
        user_client.get(path).json() for path in ("jobs", "batches", "uploads")
    ] == original_lists
    assert admin_client.get("jobs").json() == original_lists[0]
