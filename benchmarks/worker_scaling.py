"""The speedup of two single-core workers over one on a job's candidates, and cancellation latency.

python -m benchmarks.worker_scaling
"""

import signal
import statistics
import tempfile
from pathlib import Path

from support.cluster import Cluster
from support.processes import wait_until
from support.tiny_models import create_tiny_job

CANDIDATE_COUNT = 6
EPOCH_COUNT = 40
ROUND_COUNT = 3


def add_fixed_plans(job: dict, plan_count: int, epochs: float) -> dict:
    """Return `job` with plans of fixed epochs: time-limited training would hide any overhead."""
    recipe = {"epochs": epochs, "learning_rate": 0.01, "batch_size": 64, "precision": "float32"}
    return job | {"plans": [{"name": f"c{index}", "recipe": recipe} for index in range(plan_count)]}


def measure_candidate_seconds(cluster: Cluster, job: dict) -> float:
    """Return the database's time from the end of planning to the end of the last candidate."""
    finished_job = cluster.client.wait(cluster.client.submit(**job).id)
    assert finished_job.state == "succeeded", finished_job.error
    end_times = {event.step: event.at for event in cluster.find_events(finished_job.id, "Finished")}
    last_end_time = max(time for step, time in end_times.items() if step.startswith("candidate"))
    seconds = (last_end_time - end_times["plan-1"]).total_seconds()
    steps = [step for step in cluster.list_steps(finished_job.id) if step["kind"] == "candidate"]
    worker_count = len({step["worker"] for step in steps})
    step_seconds = [step["seconds"] for step in steps]
    utilization = sum(step_seconds) / worker_count / seconds
    print(
        f"{worker_count} active: {seconds:.1f} s; "
        f"{statistics.mean(step_seconds):.2f} s per candidate; {utilization:.0%} utilization"
    )
    return seconds


def measure_cancellation_seconds(cluster: Cluster, job: dict, phase: str) -> float:
    """Return the time from canceling a job in `phase` until its slot starts the next job."""
    client = cluster.client
    running_id = client.submit(**job).id

    def is_in_phase() -> bool:
        return any(
            activity.step.startswith("candidate") and phase in activity.phase
            for activity in client.job(running_id).activity
        )

    wait_until(is_in_phase, phase)
    queued_id = client.submit(**job).id
    cancel_time = client.cancel(running_id).ended_at
    start_time = wait_until(lambda: client.job(queued_id).started_at, "the next job")
    client.cancel(queued_id)
    return (start_time - cancel_time).total_seconds()


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, Cluster(directory, durable=True) as cluster:
        tiny_job = create_tiny_job(Path(directory))
        warmup_job = add_fixed_plans(tiny_job, plan_count=4, epochs=30)
        cluster.client.wait(cluster.client.submit(**warmup_job).id)
        job = add_fixed_plans(tiny_job, CANDIDATE_COUNT, EPOCH_COUNT)
        second_worker = cluster.workers[1]
        speedups = []
        for _ in range(ROUND_COUNT):
            two_worker_seconds = measure_candidate_seconds(cluster, job)
            second_worker.popen.send_signal(signal.SIGSTOP)  # suspended, so it needs no new warm-up
            speedups.append(measure_candidate_seconds(cluster, job) / two_worker_seconds)
            second_worker.popen.send_signal(signal.SIGCONT)
            wait_until(lambda: len(cluster.get_json("workers")) == 2, "both workers' heartbeats")
        print(f"Two workers are {statistics.median(speedups):.2f} times as fast as one")

        second_worker.stop()
        for phase, epochs in (("training", 1000), ("export", 0)):
            job = add_fixed_plans(tiny_job, plan_count=8, epochs=epochs)
            seconds = max(measure_cancellation_seconds(cluster, job, phase) for _ in range(3))
            print(f"Cancel during {phase} frees the slot in {seconds:.2f} s at most")


if __name__ == "__main__":
    main()
