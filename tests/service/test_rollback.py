"""Rolling a job's rows back to the steps whose output is missing."""

import pytest

from netlathe_service.errors import LeaseLost
from netlathe_service.schemas import JobRequest
from netlathe_service.store import job_details, job_views, leases, recovery
from netlathe_service.store.keys import ADMIN
from support.fake_worker import JOB, claim_step, run_ready_steps, run_step


def test_only_the_missing_candidate_of_a_round_is_recomputed(backend):
    job_id = backend.submit_request(ADMIN, JobRequest(**JOB))
    run_ready_steps(backend, max_count=7)
    recovery.roll_back_steps(backend.db, claim_step(backend), ["candidate-plan-1-0"])
    steps = job_details.list_steps(backend.db, ADMIN, job_id)
    assert [step.state for step in steps] == [*["succeeded"] * 3, "ready", "succeeded"]
    models = job_details.list_models(backend.db, ADMIN, job_id)
    assert [model.name for model in models] == ["baseline"]
    run_ready_steps(backend)
    assert job_views.get_job(backend.db, ADMIN, job_id).state == "succeeded"
    assert len(job_details.list_models(backend.db, ADMIN, job_id)) == 3
    curve_points = job_details.list_curve_points(backend.db, ADMIN, job_id).items
    assert [point.model for point in curve_points] == ["baseline", "plan-1-1", "plan-1-0"]


def test_missing_export_is_recomputed_without_training(backend):
    job_id = backend.submit_request(ADMIN, JobRequest(**JOB))
    run_ready_steps(backend, max_count=7)
    recovery.roll_back_steps(backend.db, claim_step(backend), ["export-plan-1-1"])
    models = job_details.list_models(backend.db, ADMIN, job_id)
    assert [model.name for model in models] == ["baseline", "plan-1-0"]
    run_ready_steps(backend)
    assert job_views.get_job(backend.db, ADMIN, job_id).state == "succeeded"
    steps = job_details.list_steps(backend.db, ADMIN, job_id)
    assert [step.attempt for step in steps if step.kind == "candidate"] == [1, 1]


def test_lease_of_a_rolled_back_step_is_never_valid_again(backend):
    backend.submit_request(ADMIN, JobRequest(**JOB))
    run_ready_steps(backend, max_count=3)
    stale_lease = claim_step(backend)
    recovery.roll_back_steps(backend.db, claim_step(backend), ["analyse"])
    run_ready_steps(backend, max_count=2)
    assert claim_step(backend).step == stale_lease.step
    with pytest.raises(LeaseLost):
        leases.renew_lease(backend.db, stale_lease, 60, 1)


def test_storage_that_keeps_losing_files_fails_the_job(backend):
    job_id = backend.submit_request(ADMIN, JobRequest(**JOB))
    for _ in range(recovery.MAX_ROLLBACKS + 1):
        run_step(backend, claim_step(backend))
        recovery.roll_back_steps(backend.db, claim_step(backend), ["prepare"])
    assert "NETLATHE_STORAGE_URL" in job_views.get_job(backend.db, ADMIN, job_id).error
    backend.retry_job(ADMIN, job_id)
    run_ready_steps(backend)
    assert job_views.get_job(backend.db, ADMIN, job_id).state == "succeeded"
