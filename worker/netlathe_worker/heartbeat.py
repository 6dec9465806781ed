"""Renew a step's lease while it runs, and write its events to the database."""

import logging
import math
import threading
import time
from typing import Self

from sqlalchemy.exc import SQLAlchemyError

from netlathe.context import Event
from netlathe_service.errors import LeaseLost
from netlathe_service.store import leases
from netlathe_service.store.database import Database
from netlathe_worker.process import ChildProcess

# Also the latency of a cancellation, and the update interval of the progress bars.
HEARTBEAT_INTERVAL_SECONDS = 0.5

logger = logging.getLogger(__name__)


class Heartbeat:
    """Renews the lease in a thread, because a file transfer may take longer than the lease."""

    def __init__(
        self, db: Database, lease: leases.Lease, lease_seconds: float, child: ChildProcess
    ) -> None:
        self.pending_events: list[Event] = []
        self.is_lease_lost = False
        self._db = db
        self._lease = lease
        self._lease_seconds = lease_seconds
        self._child = child
        self._start_time = time.monotonic()
        self._exit_event = threading.Event()
        self._thread = threading.Thread(target=self._renew_until_exit, daemon=True)

    def __enter__(self) -> Self:
        self._child.set_kill_deadline(self._start_time + self._lease_seconds)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_event.set()
        self._thread.join()
        self._child.set_kill_deadline(math.inf)

    def flush_events(self) -> None:
        """Renew the lease, and store the pending events."""
        elapsed_seconds = time.monotonic() - self._start_time
        events = self.pending_events[:]
        leases.renew_lease(self._db, self._lease, self._lease_seconds, elapsed_seconds, events)
        del self.pending_events[: len(events)]

    def _renew_until_exit(self) -> None:
        while not self._exit_event.wait(min(HEARTBEAT_INTERVAL_SECONDS, self._lease_seconds / 4)):
            deadline = time.monotonic() + self._lease_seconds
            try:
                self.flush_events()
                self._child.set_kill_deadline(deadline)
            except LeaseLost:
                self.is_lease_lost = True
                return
            except SQLAlchemyError as error:
                log_fields = {"job": self._lease.job, "step": self._lease.step}
                logger.warning("The lease could not be renewed: %s", error, extra=log_fields)
