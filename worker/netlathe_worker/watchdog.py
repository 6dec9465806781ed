"""The watchdog: a process that kills a child's process group on lease timeout or worker exit.

Each line on standard input is the timeout in seconds for the next line; an empty line disables it.
A thread in the child cannot do this, because it does not run while torch holds the GIL.
"""

import os
import signal
import sys
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue


def kill_process_group(pid: int) -> None:
    """Kill the process `pid` and, except on Windows, its process group."""
    with suppress(OSError):  # the process has already exited
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)


def main(pid: int) -> None:
    """Kill the process group `pid` on a timeout, or when standard input is closed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    lines: SimpleQueue[str | None] = SimpleQueue()

    def read_lines() -> None:
        for line in sys.stdin:
            lines.put(line.strip())
        lines.put(None)

    threading.Thread(target=read_lines, daemon=True).start()
    timeout_seconds = None
    with suppress(Empty):
        while (line := lines.get(timeout=timeout_seconds)) is not None:
            timeout_seconds = float(line) if line else None
    kill_process_group(pid)
    os._exit(0)  # a normal exit would block on the thread that reads standard input


if __name__ == "__main__":
    main(int(sys.argv[1]))
