"""The wall-clock time of each phase of a job, from its progress events."""

import time
from collections import Counter
from itertools import pairwise

from netlathe.context import Progress


class PhaseTimeline:
    """Attributes the interval between two progress events to the phase of the first."""

    def __init__(self):
        self._phase_starts = []

    def start_phase(self, phase):
        self._phase_starts.append((phase, time.monotonic()))

    def record_event(self, event):
        """The job's `on_event` callback."""
        if isinstance(event, Progress):
            self.start_phase(event.phase)

    def end_phase(self):
        """End the last phase. Call it when the job has returned."""
        self.start_phase("")

    def list_intervals(self):
        """Return each interval's phase, start time and end time."""
        return [
            (phase, start_time, end_time)
            for (phase, start_time), (_, end_time) in pairwise(self._phase_starts)
        ]

    def sum_seconds(self, key=lambda phase: phase):
        """Return the total seconds for each `key(phase)`, in order of first occurrence."""
        seconds = Counter()
        for phase, start_time, end_time in self.list_intervals():
            seconds[key(phase)] += end_time - start_time
        return seconds


def get_phase_verb(phase):
    """Return the first word of a phase, such as `training` for `training baseline`."""
    return phase.split()[0]
