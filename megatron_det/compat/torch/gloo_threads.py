"""An exit that gloo's threads survive. For every torch version."""

import contextlib
import time
from pathlib import Path

_WORKER = "(pt_gloo_runloop) R"
_LONGEST_SECONDS = 2


def wait_until_idle() -> None:
    """For the last exit handler. A worker frees a collective's tensors after the caller has gone on.

    That takes the GIL, and aborts the process if Python has begun to finalise.
    """
    deadline, idle = time.monotonic() + _LONGEST_SECONDS, 0
    while idle < 2 and time.monotonic() < deadline:
        time.sleep(0.002)  # one that waits for the GIL can now run
        idle = 0 if any(map(_is_a_running_worker, Path("/proc/self/task").glob("*/stat"))) else idle + 1


def _is_a_running_worker(stat: Path) -> bool:
    with contextlib.suppress(OSError):  # the thread has ended
        return _WORKER in stat.read_text()
    return False
