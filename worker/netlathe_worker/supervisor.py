"""Supervise the child process during one step: cancellation, shutdown, preemption and timeouts."""

import math
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum, auto
from pathlib import Path

from sqlalchemy.exc import SQLAlchemyError

from netlathe.context import Checkpointed
from netlathe_service.orchestration.backend import Backend
from netlathe_service.store import inference_requests
from netlathe_service.store.leases import Lease
from netlathe_worker.child import is_disk_full
from netlathe_worker.heartbeat import Heartbeat
from netlathe_worker.process import ChildProcess
from netlathe_worker.protocol import STOP_COMMAND, StepFailed, StepRequest, StepSucceeded

POLL_INTERVAL_SECONDS = 0.1
# If a cancelled step stops within this time, its process is reused for the next step.
CANCEL_TIMEOUT_SECONDS = 1.0
SIGKILL_EXIT_STATUS = -9
INTERRUPTED = StepFailed(cause="interrupted", reason="the worker stopped the step")

# Takes a job's ID and its result directory.
ReportWriter = Callable[[Backend, str, Path], None]


@dataclass(frozen=True)
class WorkerContext:
    """The state that all attempts of one worker share."""

    backend: Backend
    queues: Collection[str]
    write_report_html: ReportWriter
    shutdown_event: threading.Event


class StopReason(IntEnum):
    """Why a step must stop before it finishes. A later member takes precedence."""

    NONE = auto()
    PREEMPTED = auto()  # an inference request is waiting for the slot
    SHUTDOWN = auto()  # the worker is exiting
    LEASE_LOST = auto()  # the job was cancelled, or the step was reassigned
    STALLED = auto()  # the step sent no event for NETLATHE_STALL_SECONDS


class StepSupervisor:
    """Sends one request to the child process, and relays its events until it ends."""

    def __init__(
        self, context: WorkerContext, lease: Lease, child: ChildProcess, heartbeat: Heartbeat
    ) -> None:
        self.stop_reason = StopReason.NONE
        self._context = context
        self._backend = context.backend
        self._settings = context.backend.settings
        self._lease = lease
        self._child = child
        self._heartbeat = heartbeat
        self._start_time = time.monotonic()
        self._setup_seconds = math.inf  # from the attempt's start to the start of training
        self._kill_deadline = math.inf

    def run_request(self, request: StepRequest) -> StepSucceeded | StepFailed:
        """Return the child's final reply, or a failure if the child is killed or dies."""
        child = self._child
        while not child.ready_event.wait(POLL_INTERVAL_SECONDS) and not child.is_drained:
            if self._detect_stop_reason(idle_seconds=0) is not StopReason.NONE:
                return INTERRUPTED
        child.send_line(request.model_dump_json())
        last_message_time = time.monotonic()
        while not child.is_drained:
            reply = child.receive_reply(POLL_INTERVAL_SECONDS)
            if isinstance(reply, StepSucceeded | StepFailed):
                if isinstance(reply, StepFailed) and reply.cause == "crash":
                    child.kill()  # after a CUDA error, the process is unusable
                return reply
            if reply:
                if isinstance(reply, Checkpointed) and not self._heartbeat.is_lease_lost:
                    self._handle_checkpoint()
                self._heartbeat.pending_events.append(reply)
                last_message_time = time.monotonic()
            self._request_stop(self._detect_stop_reason(time.monotonic() - last_message_time))
            if time.monotonic() >= self._kill_deadline:
                return self._kill_after_timeout()
        return self._diagnose_exit()

    def build_crash_reply(self, reason: str) -> StepFailed:
        """Return the failure for a crash, attributed to a full disk if one is full."""
        is_full = is_disk_full(reason, self._settings.home, self._backend.storage.local_root)
        return StepFailed(cause="disk_full" if is_full else "crash", reason=reason)

    def _detect_stop_reason(self, idle_seconds: float) -> StopReason:
        if idle_seconds > self._settings.stall_seconds:
            return StopReason.STALLED
        if self._heartbeat.is_lease_lost:
            return StopReason.LEASE_LOST
        if self._context.shutdown_event.is_set():
            return StopReason.SHUTDOWN
        return StopReason.NONE

    def _request_stop(self, reason: StopReason) -> None:
        """Ask the child to stop, and set the deadline after which it is killed."""
        if reason <= self.stop_reason:
            return
        if self.stop_reason is StopReason.NONE:
            self._child.send_line(STOP_COMMAND)
        timeout_seconds = {
            StopReason.PREEMPTED: math.inf,
            StopReason.SHUTDOWN: self._settings.stop_seconds,
            StopReason.LEASE_LOST: CANCEL_TIMEOUT_SECONDS,
            StopReason.STALLED: 0,
        }[reason]
        self.stop_reason = reason
        self._kill_deadline = min(self._kill_deadline, time.monotonic() + timeout_seconds)

    def _handle_checkpoint(self) -> None:
        """Publish the checkpoint, and preempt the step if an inference request is waiting.

        The request never runs concurrently with the step, which could distort a latency.
        """
        self._backend.storage.publish_files(self._lease.checkpoint_key)
        elapsed_seconds = time.monotonic() - self._start_time
        setup_seconds = elapsed_seconds - self._settings.checkpoint_seconds
        self._setup_seconds = min(self._setup_seconds, setup_seconds)
        # The next attempt repeats the setup, so this limits the overhead of preemption to 50%.
        if self.stop_reason is StopReason.NONE and elapsed_seconds > 2 * self._setup_seconds:
            with suppress(SQLAlchemyError):
                if inference_requests.has_waiting_request(self._backend.db, self._context.queues):
                    self._request_stop(StopReason.PREEMPTED)

    def _kill_after_timeout(self) -> StepFailed:
        self._child.kill()
        if self.stop_reason is not StopReason.STALLED:
            return INTERRUPTED
        timeout_seconds = self._settings.stall_seconds
        return self.build_crash_reply(
            f"step {self._lease.step} sent no progress event for {timeout_seconds:g} s "
            "(NETLATHE_STALL_SECONDS); its process was killed"
        )

    def _diagnose_exit(self) -> StepFailed:
        """Return the failure for a child process that exited without a final reply."""
        is_deadline_exceeded = self._child.is_deadline_exceeded
        exit_status = self._child.kill()
        if self._context.shutdown_event.is_set():
            return INTERRUPTED
        if is_deadline_exceeded:
            return self.build_crash_reply("the step's lease expired (NETLATHE_LEASE_SECONDS)")
        if exit_status == SIGKILL_EXIT_STATUS:
            reason = "the step's process received SIGKILL, probably for lack of memory"
            return StepFailed(cause="out_of_memory", reason=reason)
        return self.build_crash_reply(
            f"the step's process exited with status {exit_status}; see the worker's log"
        )
