"""Run real jobs on two workers while injecting faults into the workers, API, Redis and Postgres.

python -m benchmarks.chaos [--jobs 100]
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from support import faults
from support.cluster import Cluster
from support.processes import filter_running_processes, wait_until
from support.tiny_models import create_tiny_job

SETTINGS = {"NETLATHE_LEASE_SECONDS": 4, "NETLATHE_CHECKPOINT_SECONDS": 0.1}


def make_job_variant(job: dict, index: int) -> dict:
    """Seeds repeat, so some jobs reuse a baseline. Every fifth trains long enough to be killed."""
    training = job["training"] | {"max_epochs": 2 if index % 5 else 25}
    return job | {"seed": index % 10, "training": training}


def find_run_processes(run_directory: Path) -> list[psutil.Process]:
    """Return every process whose CHAOS_RUN variable is `run_directory`, including orphans."""
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("CHAOS_RUN") == str(run_directory):
                processes.append(process)
    return filter_running_processes(processes)


def inject_faults(cluster: Cluster, is_finished, interval_seconds: float) -> tuple[Counter, list]:
    """Cycle through the faults until `is_finished()`. Return their counts, and the killed steps."""
    rng = random.Random(0)
    killed_steps = []

    def kill_training_worker() -> None:
        step_and_worker = wait_until(
            lambda: faults.find_checkpointed_training(cluster) or is_finished(), "a checkpoint"
        )
        if not is_finished():
            step, worker = step_and_worker
            killed_steps.append(step)
            faults.kill_worker(worker)

    injectors = {
        "worker killed in training": kill_training_worker,
        "API killed": lambda: faults.kill_api(cluster),
        "worker frozen": lambda: faults.freeze_worker(cluster, rng.choice(cluster.workers)),
        "Redis wiped": lambda: faults.wipe_redis(cluster),
        "worker killed at random": lambda: faults.kill_worker(rng.choice(cluster.workers)),
        "Postgres restarted": lambda: cluster.postgres.crash_and_restart(rng.uniform(0, 6)),
    }
    injection_counts: Counter = Counter()
    while True:
        for name, injector in injectors.items():
            time.sleep(rng.uniform(0.5, 1.5) * interval_seconds)
            injector()
            if is_finished():
                return injection_counts, killed_steps
            injection_counts[name] += 1
            print(name, flush=True)


def has_resumed(cluster: Cluster, step) -> bool:
    events = cluster.find_events(step.job, "Resumed training")
    return any(event.step == step.name for event in events)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100)
    parser.add_argument("--interval-seconds", type=float, default=4, help="mean, between faults")
    args = parser.parse_args()
    start_time = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch_directory:
        run_directory = Path(scratch_directory)
        job = create_tiny_job(run_directory / "tiny")
        with Cluster(run_directory, durable=True, CHAOS_RUN=run_directory, **SETTINGS) as cluster:
            jobs = [make_job_variant(job, index) for index in range(args.jobs)]
            batch = cluster.client.submit_batch(jobs)
            # A single call, which must survive every fault.
            future = ThreadPoolExecutor().submit(cluster.client.wait_batch, batch.id)
            injection_counts, killed_steps = inject_faults(
                cluster, future.done, args.interval_seconds
            )
            state_counts = future.result().counts
            print(f"\nFaults: {dict(injection_counts)}")
            print(f"Jobs after {time.monotonic() - start_time:.0f} s: {state_counts}")

            model_count = 0
            for job_id in batch.jobs:
                report = cluster.check_result(job_id, run_directory / "out" / job_id)
                model_count += len(report.models)
            print(f"Models, each stored once and loadable: {model_count}")
            query = "SELECT sum(attempt - 1), count(*) FROM steps"
            [(retry_count, step_count)] = cluster.run_sql(query)
            print(f"Attempts lost: {retry_count}, in {step_count} steps")
            resumed_count = sum(has_resumed(cluster, step) for step in killed_steps)
            print(f"Steps killed after a checkpoint: {len(killed_steps)}; resumed: {resumed_count}")
            assert killed_steps and resumed_count == len(killed_steps)
            assert find_run_processes(run_directory)
        leaked_processes = find_run_processes(run_directory)
        print(f"Leaked processes: {len(leaked_processes)}")
        assert not leaked_processes, leaked_processes


if __name__ == "__main__":
    main()
