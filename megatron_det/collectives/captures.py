"""Knowing when a CUDA graph is being captured, on any thread.

A sum is kernels and transfers, which a graph replays in the captured order, and its scratch comes from the graph's own
pool. But while any thread captures, none may ask CUDA whether an event is complete.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from megatron_det.compat.patches import Patches

#: What these have put off must be launched before a capture, or the graph would repeat it.
communicators: "weakref.WeakSet[Any]" = weakref.WeakSet()
#: Tells the capture that is under way from every other. None between captures.
current: object | None = None
_lock = threading.RLock()


def install(patches: Patches) -> None:
    @patches.around(torch.cuda.CUDAGraph, "capture_begin")
    def begin(capture_begin: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        global current
        for communicator in list(communicators):
            communicator.catch_up()
        with _lock:
            capture_begin(*args, **kwargs)
            current = object()

    @patches.around(torch.cuda.CUDAGraph, "capture_end")
    def end(capture_end: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        global current
        try:
            capture_end(*args, **kwargs)
        finally:
            current = None


@contextlib.contextmanager
def held_off() -> Iterator[bool]:
    """No capture begins inside. Yields whether events may be queried."""
    with _lock:
        yield current is None
