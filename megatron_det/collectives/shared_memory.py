"""Large sums on gloo between the ranks of one node, through memory that they all map.

A socket copies each byte twice, in the kernel, and that is most of a sum's time. Here a rank writes its operands
straight into the receiver's memory. The ranks still meet through gloo, so a late, dead or mismatched one is diagnosed.
"""

import contextlib
import hashlib
import mmap
import os
import secrets
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_det.collectives.operands import Sum
from megatron_det.collectives.transports import Transport

_MOST_BYTES = 8 << 20
_segments: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


def held_bytes() -> int:
    """The size of this process's own segments."""
    return sum(map(len, _segments))


class SharedMemory:
    """One segment for each rank: a slot for its sum, and then a row for each rank's operand."""

    def __init__(self, transport: Transport, segments: list[mmap.mmap]) -> None:
        self._transport, self._segments = weakref.proxy(transport), segments
        self._slot = len(segments[0]) // (transport.size + 1)
        self._signals = torch.zeros(transport.size, dtype=torch.uint8, device="cpu")
        _segments.add(segments[transport.rank])

    def all_reduce(self, data: Tensor, how: Sum, limit: int) -> None:
        """The group's size divides the length of `data`."""
        rank, segments = self._transport.rank, self._as(data.dtype)
        for shards in self._windows(data.view(len(segments), -1), limit):
            mine = shards[rank]
            self._scatter(segments, shards, mine, mine, how, limit)
            segments[rank][: len(mine)].copy_(mine)
            self._meet()
            for peer, segment in enumerate(segments):
                if peer != rank:
                    shards[peer].copy_(segment[: len(mine)])

    def reduce_scatter(self, out: Tensor, parts: Tensor, how: Sum, limit: int) -> None:
        segments = self._as(out.dtype)
        for shards, share in zip(self._windows(parts, limit), self._windows(out, limit), strict=True):
            self._scatter(segments, shards, shards[self._transport.rank], share, how, limit)
            self._meet()

    def _scatter(
        self, segments: list[Tensor], shards: Tensor, own: Tensor, out: Tensor, how: Sum, limit: int
    ) -> None:
        """The caller must `_meet` next. After that the rows are free, and the slots are after the next call."""
        rank, width, first = self._transport.rank, len(out), self._slot // out.itemsize
        for peer, segment in enumerate(segments):
            if peer != rank:
                segment.narrow(0, first + rank * width, width).copy_(shards[peer])
        self._meet()
        rows = segments[rank].narrow(0, first, shards.numel()).view(shards.shape)
        how.add(rows, out, min(limit // 8, 1 << 20) // 4, own=(rank, own))

    def _as(self, dtype: torch.dtype) -> list[Tensor]:
        return [torch.frombuffer(segment, dtype=dtype) for segment in self._segments]

    def _windows(self, tensor: Tensor, limit: int) -> Iterator[Tensor]:
        slot = min(self._slot, _slot_bytes(self._transport.size, limit))
        return iter(tensor.split(slot // tensor.itemsize, dim=-1))

    def _meet(self) -> None:
        transport, rank = self._transport, self._transport.rank
        transport.wait(transport.all_gather(self._signals, self._signals[rank : rank + 1]))


def _slot_bytes(size: int, limit: int) -> int:
    return max(1, min(_MOST_BYTES, limit // 2) // (size + 1) // 64) * 64


def connect(transport: Transport, node: str, limit: int) -> SharedMemory | None:
    """Every rank calls this. All get None unless each is on this `node`, and may open the others' segments.

    A segment has no name in any file system, so nothing is left behind however a rank ends.
    """
    nbytes, token = _slot_bytes(transport.size, limit) * (transport.size + 1), secrets.randbits(62)
    here = int.from_bytes(hashlib.sha256(node.encode()).digest()[:7])
    with contextlib.ExitStack() as files:
        descriptor, segments = -1, []
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has it.
            files.callback(os.close, created := os.memfd_create(f"megatron_det-{token}"))
            os.posix_fallocate(created, 0, nbytes)
            descriptor = created
        places = _gathered(transport, [here, os.getpid(), descriptor, token])
        if all(place[0] == here for place in places):
            with contextlib.suppress(OSError):
                segments = [_mapped(*place[1:]) for place in places]
        agreed = _gathered(transport, [len(segments)]) == [[transport.size]] * transport.size
    return SharedMemory(transport, segments) if agreed else None


def _mapped(process: int, descriptor: int, token: int) -> mmap.mmap:
    path = f"/proc/{process}/fd/{descriptor}"
    # In another container, the same numbers are another process's file.
    if f"megatron_det-{token}" not in os.readlink(path):
        raise FileNotFoundError(path)
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def _gathered(transport: Transport, numbers: list[int]) -> list[list[int]]:
    rows = torch.tensor([numbers] * transport.size, device="cpu")
    transport.wait(transport.all_gather(rows, rows[transport.rank]))
    return rows.tolist()
