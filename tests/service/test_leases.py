from concurrent.futures import ThreadPoolExecutor

import pytest

from netlathe.context import Checkpointed, CurvePoint, Message
from netlathe.pipeline.step_types import StepResult
from netlathe_service.errors import LeaseLost
from netlathe_service.schemas import BatchRequest, JobRequest
from netlathe_service.store import job_details, job_views, jobs, leases, transitions
from netlathe_service.store.keys import ADMIN, Caller
from support.fake_worker import JOB, claim_step, run_ready_steps, run_step

EXPIRED_LEASE_SECONDS = -1


def submit_job(backend, owner="ada", **fields):
    return backend.submit_request(Caller(owner), JobRequest(**JOB | fields))


def get_steps(backend, job_id):
    return {step.name: step for step in job_details.list_steps(backend.db, ADMIN, job_id)}


def get_job_state(backend, job_id):
    return job_views.get_job(backend.db, ADMIN, job_id).state


def test_concurrent_workers_run_each_step_exactly_once(backend):
    job_ids = [submit_job(backend, owner, budget={"candidates": 6}) for owner in ("ada", "bob") * 3]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_ready_steps, [backend] * 4))
    run_ready_steps(backend)
    for job_id in job_ids:
        assert get_job_state(backend, job_id) == "succeeded"
        # Two rounds or three, by how many workers were alive at once.
        attempts = [step.attempt for step in get_steps(backend, job_id).values()]
        assert attempts in ([1] * 17, [1] * 18)
        assert len(job_details.list_models(backend.db, ADMIN, job_id)) == 7


def test_candidates_of_one_job_are_claimed_concurrently(backend):
    job_id = submit_job(backend)
    run_ready_steps(backend, max_count=3)
    first_lease, second_lease = claim_step(backend, worker="one"), claim_step(backend, worker="two")
    assert {first_lease.step, second_lease.step} == {"candidate-plan-1-0", "candidate-plan-1-1"}
    assert len(job_views.get_job(backend.db, ADMIN, job_id).activity) == 2
    assert claim_step(backend) is None


def test_high_priority_jobs_do_not_starve_another_owner(backend):
    backend.submit_request(Caller("ada"), BatchRequest(jobs=[JOB | {"priority": 100}] * 50))
    run_ready_steps(backend, max_count=2)
    job_id = submit_job(backend, "bob", priority=-100)
    run_ready_steps(backend, max_count=15)  # its eight steps, and ada's turn between each two
    assert get_job_state(backend, job_id) == "succeeded"


def test_owner_with_fewer_running_steps_is_scheduled_first(backend):
    for owner in ("ada", "ada", "ada", "bob", "bob"):
        submit_job(backend, owner)
    claim_step(backend)
    run_step(backend, claim_step(backend))  # bob was served last, but has nothing running
    assert job_views.get_job(backend.db, ADMIN, claim_step(backend).job).owner == "bob"


def test_jobs_are_ordered_by_priority_then_age(backend):
    job_ids = [submit_job(backend, priority=priority) for priority in (0, 5, 0, 5)]
    assert [job_views.get_job(backend.db, ADMIN, job_id).place_in_queue for job_id in job_ids] == [
        3,
        1,
        4,
        2,
    ]
    assert [claim_step(backend).job for _ in job_ids] == [
        job_ids[1],
        job_ids[3],
        job_ids[0],
        job_ids[2],
    ]


def test_gpu_job_is_claimed_only_by_gpu_worker(backend):
    job_id = submit_job(backend, device="cuda")
    assert claim_step(backend, queues=["cpu"]) is None
    assert claim_step(backend, queues=["cpu", "gpu"]).job == job_id


