"""Running several ranks' work in one process: each in a thread, one at a time, meeting at every collective."""

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from megatron_det.errors import DeterminismError

_ABANDONED = object()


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

    def meet(self, key: object, value: Any, combine: Callable[[Sequence[Any]], torch.Tensor]) -> torch.Tensor:
        """Wait until every thread has come with this `key`, and return `combine` of their values."""
        # `combine` runs on the caller's stream. Shared experts, for one, come here on a stream of their own.
        shared = self._own.stream
        is_aside = shared is not None and torch.cuda.current_stream() != shared
        if is_aside:
            shared.wait_stream(torch.cuda.current_stream())
        self._requests.put((key, value, combine))
        if (answer := self._answers[self._own.index].get()) is _ABANDONED:
            raise DeterminismError("Another shard of this rank has failed.")
        if is_aside:
            torch.cuda.current_stream().wait_stream(shared)
            answer.record_stream(torch.cuda.current_stream())
        return answer

    def run(self, work: Callable[[int], Any]) -> list[Any]:
        """`work(index)` for each thread, with the caller's gradient mode, autocast and stream."""
        stream = torch.cuda.current_stream() if torch.cuda.is_available() else None
        settings, indices = _settings_of_this_thread(stream), range(len(self._workers))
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

        answer = None
        try:
            while True:
                requests = []
                for index in indices:
                    requests.append(turn(index, answer))
                    if requests[-1] is None:
                        futures[index].result()
                if not any(requests):
                    return [futures[index].result() for index in indices]
                if not all(requests) or any(each[0] != requests[0][0] for each in requests):
                    found = [each[0] if each else "none" for each in requests]
                    raise DeterminismError(f"This rank's shards have issued different collectives: {found}.")
                answer = requests[0][2]([each[1] for each in requests])
        except Exception:
            for index, future in futures.items():
                while not future.done():
                    turn(index, _ABANDONED)
            raise
        except BaseException:  # An interrupt can come in any turn, and Python waits for the threads at exit.
            for answers in self._answers:
                answers.put(_ABANDONED)
            raise


def _settings_of_this_thread(stream: Any) -> Callable[[], contextlib.ExitStack]:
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


def register_group(group: Any) -> None:
    """`torch.distributed.get_rank(group)` looks this process up in a table, until the default group is destroyed."""
    import torch.distributed as dist

    dist.distributed_c10d._world.pg_group_ranks[group] = {dist.get_rank(): group.rank()}
