"""The worker's handle to a child process and its watchdog process."""

import math
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import IO

from netlathe_worker import watchdog
from netlathe_worker.protocol import REPLY_ADAPTER, ChildReady, Reply
from netlathe_worker.slots import Slot

# The child parses users' files, so it gets no credentials for the database, broker or storage.
SECRET_VARIABLE_PREFIXES = ("NETLATHE_", "AWS_", "FSSPEC_", "PG", "POSTGRES_", "REDIS", "CELERY_")


def build_child_environment(slot: Slot) -> dict[str, str]:
    """Return the environment of a slot's child process, without credentials."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(SECRET_VARIABLE_PREFIXES)
    }
    defaults = {"OMP_NUM_THREADS": str(slot.threads), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return defaults | inherited | {"CUDA_VISIBLE_DEVICES": slot.gpu or ""}


def _write_line(process: subprocess.Popen[bytes], line: str) -> None:
    assert process.stdin
    with suppress(OSError, ValueError):  # the process has exited, which its status will show
        process.stdin.write(f"{line}\n".encode())
        process.stdin.flush()


class ChildProcess:
    """A process that runs steps on one slot, and a watchdog that kills it at a deadline."""

    def __init__(self, slot: Slot, stderr: IO[str] | None = None) -> None:
        def start_process(*arguments: str) -> subprocess.Popen[bytes]:
            return subprocess.Popen(
                [sys.executable, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=build_child_environment(slot),
                start_new_session=True,
            )

        # -P: a file in the working directory must not shadow a library.
        self._process = start_process("-P", "-m", "netlathe_worker.child", *map(str, slot.cores))
        self._watchdog = start_process("-I", "-S", watchdog.__file__, str(self._process.pid))
        self._replies: SimpleQueue[Reply] = SimpleQueue()
        self._deadline = math.inf
        self.ready_event = threading.Event()
        self._reader = threading.Thread(target=self._read_replies, daemon=True)
        self._reader.start()

    def _read_replies(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                if not line.endswith(b"\n"):  # the child was killed during a write
                    break
                reply = REPLY_ADAPTER.validate_json(line)
                if isinstance(reply, ChildReady):
                    self.ready_event.set()
                else:
                    self._replies.put(reply)

    def send_line(self, line: str) -> None:
        """Write one line of the protocol to the child's standard input."""
        _write_line(self._process, line)

    def receive_reply(self, timeout_seconds: float) -> Reply | None:
        """Return the child's next reply, or None after `timeout_seconds`."""
        try:
            return self._replies.get(timeout=timeout_seconds)
        except Empty:
            return None

    def set_kill_deadline(self, deadline: float) -> None:
        """Make the watchdog kill the child at this `time.monotonic()`, unless it is postponed."""
        if not self.is_deadline_exceeded:
            self._deadline = deadline
            timeout_seconds = max(deadline - time.monotonic(), 0)
            _write_line(self._watchdog, "" if timeout_seconds == math.inf else str(timeout_seconds))

    @property
    def is_deadline_exceeded(self) -> bool:
        """True if the watchdog has killed the child, or is about to."""
        return time.monotonic() > self._deadline

    @property
    def is_dead(self) -> bool:
        """True if the child has terminated, or is about to be killed."""
        return (
            self._process.poll() is not None
            or not self._reader.is_alive()
            or self.is_deadline_exceeded
        )

    @property
    def is_drained(self) -> bool:
        """True if the child has terminated and its reply queue is empty."""
        return self.is_dead and self._replies.empty()

    def kill(self) -> int:
        """Kill the child and the watchdog, and return the child's exit status."""
        if not self._reader.is_alive():  # it is exiting already, so keep its own status
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout=2)
        if self._watchdog.returncode is None:
            watchdog.kill_process_group(self._process.pid)
            self._watchdog.kill()
            self._watchdog.communicate()
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()
        return self._process.wait()
