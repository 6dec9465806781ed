"""A measured latency excludes the time in which the timed thread was not running."""

import time

from netlathe.export.runtime import time_call


def test_time_call_excludes_descheduled_time():
    def compute_and_sleep():
        start_time = time.thread_time()
        while time.thread_time() - start_time < 0.01:
            pass
        time.sleep(0.2)

    assert 0.01 <= time_call(compute_and_sleep) < 0.1
