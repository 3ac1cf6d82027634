"""Sums that go through the levels of `schedule.py`: inside the node first, then between nodes.

The operands are W shards, viewed with one dimension for each level and one for the columns. A level sends each
peer the shards that the peer goes on with, and adds up what it receives. Partial sums are never rounded: they
travel as fp32 if the floats are narrow, and as int64 if the sum is on a grid.
"""

import math

import torch
from torch import Tensor

from megatron_det.collectives import schedule, scratch
from megatron_det.collectives.operands import Sum, pad, scale
from megatron_det.collectives.symmetric_memory import SymmetricMemory
from megatron_det.collectives.transports import Transport
from megatron_det.numerics import fixed_point
from megatron_det.numerics.ordered_sum import accumulator_of, divide, is_narrow, ordered_sum

_WIDE_BYTES = 1 << 20


def all_reduce(
    transport: Transport,
    data: Tensor,
    how: Sum,
    limit: int,
    keep: bool,
    in_place: bool,
    shared: SymmetricMemory | None = None,
) -> None:
    """Sum the vector `data`. If `in_place`, which all ranks pass alike, it may be used as a buffer."""
    size, room = transport.size, limit // 4
    step = max(1, room // data.element_size() // size) * size
    if in_place and (len(data) % size == 0 or len(data) > step):
        whole, data = data.split([len(data) - len(data) % size, len(data) % size])
        _all_reduce_shards(transport, whole, how, limit, shared)
    staging = data.new_empty(min(step, len(data) + -len(data) % size))
    for start in range(0, len(data), step):
        piece = data[start : start + step]
        padded = pad(staging[: len(piece) + -len(piece) % size], piece)
        _all_reduce_shards(transport, padded, how, limit - room, shared)
        if keep:
            piece.copy_(padded[: len(piece)])


def _all_reduce_shards(
    transport: Transport, data: Tensor, how: Sum, limit: int, shared: SymmetricMemory | None
) -> None:
    if not transport.sends_rows:  # NCCL's all-gather finds its own route.
        shards = data.view(transport.size, -1)
        reduce_scatter(transport, shards[transport.rank], shards, shards.shape[1], how, limit, shared)
        return transport.wait(transport.all_gather(data, shards[transport.rank]))
    # With the lowest digit outermost, what a rank holds at each level is contiguous, and is gathered in place.
    held, levels = [data.view(*transport.radices, -1)], schedule.levels_of(transport.rank, transport.radices)
    for level in levels:
        held.append(held[-1][level.place])
    _Scatter(transport, held[0], len(held[-1]), how, limit, None).into(held[-1])
    for level, shards in reversed(list(zip(levels, held, strict=False))):
        rows = shards.view(len(level.ranks), -1).unbind()
        transport.wait(transport.exchange(level, rows, [rows[level.place]] * len(rows)))


def reduce_scatter(
    transport: Transport,
    out: Tensor,
    parts: Tensor | list[Tensor],
    columns: int,
    how: Sum,
    limit: int,
    shared: SymmetricMemory | None = None,
) -> None:
    """`parts` has a row or a vector for each rank, and the longest has `columns` elements.

    With `shared`, they are rows, and the first level goes through it.
    """
    if isinstance(parts, Tensor):
        radices = (shared or transport).radices
        digits = len(radices)
        parts = parts.view(*reversed(radices), columns).permute(*reversed(range(digits)), digits)
    _Scatter(transport, parts, columns, how, limit, shared).into(out)


class _Scatter:
    """One reduce-scatter, in bounded scratch."""

    def __init__(
        self,
        transport: Transport,
        parts: Tensor | list[Tensor],
        columns: int,
        how: Sum,
        limit: int,
        shared: SymmetricMemory | None,
    ) -> None:
        self.transport, self.parts, self.columns, self.how, self.limit = transport, parts, columns, how, limit
        self.shared, self.radices = shared, (shared or transport).radices
        self.levels = schedule.levels_of(transport.rank, self.radices)
        self.dtype, device, first = parts[0].dtype, parts[0].device, self.radices[0]
        self.partial = accumulator_of(self.dtype) if how.grid is None else torch.int64
        wide = 0
        if is_narrow(self.dtype) and how.grid is None and not shared:
            most = min(limit // 16, _WIDE_BYTES) if device.type == "cpu" else limit // 16
            wide = 16 * first * max(1, min(most // first, columns * transport.size) // 16)
        sizes, segment = (
            (self.dtype.itemsize, self.partial.itemsize),
            shared.slot_bytes * first if shared else 0,
        )
        self.widths, slots = schedule.rounds_for(self.radices, columns, *sizes, limit - wide, segment)
        self.memory = scratch.take(sum(slots) + wide, device)
        *self.sending, self.receiving, widening = self.memory[: sum(slots) + wide].split([*slots, wide])
        self.wide = widening.view(torch.float32) if wide else None
        if how.grid is not None:
            self.peak = torch.zeros((), dtype=torch.int32, device=device)
            how.grid.peaks.append(self.peak)

    def into(self, out: Tensor) -> None:
        for start in range(0, self.columns, self.widths[-1]):
            width = min(self.widths[-1], self.columns - start)
            part = out[start : start + width]
            is_final = len(part) == width and part.dtype == self.partial and self.how.grid is None
            total = self._round(len(self.widths) - 1, start, width, part if is_final else None)[: len(part)]
            if self.how.average:
                divide(total, self.transport.size)
            if self.how.grid is not None:
                fixed_point.to_float(part, total, self.how.grid.exponent)
            elif not is_final:
                part.copy_(total)
        scratch.give_back(self.memory, self.limit)

    def _round(self, index: int, start: int, width: int, total: Tensor | None) -> Tensor:
        """These columns of the shards that this rank goes on with, summed over the levels up to `index`.

        They are written to `total`, or else to scratch that the next round reuses.
        """
        level, shape = self.levels[index], (*self.radices[index:], width)
        if self.shared and not index:
            assert isinstance(self.parts, Tensor)
            total = _view(self.receiving, self.partial, shape[1:]) if total is None else total
            self.shared.reduce_scatter(total, self.parts[..., start : start + width], Sum(), self.limit)
            return total
        sent = _view(self.sending[index], self.partial if index else self.dtype, shape)
        if not index:
            self._load(sent, slice(start, start + width))
        elif width <= (step := self.widths[index - 1]):
            self._round(index - 1, start, width, sent)
        else:
            for offset in range(0, width, step):
                window = sent[..., offset : offset + step]
                window.copy_(self._round(index - 1, start + offset, window.shape[-1], None))
        sent = sent.view(len(level.ranks), -1)
        rows = _view(self.receiving, sent.dtype, sent.shape)
        works = self.transport.exchange(level, rows.unbind(), sent.unbind())
        rows[level.place].copy_(sent[level.place])
        self.transport.wait(works)
        total = _view(self.sending[index], self.partial, shape[1:]) if total is None else total
        if index or self.how.grid is None:
            ordered_sum(rows, total.view(-1), wide=self.wide)
        else:
            fixed_point.rows_to_grid(rows, total.view(-1), self.how.grid.exponent, self.peak)
        return total

    def _load(self, sent: Tensor, window: slice) -> None:
        if isinstance(self.parts, Tensor):
            sent.copy_(self.parts[..., window])
        else:
            for rank, part in enumerate(self.parts):
                digits = tuple(level.place for level in schedule.levels_of(rank, self.radices))
                pad(sent[digits], part[window])
        scale(sent, self.how)


def _view(slot: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return slot.view(dtype)[: math.prod(shape)].view(shape)