def test_stale_lease_rejects_every_write(backend):
    job_id = submit_job(backend)
    stale_lease = claim_step(backend, EXPIRED_LEASE_SECONDS)
    result = StepResult(step=leases.start_attempt(backend.db, stale_lease).step, seconds=1)
    transitions.reclaim_expired_leases(backend.db, max_crashes=4)
    new_lease = claim_step(backend)
    assert (new_lease.step, new_lease.attempt) == (
        stale_lease.step,
        2,
    ) and new_lease.output_prefix != stale_lease.output_prefix
    for write in (
        lambda: leases.renew_lease(backend.db, stale_lease, 60, 1, [Message(text="stale message")]),
        lambda: transitions.complete_step(backend.db, stale_lease, result),
        lambda: transitions.fail_job(backend.db, stale_lease, "no"),
        lambda: transitions.record_crash(backend.db, stale_lease, "no", 1),
        lambda: transitions.requeue_step(backend.db, stale_lease),
    ):
        with pytest.raises(LeaseLost):
            write()
    run_step(backend, new_lease)
    run_ready_steps(backend)
    assert get_job_state(backend, job_id) == "succeeded"
    assert "stale message" not in [
        e.text for e in job_details.list_events(backend.db, ADMIN, job_id).items
    ]


def test_renewed_lease_does_not_expire(backend):
    job_id = submit_job(backend)
    leases.renew_lease(backend.db, claim_step(backend, EXPIRED_LEASE_SECONDS), 60, 1)
    transitions.reclaim_expired_leases(backend.db, max_crashes=4)
    assert get_steps(backend, job_id)["prepare"].state == "running"


def test_repeated_lease_timeouts_fail_the_job(backend):
    job_id = submit_job(backend)
    for _ in range(3):
        assert claim_step(backend, EXPIRED_LEASE_SECONDS)
        transitions.reclaim_expired_leases(backend.db, max_crashes=3)
    assert claim_step(backend) is None
    view = job_views.get_job(backend.db, ADMIN, job_id)
    assert (view.state, view.bad_input) == ("failed", False)
    assert "failed after 3 attempts" in view.error


def test_crashing_candidate_does_not_fail_the_job(backend):
    job_id = submit_job(backend)
    run_ready_steps(backend, max_count=3)
    for retry_count in range(2):
        lease = claim_step(backend)
        assert leases.start_attempt(backend.db, lease).oom_retry_count == retry_count
        transitions.record_crash(backend.db, lease, "no memory", max_crashes=2, out_of_memory=True)
    run_ready_steps(backend)
    assert get_job_state(backend, job_id) == "succeeded"
    assert "no memory" in get_steps(backend, job_id)[lease.step].error
    assert len(job_details.list_models(backend.db, ADMIN, job_id)) == 2


def test_requeue_does_not_count_as_a_crash(backend):
    job_id = submit_job(backend)
    for _ in range(3):
        transitions.requeue_step(backend.db, claim_step(backend))
    transitions.record_crash(backend.db, claim_step(backend), "once", max_crashes=2)
    assert get_steps(backend, job_id)["prepare"].state == "ready"


def test_retry_keeps_finished_steps_and_the_checkpoint(backend):
    job_id = submit_job(backend)
    run_ready_steps(backend, max_count=3)
    lease = claim_step(backend)
    leases.renew_lease(backend.db, lease, 60, 1, [Checkpointed()])
    jobs.cancel_job(backend.db, ADMIN, job_id)
    with pytest.raises(LeaseLost):
        leases.renew_lease(backend.db, lease, 60, 1)
    assert claim_step(backend) is None
    backend.retry_job(ADMIN, job_id)
    inputs = leases.start_attempt(backend.db, claim_step(backend))
    assert (inputs.step.name, inputs.checkpoint_key) == (lease.step, lease.checkpoint_key)
    assert list(inputs.input_keys) == ["prepare", "analyse", "plan-1"]


def test_nan_loss_and_nul_character_do_not_fail_a_step(backend):
    job_id = submit_job(backend)
    point = CurvePoint(model="baseline", epoch=1, loss=float("nan"), learning_rate=0.1)
    leases.renew_lease(backend.db, claim_step(backend), 60, 1, [point, Message(text="a\0b")])
    assert job_details.list_curve_points(backend.db, ADMIN, job_id).items[0].loss is None
    assert job_details.list_events(backend.db, ADMIN, job_id).items[0].text == "ab"
