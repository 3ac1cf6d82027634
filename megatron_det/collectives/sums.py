"""All-reduce and reduce-scatter in the specified order, over any transport.

One rank receives all W operands of an element and adds them, so the result cannot depend on how a message is
cut. A message goes in chunks that fit the scratch, and each chunk is a generator that yields while its data
is in flight, so that the next transfer overlaps this chunk's sum. A group that spans nodes, or is
large, goes through `levels.py` instead.
"""

import collections
import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_det.collectives import levels, one_piece, scratch
from megatron_det.collectives.operands import Grid, Sum, pad, scale
from megatron_det.collectives.transports import ListGatherTransport, Transport
from megatron_det.compat.torch import c10d
from megatron_det.errors import DeterminismError
from megatron_det.numerics import fixed_point
from megatron_det.numerics.ordered_sum import accumulator_of, is_narrow, prepare_kernel

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
# A chunk is received, summed and shared in three steps, and holds its buffers for two or all three of them.
_RECEIVING, _STAGING = 2, 3
_WIDE_BYTES = 1 << 20


_grid = contextvars.ContextVar[Grid | None]("grid", default=None)


@contextlib.contextmanager
def on_grid(grid: Grid) -> Iterator[None]:
    """A SUM that is issued inside travels as usual, and its receiver rounds each operand to `grid` as it adds."""
    token = _grid.set(grid)
    try:
        yield
    finally:
        _grid.reset(token)


def classify(op: Any, tensor: Tensor, *, integers: bool = False) -> Sum | None:
    """The sum that `op` asks for, or None if any order gives the same bits. `integers` claims those too."""
    kind = c10d.reduction_name(op)
    if not (tensor.dtype.is_floating_point or tensor.dtype.is_complex):
        return Sum() if integers and kind == "SUM" and tensor.dtype in _INTEGERS else None
    if kind == "PRODUCT":
        raise DeterminismError(
            f"ReduceOp.PRODUCT on {tensor.dtype}: its rounding depends on the order, and only sums have a "
            "specified one. All-gather the operands and multiply them, or sum their logarithms."
        )
    if kind == "PREMUL_SUM":
        return Sum(factor=c10d.premul_factor(op))
    if kind == "SUM":
        return Sum(grid=_grid.get())
    return Sum(average=True) if kind == "AVG" else None


def prepare(transport: Transport, operand: Tensor, how: Sum) -> None:
    """Compile and check the kernels now. Behind a transfer, that would hold up the peers, or wait for a late one."""
    dtype, (first, *later) = operand.dtype.to_real(), transport.radices
    device, partial = operand.device, accumulator_of(dtype)
    if how.grid is not None:
        for count in (first, transport.size):
            fixed_point.prepare_kernels(device, dtype, count)
        return
    prepare_kernel(device, dtype, dtype, transport.size, how.average)
    for rows, radix in [(dtype, first), *((partial, radix) for radix in later)] if later else []:
        prepare_kernel(device, rows, partial, radix, False)


def vector(tensor: Tensor) -> Tensor:
    """A contiguous tensor as one dimension of real numbers."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor if tensor.ndim == 1 and tensor.stride(0) == 1 else tensor.view(-1)


def all_reduce(transport: Transport, data: Tensor, how: Sum, limit: int) -> None:
    """Sum the vector `data` over the ranks, in place, in `limit` bytes of scratch."""
    size, nbytes = transport.size, data.nbytes
    if not nbytes:
        return
    shared = None if takes_one_round(transport, data) else _over_nvlink(transport, data, how, limit)
    limit = _left(transport, limit)
    if shared and len(shared.radices) > 1:
        return levels.all_reduce(transport, data, how, limit, keep=True, in_place=True, shared=shared)
    if shared:
        whole, rest = data.split([len(data) - len(data) % size, len(data) % size])
        if len(whole):
            shared.all_reduce(whole, how, limit)
        return _all_reduce(transport, rest, how, limit, keep=True, staged=False)
    if takes_one_round(transport, data):
        if one_piece.fits(transport, nbytes * size, how, limit):
            return one_piece.gather_and_sum(transport, data, how, limit)
    elif (
        len(transport.radices) == 1
        and not data.numel() % size
        and one_piece.fits(transport, nbytes, how, limit)
    ):
        return one_piece.all_reduce(transport, data, how, limit)
    _all_reduce(transport, data, how, limit, keep=True, staged=how.factor is not None)


def reduce(transport: Transport, data: Tensor, how: Sum, limit: int, root: int) -> None:
    """Like `all_reduce`, but only rank `root` of the group has its `data` changed."""
    _all_reduce(transport, data, how, _left(transport, limit), transport.rank == root, staged=True)


def reduce_scatter(
    transport: Transport, out: Tensor, parts: Tensor | list[Tensor], how: Sum, limit: int
) -> None:
    """Give rank r the sum of every rank's `parts[r]`: the rows of a matrix, or vectors of any lengths."""
    longest = parts.shape[1] if isinstance(parts, Tensor) else max(map(len, parts))
    if not longest:
        return
    if isinstance(transport, ListGatherTransport):
        whole = torch.cat(list(parts))
        all_reduce(transport, whole, how, limit)
        out.copy_(whole.split([len(part) for part in parts])[transport.rank])
        return
    shared = None
    # Shared memory takes a second round, which a small message does not repay.
    if isinstance(parts, Tensor) and parts.nbytes > transport.gather_bytes and how.factor is None:
        is_whole = _is_one_piece(transport, parts, how, _left(transport, limit))
        shared = _over_nvlink(transport, parts, how, limit, may_defer=is_whole)
        shared = shared or (transport.shared_memory if len(transport.radices) == 1 else None)
    _reduce_scatter(transport, out, parts, longest, how, _left(transport, limit), shared)


