"""A Celery worker with a thread pool, and one reusable child process per slot."""

import logging
import socket
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from secrets import token_hex
from typing import IO, Self

from celery.worker import WorkController
from sqlalchemy.exc import SQLAlchemyError

from netlathe_service.orchestration.backend import Backend
from netlathe_service.orchestration.broker import CPU_QUEUE, GPU_QUEUE, TASK_NAME
from netlathe_service.store import leases, workers
from netlathe_worker.attempt import Attempt
from netlathe_worker.process import ChildProcess
from netlathe_worker.slots import Slot
from netlathe_worker.supervisor import ReportWriter, WorkerContext
from netlathe_worker.sweeper import SWEEP_INTERVAL_SECONDS, Sweeper

logger = logging.getLogger(__name__)


class Worker:
    """Runs steps inside its `with` block. On exit, it checkpoints and requeues running steps."""

    def __init__(
        self,
        backend: Backend,
        slots: list[Slot],
        write_report_html: ReportWriter,
        stderr: IO[str] | None = None,
    ) -> None:
        self.backend = backend
        self.slots = slots
        self._stderr = stderr
        self.name = f"{socket.gethostname()}-{token_hex(3)}"
        # In embedded mode there is no other worker, so a GPU job must fail rather than wait.
        reads_gpu_queue = slots[0].gpu or backend.settings.embedded
        shared_queues = [CPU_QUEUE, GPU_QUEUE] if reads_gpu_queue else [CPU_QUEUE]
        self.queues = [backend.private_queue] if backend.private_queue else shared_queues
        self.sweep_completed = threading.Event()
        self._lease_seconds = backend.settings.lease_seconds
        self._sweeper = Sweeper(backend, self.queues)
        self._children: dict[Slot, ChildProcess] = {}
        self._idle_slots: SimpleQueue[Slot] = SimpleQueue()
        self._shutdown_event = threading.Event()
        self._context = WorkerContext(backend, self.queues, write_report_html, self._shutdown_event)

    def __enter__(self) -> Self:
        for slot in self.slots:
            self._get_live_child(slot)
            self._idle_slots.put(slot)
        self.backend.db.preallocate_wal()
        celery = self.backend.broker.celery
        celery.set_default()  # the pool's threads look their task up there
        celery.task(name=TASK_NAME, shared_queues=False, lazy=False)(self.run_ready_steps)
        consumer = WorkController(
            app=celery,
            hostname=self.name,
            pool="threads",
            concurrency=len(self.slots),
            queues=self.queues,
            without_heartbeat=True,
            without_mingle=True,
            without_gossip=True,
        )
        # Celery notices a free slot only when its event loop runs, by default once a second.
        consumer.timer.call_repeatedly(0.1, lambda: None)
        self._consumer_thread = threading.Thread(target=consumer.start, daemon=True)
        self._consumer_thread.start()
        self._record_heartbeat()
        self._sweeper_thread = threading.Thread(target=self._sweep_until_shutdown, daemon=True)
        self._sweeper_thread.start()
        labels = " and ".join(slot.label for slot in self.slots)
        logger.info("Worker %s is ready, with the slots %s", self.name, labels)
        return self

    def __exit__(self, *_: object) -> None:
        self._shutdown_event.set()
        try:
            for _slot in self.slots:
                self._idle_slots.get()
        finally:  # a second Ctrl-C does not wait for checkpoints
            for child in self._children.values():
                child.kill()
        self._sweeper_thread.join(timeout=5)
        with suppress(SQLAlchemyError):
            workers.deregister_worker(self.backend.db, self.name)

    @property
    def is_alive(self) -> bool:
        """True while the thread that consumes the broker's messages is running."""
        return self._consumer_thread.is_alive()

    def _record_heartbeat(self) -> None:
        labels = [slot.label for slot in self.slots]
        workers.record_heartbeat(
            self.backend.db, self.name, self.queues, labels, self._lease_seconds
        )

    def _sweep_until_shutdown(self) -> None:
        while not self._shutdown_event.wait(min(SWEEP_INTERVAL_SECONDS, self._lease_seconds / 3)):
            try:
                self._record_heartbeat()
                self._sweeper.run_sweep(self._idle_slots.qsize())
                self.sweep_completed.set()
            except Exception as error:
                logger.warning("The sweep failed, and will be retried: %s", error)

    def _get_live_child(self, slot: Slot) -> ChildProcess:
        child = self._children.get(slot)
        # Not `is_drained`: the next step would receive a dead child's unread reply.
        if child is None or child.is_dead:
            if child:
                child.kill()
            child = self._children[slot] = ChildProcess(slot, self._stderr)
        return child

    def run_ready_steps(self) -> None:
        """The only Celery task: acquire a slot, and run steps until none is ready."""
        with suppress(Empty):
            slot = self._idle_slots.get_nowait()
            try:
                while not self._shutdown_event.is_set() and self._run_next_step(slot):
                    self._sweeper.notify_idle_slots()
            except Exception as error:
                logger.warning("A slot failed; the sweeper will notify it again: %r", error)
            finally:
                self._idle_slots.put(slot)

    def _run_next_step(self, slot: Slot) -> bool:
        # During an outage, steps wait and consume no retries.
        self.backend.storage.ensure_root_exists()
        child = self._get_live_child(slot)
        lease = leases.claim_step(self.backend.db, self.name, self.queues, self._lease_seconds)
        if lease:
            Attempt(self._context, lease, child).run_step()
        return lease is not None
