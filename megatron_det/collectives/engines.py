"""Where and when a group's collectives run. Both engines keep them in the order in which they were issued.

`run` runs `job`, which reads or writes `tensors`. If the caller will not `wait`, in the background.
"""

import atexit
import collections
import queue
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_det.collectives import captures
from megatron_det.collectives.log import Entry
from megatron_det.collectives.work import Done, StreamWork, ThreadWork

Job = Callable[[], None]


class ThreadEngine:
    """For a transport that blocks the host. The worker starts with the first asynchronous operation."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: queue.SimpleQueue[tuple[Job, ThreadWork] | None] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None
        self._submitted = self._ended = 0
        self._streams: dict[torch.device, Any] = {}

    def run(self, job: Job, entry: Entry, tensors: list[Tensor], result: list[Tensor], wait: bool) -> Done:
        # A future's callback runs on the worker. If it queued an operation and waited, it would wait forever.
        if self._worker is threading.current_thread():
            return self._run_here(job, entry, result)
        with self._lock:
            if wait and self._ended == self._submitted:
                return self._run_here(job, entry, result)
            if tensors and tensors[0].is_cuda:
                job = self._after_current_stream(job, tensors[0].device)
            if self._worker is None:
                self._worker = threading.Thread(target=self._serve, name="megatron_det worker", daemon=True)
                self._worker.start()
                atexit.register(self._stop, 1.0)
            work = ThreadWork(result, entry.call)
            self._submitted += 1
            self._queue.put((lambda: self._finish(job, entry), work))
        if wait:
            work.wait()
        return work

    def _run_here(self, job: Job, entry: Entry, result: list[Tensor]) -> Done:
        self._finish(job, entry)
        return Done(result)

    @staticmethod
    def _finish(job: Job, entry: Entry) -> None:
        job()
        entry.finished = True

    def _after_current_stream(self, job: Job, device: torch.device) -> Job:
        """Copy to and from the host on a side stream, once the caller's stream has produced the inputs."""
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        stream, ready = self._streams[device], torch.cuda.current_stream(device).record_event()

        def on_side_stream() -> None:
            with torch.cuda.device(device), torch.cuda.stream(stream):
                stream.wait_event(ready)
                job()
            stream.synchronize()

        return on_side_stream

    def _serve(self) -> None:
        while item := self._queue.get():
            job, work = item
            error = None
            try:
                job()
            except BaseException as raised:
                error = raised
            del item, job
            # Callbacks may issue operations here, so the caller's thread must not run any until they end.
            work.complete(error)
            self._ended += 1
            del work, error

    def _stop(self, timeout: float | None) -> None:
        if self._worker is not None:
            self._queue.put(None)
            self._worker.join(timeout)
            self._worker = None

    def close(self) -> None:
        atexit.unregister(self._stop)
        self._stop(None)


class StreamEngine:
    """For a transport that enqueues on CUDA streams.

    There is no worker: it would launch the kernels of different groups in a different order on each rank. An
    operation that is waited for runs on the caller's stream, and any other on the group's side stream.
    """

    def __init__(self, high_priority: bool = False) -> None:
        self._priority = -1 if high_priority else 0
        self._side: Any = None
        #: The latest collective's stream and event, and the capture that they belong to.
        self._last: tuple[Any, Any, object] | None = None
        # The allocator would hand a freed tensor to the caller's stream while the side stream still uses it.
        self._held: collections.deque[tuple[Any, list[Tensor]]] = collections.deque()

    def run(self, job: Job, entry: Entry, tensors: list[Tensor], result: list[Tensor], wait: bool) -> Done:
        if not tensors or not tensors[0].is_cuda:
            job()
            entry.finished = True
            return Done(result)
        device = tensors[0].device
        stream = current = torch.cuda.current_stream(device)
        if not wait:
            if self._side is None:
                self._side = torch.cuda.Stream(device, priority=self._priority)
            stream = self._side
            stream.wait_stream(current)
        self._follow(stream)
        if wait and device.index == torch.cuda.current_device():
            job()  # Entering the two contexts would cost as much as a small collective.
        else:
            with torch.cuda.device(device), torch.cuda.stream(stream):
                job()
        event = stream.record_event()
        held = [] if wait else list(tensors)
        self._last = stream, event, captures.current
        if captures.current is None:
            entry.probe = event.query
            while self._held and self._is_over(*self._held[0]):
                self._held.popleft()
        else:
            entry.finished = True
        if held:
            self._held.append((event if captures.current is None else None, held))
        return StreamWork(result, stream, event, held)

    @staticmethod
    def _is_over(event: Any, held: list[Tensor]) -> bool:
        """What a capture held has no event, and is kept to its end."""
        return not held or event is None or event.query()

    def _follow(self, stream: Any) -> None:
        """Make `stream` wait for the group's latest collective. No event can be awaited across a capture's edge."""
        if self._last is not None and self._last[0] != stream and self._last[2] is captures.current:
            stream.wait_event(self._last[1])

    def close(self) -> None:
        for _, tensors in self._held:
            for tensor in tensors:
                tensor.record_stream(self._side)
        self._held.clear()
        self._last = None


Engine = ThreadEngine | StreamEngine