def _reduce_scatter(
    transport: Transport,
    out: Tensor,
    parts: Tensor | list[Tensor],
    longest: int,
    how: Sum,
    limit: int,
    shared: Any,
) -> None:
    if not shared and isinstance(parts, Tensor) and _is_one_piece(transport, parts, how, limit):
        return one_piece.reduce_scatter(transport, out, parts, how, limit)
    result = torch.empty_like(out) if overlaps_misaligned(out, parts) else out
    if len((shared or transport).radices) > 1:
        levels.reduce_scatter(transport, result, parts, longest, how, limit, shared)
    elif shared:
        shared.reduce_scatter(result, parts, how, limit)
    else:
        _reduce_scatter_flat(transport, result, parts, longest, how, limit)
    if result is not out:
        out.copy_(result)


def _is_one_piece(transport: Transport, parts: Tensor, how: Sum, limit: int) -> bool:
    return len(transport.radices) == 1 and one_piece.fits(transport, parts.nbytes, how, limit)


def _over_nvlink(transport: Transport, operand: Tensor, how: Sum, limit: int, may_defer: bool = False) -> Any:
    """The symmetric memory that this sum goes through, if any."""
    if transport.nvlink is None or not operand.is_cuda:
        return None

    def trial(out: Tensor, rows: Tensor, shared: Any) -> None:
        deferred, transport.deferred = transport.deferred, None
        _reduce_scatter(transport, out, rows, len(out), how, _left(transport, limit) // 2, shared)
        transport.deferred, transport.overlaps = deferred, False

    return transport.nvlink.memory_for(operand, how, trial, may_defer)


def _left(transport: Transport, limit: int) -> int:
    """The scratch beside the group's symmetric memory."""
    return limit if transport.nvlink is None else max(limit - transport.nvlink.held_bytes, limit // 2)


def _reduce_scatter_flat(
    transport: Transport, out: Tensor, parts: Tensor | list[Tensor], longest: int, how: Sum, limit: int
) -> None:
    in_place = isinstance(parts, Tensor) and how.factor is None
    buffers = _Buffers(transport, out, limit, longest, staging=0 if in_place and transport.sends_rows else 2)
    in_place = in_place and (transport.sends_rows or longest <= buffers.width)

    def chunk(index: int, start: int) -> Iterator[None]:
        width = min(buffers.width, longest - start)
        window = slice(start, start + width)
        if isinstance(parts, Tensor):
            sent = parts[:, window] if in_place else buffers.staging(index, width).copy_(parts[:, window])
        else:
            sent = buffers.staging(index, width)
            for row, part in zip(sent, parts, strict=True):
                pad(row, part[window])
        scale(sent, how)
        rows = buffers.receiving(index, width)
        works = transport.all_to_all(rows, sent)
        yield
        transport.wait(works)
        own, mine = sent[transport.rank], out[window]
        if len(mine) == width:
            _sum_received(transport, rows, own, mine, how, buffers)
        else:
            _sum_received(transport, rows, own, own, how, buffers)
            mine.copy_(own[: len(mine)])

    transport.overlaps = longest > buffers.width
    _interleave(chunk(*place) for place in enumerate(range(0, longest, buffers.width)))
    buffers.give_back()


def takes_one_round(transport: Transport, data: Tensor) -> bool:
    """Whether an all-reduce of `data` has every rank gather all the operands."""
    # NCCL's all-gather finds its own route. One that is sent row by row has every rank for a peer.
    small = data.nbytes * transport.size <= transport.gather_bytes
    return small and not (transport.sends_rows and len(transport.radices) > 1)


def _all_reduce(transport: Transport, data: Tensor, how: Sum, limit: int, keep: bool, staged: bool) -> None:
    size, count = transport.size, data.numel()
    if not count:
        return
    if takes_one_round(transport, data):
        _gather_and_sum(transport, data, how, limit, keep)
    elif len(transport.radices) > 1:
        levels.all_reduce(transport, data, how, limit, keep, in_place=not staged)
    elif not (staged or count % size) and transport.shared_memory:
        transport.shared_memory.all_reduce(data, how, limit)
    elif staged or not count % size:
        _exchange_and_sum(transport, data, how, limit, keep, staged)
    elif data.nbytes <= min(transport.chunk_bytes // 4, limit // 8) or count < size:
        _exchange_and_sum(transport, data, how, limit, keep, staged=True)
    else:  # Padding would copy the whole message for the sake of its last few elements.
        for piece in data.split([count - count % size, count % size]):
            _all_reduce(transport, piece, how, limit, keep, staged)


def _gather_and_sum(transport: Transport, data: Tensor, how: Sum, limit: int, keep: bool) -> None:
    """One round: every rank receives every operand."""
    count = data.numel()
    buffers = _Buffers(transport, data, limit, count, staging=0)
    for start in range(0, count, buffers.width):
        piece = mine = data if count <= buffers.width else data[start : start + buffers.width]
        rows = buffers.receiving(0, piece.numel())
        if how.factor is not None:
            mine = scale(rows[transport.rank].copy_(piece), how)
        if transport.sends_rows:
            transport.wait(transport.all_to_all(rows, mine.expand_as(rows)))
        else:
            transport.wait(transport.all_gather(rows, mine))
        if keep:
            _sum_received(transport, rows, mine, piece, how, buffers)
    buffers.give_back()


def _exchange_and_sum(
    transport: Transport, data: Tensor, how: Sum, limit: int, keep: bool, staged: bool
) -> None:
    """Two rounds: each rank sums one shard of the chunk, then the ranks share their shards."""
    size = transport.size
    buffers = _Buffers(transport, data, limit, -(-data.numel() // size), staging=_STAGING if staged else 0)

    def chunk(index: int, piece: Tensor) -> Iterator[None]:
        width = -(-piece.numel() // size)
        if staged:
            shards = buffers.staging(index, width)
            scale(pad(shards.view(-1), piece), how)
        else:
            shards = piece.view(size, width)
        rows = buffers.receiving(index, width)
        works = transport.all_to_all(rows, shards)
        yield
        transport.wait(works)
        mine = shards[transport.rank]
        _sum_received(transport, rows, mine, mine, how, buffers)
        works = transport.all_gather(shards, mine)
        yield
        transport.wait(works)
        if staged and keep:
            piece.copy_(shards.view(-1)[: piece.numel()])

    transport.overlaps = len(data) > buffers.width * size
    _interleave(chunk(*place) for place in enumerate(data.split(buffers.width * size)))
    buffers.give_back()


def _sum_received(
    transport: Transport, rows: Tensor, own: Tensor, out: Tensor, how: Sum, buffers: "_Buffers"
) -> None:
    """Sum what `all_to_all` received. `own` is the row that this rank sent to itself."""
    how.add(rows, out, buffers.wide, (transport.rank, own) if transport.sends_rows else None)


def _interleave(chunks: Iterable[Iterator[None]]) -> None:
    """Start one chunk in each turn, then take each older one a step further. Every rank keeps this order."""
    waiting, running = iter(chunks), collections.deque[Iterator[None]]()
    while (chunk := next(waiting, None)) or running:
        if chunk:
            running.appendleft(chunk)
        running = collections.deque(active for active in running if next(active, True) is None)


class _Buffers:
    """One operation's scratch: matrices of W rows and up to `width` columns, used in rotation."""

    def __init__(self, transport: Transport, like: Tensor, limit: int, columns: int, staging: int) -> None:
        size, itemsize = transport.size, like.element_size()
        wide = 0
        if is_narrow(like.dtype):
            most = min(limit // 8, _WIDE_BYTES) if like.is_cpu else limit // 8
            wide = 4 * size * max(1, min(columns, most // (4 * size)))
        room = (limit - (limit // 8 if wide else 0)) // (_RECEIVING + staging)
        width = max(1, min(room, transport.chunk_bytes) // (size * itemsize))
        self.width = min(columns, width - width % 64 if width > 64 else width)
        chunks = -(-columns // self.width)
        self._size, self._limit, self._stride = size, limit, size * self.width
        self._receiving, self._staging = min(chunks, _RECEIVING), min(chunks, staging)
        self._bytes = scratch.take(
            wide + (self._receiving + self._staging) * self._stride * itemsize, like.device
        )
        self._elements, self._offset = self._bytes.view(like.dtype), wide // itemsize
        self.wide = self._bytes[:wide].view(torch.float32) if wide else None

    def receiving(self, index: int, width: int) -> Tensor:
        return self._matrix(index % self._receiving, width)

    def staging(self, index: int, width: int) -> Tensor:
        return self._matrix(self._receiving + index % self._staging, width)

    def _matrix(self, slot: int, width: int) -> Tensor:
        return self._elements.as_strided((self._size, width), (width, 1), self._offset + slot * self._stride)

    def give_back(self) -> None:
        """Only after success: a failed transfer may still write to the memory."""
        scratch.give_back(self._bytes, self._limit)


def overlaps_misaligned(out: Tensor, parts: Tensor | list[Tensor]) -> bool:
    """Whether `out` overlaps other columns of an operand than its own, and could overwrite them early."""
    start = out.data_ptr()
    if isinstance(parts, Tensor):
        distance = start - parts.data_ptr()
        return -out.nbytes < distance < parts.nbytes and distance % out.nbytes != 0
    return any(
        start != part.data_ptr() and -out.nbytes < start - part.data_ptr() < part.nbytes for part in parts
    )
