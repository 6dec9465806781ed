"""Fault injection for a cluster: once each in the tests, and repeatedly in the chaos benchmark."""

import signal
import time

from support.processes import filter_running_processes, wait_until


def find_checkpointed_training(cluster):
    """Return a candidate step that is training and has a checkpoint, and its worker; or None."""
    query = """SELECT * FROM steps WHERE state = 'running' AND phase LIKE %s AND fraction < 0.6
               AND name LIKE %s AND checkpoint LIKE %s || attempt"""
    workers = {worker.name: worker for worker in cluster.workers}
    rows = cluster.run_sql(query, "training%", "candidate%", "%/")
    steps = [step for step in rows if step.worker in workers]
    return (steps[0], workers[steps[0].worker]) if steps else None


def kill_worker(worker):
    """Send SIGKILL to the worker only, and restart it. Its child and watchdog must exit too."""
    orphans = worker.list_descendants()
    worker.stop(signal.SIGKILL)
    wait_until(
        lambda: not filter_running_processes(orphans),
        "a killed worker's child to end",
        timeout_seconds=20,
    )
    worker.start()


def freeze_worker(cluster, worker):
    """Suspend the worker until its lease has expired and its step has been reclaimed."""
    worker.popen.send_signal(signal.SIGSTOP)
    try:
        time.sleep(1.25 * cluster.variables["NETLATHE_LEASE_SECONDS"])
        query = "SELECT 1 FROM steps WHERE state = 'running' AND worker = %s"
        wait_until(
            lambda: not cluster.run_sql(query, worker.name), "a frozen worker to lose its step"
        )
    finally:
        worker.popen.send_signal(signal.SIGCONT)


def kill_api(cluster):
    cluster.api.stop(signal.SIGKILL)
    cluster.api.start()


def wipe_redis(cluster):
    cluster.redis.flush()
    cluster.redis.stop(signal.SIGKILL)
    cluster.redis.start()
