"""Real jobs on Postgres, Redis and two workers, with each fault of the chaos benchmark once."""

import json
import signal
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

from netlathe.errors import InputError
from netlathe_service.schemas import ACTIVE_STATES
from support import faults
from support.processes import (
    ADMIN_KEY,
    NETLATHE_COMMAND,
    filter_running_processes,
    wait_until,
)


@pytest.fixture
def start_training(cluster, long_job):
    """Return a function that submits a job, and returns its ID and worker after a checkpoint."""

    def submit_and_wait(**fields):
        job_id = cluster.client.submit(**long_job | fields).id
        return job_id, wait_until(
            lambda: faults.find_checkpointed_training(cluster), "a checkpoint"
        )[1]

    return submit_and_wait


def get_candidate_step(cluster, job_id):
    return cluster.run_sql(
        "SELECT * FROM steps WHERE job = %s AND name = 'candidate-long'", job_id
    )[0]


def test_candidates_are_distributed_across_workers(cluster, short_job, tmp_path):
    plans = [{"name": name, "recipe": {"epochs": 10}} for name in ("a", "b")]
    job_id = cluster.client.submit(**short_job, plans=plans).id
    report = cluster.check_result(job_id, tmp_path)
    worker_names = {
        step["worker"] for step in cluster.list_steps(job_id) if step["kind"] == "candidate"
    }
    assert worker_names == {worker.name for worker in cluster.workers}
    assert {point["model"] for point in cluster.get_json(f"jobs/{job_id}/curves")["items"]} >= {
        "a",
        "b",
    }
    assert report.spec.model.startswith("upload:")
    assert str(cluster.directory) not in report.model_dump_json()
    job_directory = cluster.directory / "storage/jobs" / job_id
    wait_until(
        lambda: [path.name for path in job_directory.iterdir()] == ["finalise"],
        "intermediate files to be deleted",
    )
    [page] = job_directory.glob("finalise/*/report.html")
    assert page.read_bytes() == (tmp_path / "report.html").read_bytes()


def test_only_child_loads_torch_and_it_has_no_credentials(cluster):
    for worker in cluster.workers:
        variables = " ".join(worker.find_step_process().environ().values())
        assert "postgresql://" not in variables and "redis://" not in variables
        assert ADMIN_KEY not in variables
        mapped_paths = [memory.path for memory in worker.find_step_process().parent().memory_maps()]
        assert not any("libtorch" in path for path in mapped_paths)


def test_diverged_candidate_does_not_fail_the_job(cluster, short_job):
    plans = [{"name": "diverging", "recipe": {"learning_rate": 1000}}, {"name": "stable"}]
    job = cluster.client.wait(cluster.client.submit(**short_job, plans=plans).id)
    assert [model.name for model in cluster.client.report(job.id).candidates] == ["stable"]
    assert cluster.find_events(job.id, "diverged")


def test_bad_input_fails_without_retry_or_server_paths(cluster, short_job, tmp_path):
    (tmp_path / "notes.txt").write_text("not a model")
    for field in ("model", "dataset"):
        job = cluster.client.wait(
            cluster.client.submit(**short_job | {field: tmp_path / "notes.txt"}).id
        )
        assert (job.state, job.bad_input) == ("failed", True)
        assert str(cluster.directory) not in job.error
        assert [step["attempt"] for step in cluster.list_steps(job.id)] == [1]


