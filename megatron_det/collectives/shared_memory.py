"""Large sums between the ranks of one node, through memory that they all map.

On gloo, a socket copies each byte twice, in the kernel, and that is most of a sum's time. Here a rank writes straight
into the receiver's memory. The ranks still meet through the backend, so a late, dead or mismatched one is diagnosed.
"""

import abc
import contextlib
import hashlib
import mmap
import os
import secrets
import weakref

import torch
from torch import Tensor

from megatron_det.collectives.operands import Sum
from megatron_det.collectives.transports import Transport

_MOST_BYTES = 8 << 20
_segments: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


def held_bytes() -> int:
    """The size of this process's own segments."""
    return sum(map(len, _segments))


class SharedMemory(abc.ABC):
    """Sums through a segment for each rank, in windows that fit. `transport` is a weak proxy."""

    def __init__(self, transport: Transport, slot_bytes: int, device: torch.device) -> None:
        self._transport, self.slot_bytes = transport, slot_bytes
        #: The first is the ranks that share the memory.
        self.radices: tuple[int, ...] = (transport.size,)
        self._signals = torch.zeros(transport.size, dtype=torch.uint8, device=device)

    @abc.abstractmethod
    def all_reduce(self, data: Tensor, how: Sum, limit: int) -> None:
        """The group's size divides the length of `data`."""

    def reduce_scatter(self, out: Tensor, parts: Tensor, how: Sum, limit: int) -> None:
        width = self._width(parts, limit)
        for shards, share in zip(parts.split(width, -1), out.split(width, -1), strict=True):
            self._scatter(shards, share, how, limit)
            self._meet()

    @abc.abstractmethod
    def _scatter(self, shards: Tensor, out: Tensor, how: Sum, limit: int) -> None:
        """Write this rank's operands, meet, and add. The caller must `_meet` next, and then the rows are free."""

    @abc.abstractmethod
    def _width(self, parts: Tensor, limit: int) -> int:
        """The columns of a window."""

    def _meet(self) -> None:
        self._transport.meet(self._signals)


class HostMemory(SharedMemory):
    """A segment has a slot for its rank's sum, and then a row for each rank to write."""

    def __init__(self, transport: Transport, segments: list[mmap.mmap]) -> None:
        slot_bytes = len(segments[0]) // (transport.size + 1)
        super().__init__(weakref.proxy(transport), slot_bytes, torch.device("cpu"))
        self._segments = segments
        _segments.add(segments[transport.rank])

    def all_reduce(self, data: Tensor, how: Sum, limit: int) -> None:
        rank, segments = self._transport.rank, self._as(data.dtype)
        for shards in data.view(len(segments), -1).split(self._width(data, limit), -1):
            mine = shards[rank]
            self._scatter(shards, mine, how, limit, mine)  # Once they have met in it, the slots are free.
            segments[rank][: len(mine)].copy_(mine)
            self._meet()
            for peer, segment in enumerate(segments):
                if peer != rank:
                    shards[peer].copy_(segment[: len(mine)])

    def _scatter(self, shards: Tensor, out: Tensor, how: Sum, limit: int, own: Tensor | None = None) -> None:
        rank, width, first = self._transport.rank, len(out), self.slot_bytes // out.itemsize
        segments = self._as(out.dtype)
        for peer, segment in enumerate(segments):
            if peer != rank:
                segment.narrow(0, first + rank * width, width).copy_(shards[peer])
        self._meet()
        rows = segments[rank].narrow(0, first, shards.numel()).view(shards.shape)
        how.add(rows, out, min(limit // 8, 1 << 20) // 4, own=(rank, shards[rank] if own is None else own))

    def _as(self, dtype: torch.dtype) -> list[Tensor]:
        return [torch.frombuffer(segment, dtype=dtype) for segment in self._segments]

    def _width(self, parts: Tensor, limit: int) -> int:
        return min(self.slot_bytes, _slot_bytes(self._transport.size, limit)) // parts.itemsize


def _slot_bytes(size: int, limit: int) -> int:
    return max(1, min(_MOST_BYTES, limit // 2) // (size + 1) // 64) * 64


def connect(transport: Transport, node: str, limit: int) -> HostMemory | None:
    """Every rank calls this. All get None unless each is on this `node`, and may open the others' segments.

    A segment has no name in any file system, so nothing is left behind however a rank ends.
    """
    nbytes, token = _slot_bytes(transport.size, limit) * (transport.size + 1), secrets.randbits(62)
    here = number_of(node)
    with contextlib.ExitStack() as files:
        descriptor, segments = -1, []
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has it.
            files.callback(os.close, created := os.memfd_create(f"megatron_det-{token}"))
            os.posix_fallocate(created, 0, nbytes)
            descriptor = created
        places = gathered(transport, [here, os.getpid(), descriptor, token])
        if all(place[0] == here for place in places):
            with contextlib.suppress(OSError):
                segments = [_mapped(*place[1:]) for place in places]
        agreed = gathered(transport, [len(segments)]) == [[transport.size]] * transport.size
    return HostMemory(transport, segments) if agreed else None


def _mapped(process: int, descriptor: int, token: int) -> mmap.mmap:
    path = f"/proc/{process}/fd/{descriptor}"
    # In another container, the same numbers are another process's file.
    if f"megatron_det-{token}" not in os.readlink(path):
        raise FileNotFoundError(path)
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def number_of(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])


def gathered(transport: Transport, numbers: list[int], device: torch.device | str = "cpu") -> list[list[int]]:
    """Every rank's `numbers`. The host waits for them."""
    rows = torch.tensor([numbers] * transport.size, dtype=torch.int64, device=device)
    transport.wait(transport.all_gather(rows, rows[transport.rank]))
    return rows.tolist()
