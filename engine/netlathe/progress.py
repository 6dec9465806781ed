"""A running step's deadline, and the events and notes that it reports."""

import time

from netlathe.context import Message, Progress, StepContext
from netlathe.errors import Interrupted

PROGRESS_INTERVAL_SECONDS = 0.25


class Deadline:
    """A time limit of `seconds`, counted from construction."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._start_time = time.monotonic()

    @property
    def elapsed_seconds(self) -> float:
        """The seconds since construction."""
        return time.monotonic() - self._start_time

    @property
    def remaining_seconds(self) -> float:
        """The seconds until the deadline; negative after it."""
        return self.seconds - self.elapsed_seconds


class ProgressReporter:
    """Sends a step's events to its context, and collects its notes for the report."""

    def __init__(self, context: StepContext) -> None:
        self.context = context
        self.notes: list[str] = []
        self.resumed_seconds = 0.0  # of earlier attempts, whose checkpoint this one continues
        self._last_phase, self._last_event_time = "", 0.0

    def report_progress(self, phase: str, fraction: float = 0.0, *, may_stop: bool = True) -> None:
        """Emit a rate-limited event. With `may_stop`, raise Interrupted on a stop request."""
        if may_stop and self.context.should_stop():
            raise Interrupted(f"stopped while {phase}")
        is_due = time.monotonic() - self._last_event_time > PROGRESS_INTERVAL_SECONDS
        if phase != self._last_phase or is_due:
            self._last_phase, self._last_event_time = phase, time.monotonic()
            self.context.emit(Progress(phase=phase, fraction=min(max(fraction, 0.0), 1.0)))

    def log_message(self, text: str) -> None:
        """Add a line to the job's event log."""
        self.context.emit(Message(text=text))

    def add_note(self, text: str) -> None:
        """Add a sentence to the report's notes."""
        self.notes.append(text)
