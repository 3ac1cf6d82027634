"""Running several ranks' work in one process: each in a thread, one at a time, meeting at every collective."""

import contextlib
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from megatron_det.errors import DeterminismError

_ABANDONED = object()
FIRST = "send and receive"
"""A key for which the threads that have it meet without the rest. Their number may follow a thread's data."""
Combine = Callable[[Mapping[int, Any]], Mapping[int, list[torch.Tensor]]]


class Threads:
    """No two threads ever run together, and they take their turns in one order, so nothing depends on timing.

    `context(index)` is around each turn. It puts that rank's values into whatever is global.
    """

    def __init__(self, count: int, context: Callable[[int], contextlib.AbstractContextManager[None]]) -> None:
        self._context = context
        # They live on, since a GPU library keeps a handle for each thread that has called it.
        self._workers = [ThreadPoolExecutor(1, "megatron_det shard") for _ in range(count)]
        self._answers: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in range(count)]
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._own = threading.local()

    @property
    def is_inside(self) -> bool:
        return hasattr(self._own, "index")

    @property
    def index(self) -> int:
        if not self.is_inside:
            raise DeterminismError(
                "The model, or one of its groups, was used outside the forward and backward passes of a step or an "
                "evaluation. Run this at the reference layout's TP, CP and EP sizes."
            )
        return self._own.index

    def meet(self, key: object, value: Any, combine: Combine) -> list[torch.Tensor]:
        """Wait until every thread has come with this `key`, and return this one's part of `combine` of their values."""
        index = self.index
        self.publish()
        self._requests.put((key, value, combine))
        if (answer := self._answers[index].get()) is _ABANDONED:
            raise DeterminismError("Another shard of this rank has failed.")
        if self._is_aside:
            self.catch_up()
            for tensor in answer:
                tensor.record_stream(torch.cuda.current_stream())
        return answer

    def publish(self) -> None:
        """`combine` runs on the caller's stream. Attention and shared experts come here on streams of their own."""
        if self._is_aside:
            self._own.stream.wait_stream(torch.cuda.current_stream())

    def catch_up(self) -> None:
        if self._is_aside:
            torch.cuda.current_stream().wait_stream(self._own.stream)

    @property
    def _is_aside(self) -> bool:
        return self._own.stream is not None and torch.cuda.current_stream() != self._own.stream

    def run(self, work: Callable[[int], Any], count: int | None = None) -> list[Any]:
        """`work(index)` for all threads or the first `count`, with the caller's modes and stream."""
        stream = torch.cuda.current_stream() if torch.cuda.is_available() else None
        settings, indices = settings_of_this_thread(), range(count or len(self._workers))
        futures: dict[int, Future[Any]] = {}

        def main(index: int) -> Any:
            self._own.index, self._own.stream = index, stream
            with settings():
                return work(index)

        def turn(index: int, answer: Any) -> Any:
            """Returns what the thread now waits for, or None if it has ended."""
            with self._context(index):
                if index in futures:
                    self._answers[index].put(answer)
                else:
                    futures[index] = self._workers[index].submit(main, index)
                    futures[index].add_done_callback(lambda _: self._requests.put(None))
                return self._requests.get()

        answers: Mapping[int, Any] = dict.fromkeys(indices)
        requests: dict[int, Any] = {}
        try:
            while True:
                for index, answer in answers.items():
                    requests[index] = turn(index, answer)
                    if requests[index] is None:
                        futures[index].result()
                if not any(requests.values()):
                    return [futures[index].result() for index in indices]
                due = {
                    index: each for index, each in requests.items() if each and each[0] == FIRST
                } or requests
                if len(found := dict.fromkeys(each[0] if each else "none" for each in due.values())) > 1:
                    raise DeterminismError(
                        f"This rank's shards have issued different collectives: {list(found)}."
                    )
                answers = next(iter(due.values()))[2]({index: each[1] for index, each in due.items()})
        except Exception:
            for index, future in futures.items():
                while not future.done():
                    turn(index, _ABANDONED)
            raise
        except BaseException:  # An interrupt can come in any turn, and Python waits for the threads at exit.
            for each in self._answers:
                each.put(_ABANDONED)
            raise


def settings_of_this_thread() -> Callable[[], contextlib.ExitStack]:
    stream = torch.cuda.current_stream() if torch.cuda.is_available() else None
    grad = torch.is_grad_enabled()
    device = "cpu" if stream is None else "cuda"
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None

    def enter() -> contextlib.ExitStack:
        exits = contextlib.ExitStack()
        exits.enter_context(torch.set_grad_enabled(grad))
        # Autograd has one thread for a GPU, and a shard that waited there would keep the others from running.
        exits.enter_context(torch.autograd.set_multithreading_enabled(False))
        if stream is not None:
            torch.cuda.set_device(stream.device)
            exits.enter_context(torch.cuda.stream(stream))
        if autocast is not None:
            exits.enter_context(torch.autocast(device, autocast))
        return exits

    return enter


def register_group(group: Any, distances: Sequence[int]) -> None:
    """`torch.distributed` looks global ranks up in a table. To each thread, its own is that of the process."""
    import torch.distributed as dist

    ranks = {dist.get_rank() + distance: rank for rank, distance in enumerate(distances)}
    dist.distributed_c10d._world.pg_group_ranks[group] = ranks
