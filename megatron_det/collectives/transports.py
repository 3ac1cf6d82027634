"""Moving data between the ranks of a group, over a native backend. Nothing here adds floats.

Every tensor is contiguous, or a matrix with contiguous rows where that is stated. A method that returns works
has only started the transfer.
"""

import datetime
import functools
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_det.collectives import schedule
from megatron_det.compat.torch import c10d

Works = Sequence[Any]

# Every version of NCCL moves these as they are. Others travel as bytes.
_KNOWN = frozenset((torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32))


def wait(works: Iterable[Any], timeout: datetime.timedelta | None = None) -> None:
    for work in works:
        if work is not None:
            work.wait(timeout) if timeout else work.wait()


def _sendable(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in _KNOWN else tensor.view(-1).view(torch.uint8)


def _borrowed(vector: Tensor) -> Tensor:
    """The same bytes, under a storage that torch's allocator does not know.

    torch has the allocator keep what is sent or received until the device is done with it. The host runs ahead, so
    each sum would take new memory. A sum waits for its transfers, so the stream's order is enough.
    """
    data, whole = vector.view(torch.uint8), vector.untyped_storage()
    if not vector.is_cuda:
        return data
    storage = torch._C._construct_storage_from_data_pointer(whole.data_ptr(), whole.device, whole.nbytes())
    return data.new_empty(0).set_(storage, data.storage_offset(), data.shape, (1,))


class Transport:
    """NCCL's way: whole collectives on contiguous buffers, matched by the order in which they are issued."""

    #: An all-reduce takes one round instead of two when all the operands together fit in this many bytes.
    gather_bytes = 4 << 20
    #: The most that one round moves, if scratch allows.
    chunk_bytes = 1 << 30
    #: Whether `all_to_all` sends row by row. It then takes rows that are not adjacent in memory, and leaves
    #: this rank's own row of `received` unwritten.
    sends_rows = False
    #: Whether the backend's own integer sums are the faster ones.
    sums_integers = True
    #: Whether CUDA tensors must be copied to the host first.
    host_only = False
    #: Whether the backend's own floating-point SUM has the specified bits.
    sums_floats = False
    #: Whether a collective runs on the current stream, unless the operation `overlaps` it with other work.
    joins_stream = False
    #: The most CTAs that a kernel of the group should take from compute.
    most_ctas: int | None = None
    #: The `symmetric_memory.NVLink` of a group of `det_nccl`.
    nvlink: Any = None

    def __init__(self, native: Any, rank: int, size: int) -> None:
        self.native, self.rank, self.size = native, rank, size
        self.timeout: datetime.timedelta | None = None
        self.overlaps = False
        #: While this is a list, `end_with` leaves its arithmetic there, for the communicator to launch later.
        self.deferred: list[Callable[[], None]] | None = None
        #: Asked at the first sum, because it may have to wait for the other ranks.
        self.find_radices: Callable[[], tuple[int, ...]] = lambda: (size,)
        #: Asked at the first large sum in one level, by every rank.
        self.find_shared_memory: Callable[[Transport], Any] = lambda _: None

    @functools.cached_property
    def radices(self) -> tuple[int, ...]:
        """How many ranks exchange at each level of a sum."""
        return self.find_radices()

    @functools.cached_property
    def shared_memory(self) -> Any:
        return self.find_shared_memory(self)

    def begin(self, signature: Callable[[], object], timeout: datetime.timedelta | None = None) -> None:
        """Start an operation. `signature` returns equal values on ranks that issued the same one."""
        self.timeout, self.overlaps = timeout, False

    def device(self) -> torch.device:
        """Where to put a message of our own."""
        return (
            torch.device("cuda", torch.cuda.current_device())
            if torch.cuda.is_initialized()
            else torch.device("cpu")
        )

    def wait(self, works: Works) -> None:
        wait(works)

    def end_with(self, arithmetic: Callable[[], None]) -> None:
        """The end of an operation, which no other rank waits for."""
        if self.deferred is None:
            arithmetic()
        else:
            self.deferred.append(arithmetic)

    def start(self, method: str, *args: Any, **options: Any) -> Works:
        """Call one of the native backend's collectives."""
        if self.timeout:
            options["timeout"] = self.timeout
        if self.joins_stream and not self.overlaps and method != "barrier":
            options["asyncOp"] = False
        return [c10d.call_native(self.native, method, *args, **options)]

    def run(self, method: str, *args: Any, **options: Any) -> None:
        wait(self.start(method, *args, **options))

    def all_to_all(self, received: Tensor, sent: Tensor) -> Works:
        """Send row r of `sent` to rank r, and receive its row for this rank as row r of `received`."""
        return self.start("alltoall_base", _sendable(received), _sendable(sent), [], [])

    def exchange(self, level: schedule.Level, received: Sequence[Tensor], sent: Sequence[Tensor]) -> Works:
        """Swap one vector with each other rank of `level`.

        An all-to-all with empty splits would not do: NCCL connects to a peer even for an empty message.
        """
        self.native._start_coalescing()
        try:
            for place, peer in enumerate(level.ranks):
                if place != level.place:
                    self.native.send([_borrowed(sent[place])], peer, 0)
                    self.native.recv([_borrowed(received[place])], peer, 0)
        finally:
            work = self.native._end_coalescing()
        return [work]

    def meet(self, signals: Tensor) -> None:
        """What any rank did before this comes before what any does next. `signals` has a byte for each."""
        self.run("allreduce", [signals], reduceOp=dist.ReduceOp.MAX)

    def all_gather(self, whole: Tensor, mine: Tensor) -> Works:
        """Fill share r of `whole` with rank r's `mine`, which may be this rank's share."""
        return self.start("_allgather_base", _sendable(whole), _sendable(mine))

    def all_gather_list(self, outputs: list[Tensor], mine: Tensor) -> Works:
        return self.start("allgather", [outputs], [mine])

    def all_to_all_list(self, outputs: list[Tensor], inputs: list[Tensor]) -> Works:
        return self.start("alltoall", outputs, inputs)

    def broadcast(self, tensor: Tensor, root: int) -> Works:
        return self.start("broadcast", [tensor], rootRank=root)

    def exact_reduce_scatter(self, output: Tensor, parts: Tensor | list[Tensor], op: Any) -> None:
        """A reduce-scatter whose result does not depend on the order."""
        if isinstance(parts, Tensor):
            self.run("_reduce_scatter_base", output.view(-1), parts.view(-1), reduceOp=op)
        else:
            self.run("reduce_scatter", [output], [parts], reduceOp=op)


class GlooTransport(Transport):
    """Sends and receives in place, which beats gloo's own all-gather, all-to-all and reduce-scatter.

    Messages are tagged with the operation's signature. Ranks that issued different operations then wait, and
    are diagnosed, where gloo would abort the process or deliver a short message in silence.
    """

    gather_bytes = 2 << 20
    chunk_bytes = 8 << 20
    sends_rows = True
    sums_integers = False
    host_only = True

    def __init__(self, native: Any, rank: int, size: int) -> None:
        super().__init__(native, rank, size)
        self._everyone = schedule.Level(range(size), rank)
        self._tag = 0

    def begin(self, signature: Callable[[], object], timeout: datetime.timedelta | None = None) -> None:
        self.timeout = timeout
        self._tag = zlib.crc32(repr(signature()).encode()) >> 2 | 1 << 30

    def wait(self, works: Works) -> None:
        wait(works, self.timeout)

    def exchange(self, level: schedule.Level, received: Sequence[Tensor], sent: Sequence[Tensor]) -> Works:
        native, tag, (ranks, place) = self.native, self._tag, level
        # Each rank starts with another peer, so that none is everyone's first.
        others = [*range(place + 1, len(ranks)), *range(place)]
        works = [native.recv([received[other]], ranks[other], tag) for other in reversed(others)]
        return works + [native.send([sent[other]], ranks[other], tag) for other in others]

    def _exchange(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], *, own: bool = True) -> Works:
        works = self.exchange(self._everyone, outputs, inputs)
        output, mine = outputs[self.rank], inputs[self.rank]
        if own and output.data_ptr() != mine.data_ptr():
            output.view(-1).copy_(mine.view(-1))
        return works

    def all_to_all(self, received: Tensor, sent: Tensor) -> Works:
        return self._exchange(received.unbind(), sent.unbind(), own=False)

    def meet(self, signals: Tensor) -> None:
        self.wait(self.all_gather(signals, signals[self.rank : self.rank + 1]))

    def all_gather(self, whole: Tensor, mine: Tensor) -> Works:
        return self._exchange(whole.view(self.size, -1).unbind(), [mine] * self.size)

    def all_gather_list(self, outputs: list[Tensor], mine: Tensor) -> Works:
        return self._exchange(outputs, [mine] * self.size)

    def all_to_all_list(self, outputs: list[Tensor], inputs: list[Tensor]) -> Works:
        return self._exchange(outputs, inputs)

    def broadcast(self, tensor: Tensor, root: int) -> Works:
        """A binomial tree: counted from the root, a rank's parent is the rank without its highest bit."""
        place = (self.rank - root) % self.size
        if place:
            parent = place - (1 << place.bit_length() - 1)
            self.wait([self.native.recv([tensor], (root + parent) % self.size, self._tag)])
        children = [place + (1 << bit) for bit in range(place.bit_length(), self.size.bit_length())]
        return [
            self.native.send([tensor], (root + child) % self.size, self._tag)
            for child in children
            if child < self.size
        ]

    def exact_reduce_scatter(self, output: Tensor, parts: Tensor | list[Tensor], op: Any) -> None:
        vectors = [part.view(-1) for part in parts]
        whole = torch.cat(vectors)
        self.run("allreduce", [whole], reduceOp=op)
        output.view(-1).copy_(whole.split([len(vector) for vector in vectors])[self.rank])


class ListGatherTransport(Transport):
    """For a wrapper group of which only the list form of all-gather is known to work."""

    gather_bytes = 1 << 62

    def all_gather(self, whole: Tensor, mine: Tensor) -> Works:
        return self.all_gather_list(list(whole.view(self.size, -1).unbind()), mine.clone())
