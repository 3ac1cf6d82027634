"""Watching the operations of the fixed-order backends, as a tracer does."""

import contextlib
import dataclasses
from collections.abc import Iterator

from torch import Tensor


@dataclasses.dataclass(eq=False)
class Operation:
    """One collective, send or receive on this rank. Observers must not keep or change its tensors."""

    #: all_reduce, reduce, reduce_scatter, all_gather, all_to_all, broadcast, gather, scatter, barrier,
    #: send or recv.
    name: str
    #: The group's name, which is the same on all of its ranks.
    group: str
    #: The group's global ranks.
    ranks: tuple[int, ...]
    #: Counts from 1, over the group's collectives. Sends and receives count apart, for each peer and tag, so
    #: a send has the number of the receive that it matches.
    sequence: int
    #: The global rank of the root, destination or source. A receive from any rank gets this and its
    #: sequence number just before `finished`.
    peer: int | None
    inputs: list[Tensor]
    outputs: list[Tensor]


class Observer:
    """Override what you need. `started` and `finished` may run on a worker thread or a side stream."""

    def issued(self, operation: Operation) -> None:
        """In the caller's thread, in program order. Earlier asynchronous work may still write the inputs.

        Raising here refuses the operation, and the group goes on as if it had not been issued.
        """

    def started(self, operation: Operation) -> None:
        """The inputs can be read, on the current stream, and have not been overwritten."""

    def finished(self, operation: Operation) -> None:
        """The outputs can be read, on the current stream. A send or receive finishes in its `wait`."""


active: list[Observer] = []


@contextlib.contextmanager
def observe(observer: Observer) -> Iterator[None]:
    """Show `observer` every operation that this process issues on a fixed-order group in the block."""
    active.append(observer)
    try:
        yield
    finally:
        active.remove(observer)
