"""Random stalls, which show whether a result depends on timing."""

import contextlib
import ctypes
import random
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def stalling(longest: float = 0.004, period: float = 0.04) -> Iterator[None]:
    """Stall this process for up to `longest` seconds, about once in `period`, wherever it happens to be."""
    # Unlike time.sleep, a call through PyDLL keeps the GIL, and so holds up every Python thread.
    sleep_holding_the_gil = ctypes.PyDLL(None).usleep
    chance, done = random.SystemRandom(), threading.Event()

    def stall() -> None:
        while not done.wait(chance.uniform(0, 2 * period)):
            sleep_holding_the_gil(int(chance.uniform(0, longest) * 1e6))

    thread = threading.Thread(target=stall, name="jitter", daemon=True)
    thread.start()
    try:
        yield
    finally:
        if thread.is_alive():  # which it is not in a fork, where it may have left the event locked
            done.set()
            thread.join()


def is_stalling() -> bool:
    return any(each.name == "jitter" for each in threading.enumerate())
