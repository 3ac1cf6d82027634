"""The handles that operations return."""

import datetime
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future


class CollectiveError(dist.DistBackendError):
    """An operation on a fixed-order group did not complete. The message says which ranks are the cause."""


def _new_future(tensors: Sequence[Tensor]) -> Future:
    return Future(devices=[tensors[0].device] if tensors and tensors[0].is_cuda else None)


class Done(dist.Work):
    """Work that is complete. Also the base of the others: torch's own methods do not see Python state."""

    def __init__(self, result: list[Tensor]) -> None:
        super().__init__()
        self._result = result

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> Future:
        self.wait()
        future = _new_future(self._result)
        future.set_result(self._result)
        return future

    def take_held(self) -> list[Tensor]:
        """The tensors that it keeps until it is waited for. The caller keeps them from now on."""
        return []

    def exception(self) -> BaseException | None:
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._result

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()


class ThreadWork(Done):
    """Work that another thread completes."""

    def __init__(self, result: list[Tensor], name: object) -> None:
        super().__init__(result)
        self._name = name
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._error: BaseException | None = None
        self._futures: list[Future] = []

    def complete(self, error: BaseException | None) -> None:
        with self._lock:
            self._error = error
            self._ended.set()
        while self._futures:
            self._futures.pop(0).set_result(self._result)

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if not self._ended.wait(timeout.total_seconds() if timeout else None):
            raise CollectiveError(f"{self._name} is still running after a wait of {timeout}.")
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._ended.is_set()

    def exception(self) -> BaseException | None:
        return self._error

    def get_future(self) -> Future:
        future = _new_future(self._result)
        # Only an error raised in a callback is one to C++. DDP would read `set_exception`'s as a tensor.
        checked = future.then(lambda _: self.result())
        with self._lock:
            if not self._ended.is_set():
                self._futures.append(future)
                return checked
        future.set_result(self._result)
        return checked


class StreamWork(Done):
    """Work enqueued on a CUDA stream. As with NCCL, `wait` blocks the current stream, not the host."""

    def __init__(self, result: list[Tensor], stream: Any, event: Any, held: list[Tensor]) -> None:
        super().__init__(result)
        self._stream, self._event, self._held = stream, event, held

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        torch.cuda.current_stream(self._stream.device).wait_event(self._event)
        self._held.clear()
        return True

    def take_held(self) -> list[Tensor]:
        held, self._held[:] = list(self._held), []
        return held

    def is_completed(self) -> bool:
        return self._event.query()

    def get_future(self) -> Future:
        # A CUDA future makes its consumers wait for the stream on which its result was set.
        future = _new_future(self._result)
        with torch.cuda.stream(self._stream):
            future.set_result(self._result)
        return future


class DeferredWork(Done):
    """Work whose last kernel is launched by the first call that asks about it. `launch` may be called again."""

    def __init__(self, result: list[Tensor], launch: Callable[[], Done]) -> None:
        super().__init__(result)
        self._launch = launch

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        return self._launch().wait(timeout)

    def is_completed(self) -> bool:
        return self._launch().is_completed()

    def get_future(self) -> Future:
        return self._launch().get_future()


class NativeWork(Done):
    """The native backend's sends and receives. `finish` waits for them, and then does what must follow."""

    def __init__(self, result: list[Tensor], native: Sequence[Any], finish: Callable[[Any], None]) -> None:
        super().__init__(result)
        self._native = [work for work in native if work is not None]
        self._finish = finish

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        self._finish(timeout)
        return True

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._native) and self.wait()

    def _source_rank(self) -> int:
        return self._native[0]._source_rank()

    source_rank = _source_rank


class Several(Done):
    """The work of a coalescing block."""

    def __init__(self) -> None:
        super().__init__([])
        self._works: list[Done] = []

    def add(self, work: Done) -> None:
        self._works.append(work)
        self._result += work._result

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def exception(self) -> BaseException | None:
        return next(filter(None, (work.exception() for work in self._works)), None)
