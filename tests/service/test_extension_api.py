"""POST /jobs/{id}/extend, with a fake worker."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from netlathe.spec import Goal
from netlathe_service.orchestration.backend import Backend
from netlathe_service.schemas import ExtendRequest
from netlathe_service.store import leases
from netlathe_service.store.keys import ADMIN
from support.fake_worker import JOB, claim_step, run_ready_steps

sqlite_only = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def finish_job(client, backend, **fields):
    job_id = client.post("jobs", json=JOB | fields).raise_for_status().json()["id"]
    run_ready_steps(backend)
    return job_id


def post_extension(client, job_id, idempotency_key=None, **fields):
    headers = {"Idempotency-Key": idempotency_key} if idempotency_key else {}
    return client.post(f"jobs/{job_id}/extend", json={"minutes": 2} | fields, headers=headers)


def assert_error(response, status, expected_message):
    assert response.status_code == status, response.text
    assert expected_message in response.json()["error"]["message"]


@sqlite_only
def test_extension_inherits_the_fields_that_it_omits(user_client, backend):
    goal = {"max_accuracy_drop": 0.05}
    parent_id = finish_job(user_client, backend, name="nightly", priority=3, seed=7, goal=goal)
    response = post_extension(user_client, parent_id)
    job = response.json()
    assert (response.status_code, job["state"], job["parent_job_id"]) == (202, "queued", parent_id)
    assert (job["name"], job["priority"], job["seconds_left"]) == ("nightly", 3, 120)
    assert (job["spec"]["seed"], job["spec"]["goal"]["max_accuracy_drop"]) == (7, 0.05)
    assert user_client.get(f"jobs/{parent_id}").json()["parent_job_id"] is None

    overrides = {"name": "smaller", "priority": 0, "candidates": 1, "goal": {"max_params": 500}}
    job = post_extension(user_client, parent_id, **overrides).json()
    assert (job["name"], job["priority"], job["spec"]["budget"]["candidates"]) == ("smaller", 0, 1)
    assert Goal(**job["spec"]["goal"]) == Goal(max_accuracy_drop=0.05, max_params=500)
    for invalid_fields in ({"minutes": 0}, {"candidates": 0}, {"seed": 1}, {"goal": {"fast": 1}}):
        assert post_extension(user_client, parent_id, **invalid_fields).status_code == 422


@pytest.mark.parametrize(
    "overrides, expected",
    [
        ({}, {"maximize": "accuracy", "max_params": 9}),
        ({"max_params": None}, {"maximize": "accuracy"}),
        ({"minimize": "macs"}, {"minimize": "macs", "max_params": 9}),
    ],
)
def test_goal_is_merged_with_the_parents(overrides, expected):
    parent_goal = Goal(maximize="accuracy", max_params=9)
    assert ExtendRequest(minutes=1, goal=overrides).merge_goal(parent_goal) == Goal(**expected)


def test_only_a_visible_succeeded_job_can_be_extended(user_client, create_client, backend):
    job_id = user_client.post("jobs", json=JOB).json()["id"]
    assert_error(post_extension(user_client, job_id), 409, "'queued'")
    user_client.post(f"jobs/{job_id}/cancel")
    assert_error(post_extension(user_client, job_id), 409, "'cancelled'")
    user_client.post(f"jobs/{job_id}/retry")
    run_ready_steps(backend)
    assert_error(post_extension(user_client, "missing"), 404, "no job")
    assert_error(post_extension(create_client("bob"), job_id), 404, "no job")
    assert post_extension(create_client("root", admin=True), job_id, "key").json()["owner"] == "ada"
    for job_count in (50, 50, 19):
        user_client.post("batches", json={"jobs": [JOB] * job_count}).raise_for_status()
    assert_error(post_extension(user_client, job_id), 429, "NETLATHE_MAX_QUEUED_JOBS")


def test_idempotency_key_creates_one_extension(user_client, backend):
    parent_id, other_parent_id = (finish_job(user_client, backend) for _ in range(2))
    with ThreadPoolExecutor(4) as executor:
        responses = executor.map(lambda _: post_extension(user_client, parent_id, "key"), range(4))
        [extension_id] = {response.json()["id"] for response in responses}
    assert_error(post_extension(user_client, parent_id, "key", minutes=3), 409, "another request")
    assert_error(post_extension(user_client, other_parent_id, "key"), 409, "another request")
    run_ready_steps(backend)
    user_client.delete(f"jobs/{parent_id}").raise_for_status()
    assert post_extension(user_client, parent_id, "key").json()["id"] == extension_id
    # The stored spec equals that of this submission, but the request is a different one.
    fields = user_client.get(f"jobs/{extension_id}").json()["spec"]
    response = user_client.post("jobs", json=fields, headers={"Idempotency-Key": "key"})
    assert_error(response, 409, "another request")


def test_extension_needs_the_dataset_upload_but_not_the_models(user_client, backend):
    model, dataset = (user_client.post("uploads", content=body).json() for body in (b"1", b"2"))
    references = {"model": model["reference"], "dataset": dataset["reference"]}
    parent_id = finish_job(user_client, backend, **references)
    user_client.delete(f"uploads/{dataset['id']}").raise_for_status()
    assert_error(post_extension(user_client, parent_id), 409, dataset["reference"])

    user_client.post("uploads", content=b"2")
    assert post_extension(user_client, parent_id).status_code == 202
    assert user_client.delete(f"uploads/{dataset['id']}").status_code == 409
    assert user_client.delete(f"uploads/{model['id']}").status_code == 204
    assert post_extension(user_client, parent_id).status_code == 202


def test_parent_is_kept_until_the_extension_is_prepared(user_client, backend):
    parent_id = finish_job(user_client, backend)
    extension_id = post_extension(user_client, parent_id).json()["id"]
    backend.delete_expired_data(-1)
    assert_error(user_client.delete(f"jobs/{parent_id}"), 409, extension_id)
    run_ready_steps(backend, max_count=1)
    assert user_client.delete(f"jobs/{parent_id}").status_code == 204
    run_ready_steps(backend)
    job = user_client.get(f"jobs/{extension_id}").json()
    assert (job["state"], job["parent_job_id"]) == ("succeeded", parent_id)


@sqlite_only
def test_extension_stays_confined_to_the_data_roots(user_client, backend, tmp_path):
    parent_id = finish_job(user_client, backend, dataset=str(tmp_path / "data/images"))
    command_backend = Backend(backend.settings, private_queue="local-test")
    command_backend.extend_job(ADMIN, parent_id, ExtendRequest(minutes=1))
    inputs = leases.start_attempt(backend.db, claim_step(backend, queues=["local-test"]))
    assert inputs.data_roots == backend.settings.data_roots
    backend.settings = backend.settings.model_copy(update={"data_roots": []})
    assert_error(post_extension(user_client, parent_id), 422, "NETLATHE_DATA_ROOTS")
