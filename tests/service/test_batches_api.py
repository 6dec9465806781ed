import csv

from netlathe_service.store import transitions
from support.fake_worker import JOB, claim_step, run_ready_steps


def test_batch_submission_is_atomic(user_client):
    for invalid_fields in ({"seed": -1}, {"dataset": "/private"}, {"model": "upload:missing"}):
        response = user_client.post("batches", json={"jobs": [JOB, JOB | invalid_fields]})
        assert (
            response.json()["error"]["fields"][0]["field"] == f"jobs.1.{next(iter(invalid_fields))}"
        )
    assert (
        user_client.get("jobs").json()["items"] == user_client.get("batches").json()["items"] == []
    )


def test_batch_and_queue_limits_are_reported_and_enforced(user_client, create_client):
    limits = user_client.get("limits").json()
    assert (limits["batch_jobs"], limits["queued_jobs"]) == (50, 120)
    statuses = [
        user_client.post("batches", json={"jobs": [JOB] * n}).status_code for n in (51, 50, 50, 21)
    ]
    assert statuses == [413, 202, 202, 429]
    assert create_client("bob").post("jobs", json=JOB).status_code == 202


def test_idempotency_key_returns_the_same_batch(user_client):
    request = {"json": {"jobs": [JOB] * 3}, "headers": {"Idempotency-Key": "2027-01-02"}}
    assert (
        user_client.post("batches", **request).json()
        == user_client.post("batches", **request).json()
    )
    assert len(user_client.get("jobs").json()["items"]) == 3


def test_batch_progress_cancellation_and_summary(user_client, backend):
    names = ["=1+1", 'naïve, "quoted"', "third", "fourth"]
    batch = user_client.post(
        "batches", json={"jobs": [JOB | {"name": name} for name in names]}
    ).json()
    path = f"batches/{batch['id']}"
    unrelated_job = user_client.post("jobs", json=JOB).json()
    assert batch["state"] == "queued"
    run_ready_steps(backend, max_count=8)
    transitions.fail_job(backend.db, claim_step(backend), "one class", bad_input=True)
    view = user_client.get(path).json()
    assert (view["state"], view["progress"]) == ("running", 0.5)

    view = user_client.post(f"{path}/cancel").json()
    assert (view["state"], view["counts"]["cancelled"], view["progress"]) == ("failed", 2, 1)
    assert user_client.get(f"jobs/{unrelated_job['id']}").json()["state"] == "queued"
    rows = list(csv.DictReader(user_client.get(f"{path}/summary.csv").text.splitlines()))
    assert [row["id"] for row in rows] == batch["jobs"]
    assert [row["name"] for row in rows] == ["'=1+1", *names[1:]]
    assert (rows[0]["params"], rows[0]["baseline_params"]) == ("333", "1000")
    assert (rows[1]["state"], rows[1]["error"], rows[1]["params"]) == ("failed", "one class", "")

    for job_id in batch["jobs"]:
        user_client.delete(f"jobs/{job_id}")
    assert user_client.get(path).status_code == 404