def test_configured_limits_apply_in_the_engine(cluster, short_job, tmp_path):
    with zipfile.ZipFile(tmp_path / "big.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("cats/1.png", bytes(1_000_001))
    job = cluster.client.wait(cluster.client.submit(short_job["model"], tmp_path / "big.zip").id)
    assert job.bad_input and "limit of 1,000,000 bytes" in job.error


def test_workers_inspect_and_predict(cluster, short_job, tmp_path):
    inspection = cluster.client.inspect(**short_job)
    assert inspection.data.labels == list("0123456789") and inspection.layers
    with pytest.raises(InputError, match="model"):
        cluster.client.inspect(__file__, "sample:digits")

    job_id = cluster.client.wait(cluster.client.submit(**short_job).id).id
    Image.new("L", (30, 20), 100).save(tmp_path / "gray.png")

    def run_prediction(image_path):
        path = f"jobs/{job_id}/models/baseline/predictions"
        request_id = cluster.http.post(path, files={"file": image_path.read_bytes()}).json()["id"]
        wait_until(
            lambda: cluster.get_json(f"errands/{request_id}")["state"] not in ACTIVE_STATES,
            "a result",
        )
        return cluster.get_json(f"errands/{request_id}")

    label, probability = run_prediction(tmp_path / "gray.png")["prediction"]["labels"][0]
    assert run_prediction(Path(__file__))["bad_input"]
    model_directory = cluster.client.download(job_id, tmp_path / "out") / "baseline"
    local_output = subprocess.check_output(
        [*NETLATHE_COMMAND, "predict", model_directory, tmp_path / "gray.png", "--json"]
    )
    assert json.loads(local_output)[0]["labels"][0] == [label, pytest.approx(probability)]


def test_cancel_frees_the_slot_and_a_retry_resumes(cluster, start_training, tmp_path):
    job_id, worker = start_training()
    child = worker.find_step_process()
    cluster.client.cancel(job_id)
    wait_until(
        lambda: f"of job {job_id} was cancelled" in worker.log.read_text(), "the step to stop"
    )
    cluster.client.retry(job_id)
    cluster.check_result(job_id, tmp_path)
    assert cluster.find_events(job_id, "Resumed training") and worker.find_step_process() == child


def test_job_survives_redis_flush_and_api_kill(cluster, short_job, tmp_path):
    for worker in cluster.workers:
        worker.popen.send_signal(signal.SIGSTOP)  # so that only Redis has the message
    job_id = cluster.client.submit(**short_job).id
    future = ThreadPoolExecutor().submit(cluster.client.wait, job_id)
    faults.wipe_redis(cluster)
    for worker in cluster.workers:
        worker.popen.send_signal(signal.SIGCONT)
    faults.kill_api(cluster)
    assert future.result().state == "succeeded"
    cluster.check_result(job_id, tmp_path)


def test_step_survives_postgres_restart(cluster, start_training, tmp_path):
    job_id, _ = start_training()
    cluster.postgres.crash_and_restart()
    cluster.check_result(job_id, tmp_path)


def test_training_resumes_after_worker_is_killed(cluster, start_training, tmp_path):
    job_id, worker = start_training()
    faults.kill_worker(worker)
    cluster.check_result(job_id, tmp_path)
    assert cluster.find_events(job_id, "stopped responding") and cluster.find_events(
        job_id, "Resumed training"
    )


def test_suspended_worker_loses_its_lease_and_child(cluster, start_training, tmp_path):
    job_id, worker = start_training()
    child = worker.find_step_process()
    faults.freeze_worker(cluster, worker)
    assert not filter_running_processes([child])
    cluster.check_result(job_id, tmp_path)
    assert get_candidate_step(cluster, job_id).attempt == 2


def test_out_of_memory_retry_halves_the_batch_size(cluster, start_training, tmp_path):
    job_id, worker = start_training(
        plans=[{"name": "long", "recipe": {"epochs": 40, "batch_size": 64}}]
    )
    worker.find_step_process().kill()
    report = cluster.check_result(job_id, tmp_path)
    assert report.candidates[0].recipe.batch_size == 32


def test_sigterm_checkpoints_and_requeues_the_step(cluster, start_training, tmp_path):
    job_id, worker = start_training()
    descendants = worker.list_descendants()
    assert worker.stop() == 0 and not filter_running_processes(descendants)
    cluster.check_result(job_id, tmp_path)
    assert cluster.find_events(job_id, "Requeued") and cluster.find_events(
        job_id, "Resumed training"
    )
    assert get_candidate_step(cluster, job_id).crash_count == 0
    assert worker.name not in [worker_view["name"] for worker_view in cluster.get_json("workers")]
    worker.start()
