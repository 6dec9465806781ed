"""Each worker's periodic tasks: reclaim expired leases, resend messages, and apply retention."""

import time
from collections.abc import Sequence

from netlathe_service.orchestration.backend import Backend
from netlathe_service.store import leases, transitions, workers
from netlathe_worker import workspace

SWEEP_INTERVAL_SECONDS = 2.0
PURGE_INTERVAL_SECONDS = 5.0
RETENTION_INTERVAL_SECONDS = 60.0


class Sweeper:
    """Ensures that neither a lost message nor a dead worker leaves a job unfinished."""

    def __init__(self, backend: Backend, queues: Sequence[str]) -> None:
        self.backend = backend
        self.queues = queues
        self._next_retention_time = self._next_purge_time = 0.0

    def _notify_queue(self, queue: str, idle_slot_count: int) -> None:
        # A busy slot claims its next step without a message, so only idle slots need one.
        if idle_slot_count > 0 and (
            ready_count := leases.count_ready_steps(self.backend.db, queue, idle_slot_count)
        ):
            self.backend.broker.notify_workers(queue, ready_count)

    def notify_idle_slots(self) -> None:
        """Notify all idle slots but the caller, which has finished a step and claims the next."""
        for queue in self.queues:
            live_workers = workers.list_workers(self.backend.db, queue)
            self._notify_queue(
                queue, sum(len(worker.slots) - worker.busy for worker in live_workers) - 1
            )

    def run_sweep(self, idle_slot_count: int) -> None:
        """Reclaim expired leases, notify idle slots, and run the deletions that are due."""
        settings = self.backend.settings
        transitions.reclaim_expired_leases(self.backend.db, settings.max_crashes)
        for queue in self.queues:
            self._notify_queue(queue, idle_slot_count)
        if time.monotonic() > self._next_retention_time:
            self._next_retention_time = time.monotonic() + RETENTION_INTERVAL_SECONDS
            workspace.trim_mirror(self.backend)
            self.backend.delete_expired_data(settings.keep_days and settings.keep_days * 86_400)
        if time.monotonic() > self._next_purge_time:
            self._next_purge_time = time.monotonic() + PURGE_INTERVAL_SECONDS
            self.backend.purge_host_files()
