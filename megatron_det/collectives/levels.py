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
from megatron_det.collectives.transports import Transport
from megatron_det.numerics import fixed_point
from megatron_det.numerics.ordered_sum import accumulator_of, divide, ordered_sum


def all_reduce(transport: Transport, data: Tensor, how: Sum, limit: int, keep: bool, in_place: bool) -> None:
    """Sum the vector `data`. If `in_place`, which all ranks pass alike, it may be used as a buffer."""
    size, room = transport.size, limit // 4
    step = max(1, room // data.element_size() // size) * size
    if in_place and (len(data) % size == 0 or len(data) > step):
        whole, data = data.split([len(data) - len(data) % size, len(data) % size])
        _all_reduce_shards(transport, whole, how, limit)
    staging = data.new_empty(min(step, len(data) + -len(data) % size))
    for start in range(0, len(data), step):
        piece = data[start : start + step]
        padded = pad(staging[: len(piece) + -len(piece) % size], piece)
        _all_reduce_shards(transport, padded, how, limit - room)
        if keep:
            piece.copy_(padded[: len(piece)])


def _all_reduce_shards(transport: Transport, data: Tensor, how: Sum, limit: int) -> None:
    # With the lowest digit outermost, what a rank holds at each level is contiguous, and is gathered in place.
    held = [data.view(*transport.radices, -1)]
    for level in transport.levels:
        held.append(held[-1][level.place])
    _Scatter(transport, held[0], len(held[-1]), how, limit).into(held[-1])
    for level, shards in reversed(list(zip(transport.levels, held, strict=False))):
        rows = shards.view(len(level.ranks), -1).unbind()
        transport.wait(transport.exchange(level, rows, [rows[level.place]] * len(rows)))


def reduce_scatter(
    transport: Transport, out: Tensor, parts: Tensor | list[Tensor], columns: int, how: Sum, limit: int
) -> None:
    """`parts` has a row or a vector for each rank, and the longest has `columns` elements."""
    if isinstance(parts, Tensor):
        digits = len(transport.radices)
        parts = parts.view(*reversed(transport.radices), columns).permute(*reversed(range(digits)), digits)
    _Scatter(transport, parts, columns, how, limit).into(out)


class _Scatter:
    """One reduce-scatter, in bounded scratch."""

    def __init__(
        self, transport: Transport, parts: Tensor | list[Tensor], columns: int, how: Sum, limit: int
    ) -> None:
        self.transport, self.parts, self.columns, self.how, self.limit = transport, parts, columns, how, limit
        self.dtype, device, count = parts[0].dtype, parts[0].device, len(transport.radices)
        self.partial = accumulator_of(self.dtype) if how.grid is None else torch.int64
        self.widths, slot = schedule.rounds_for(
            transport.radices, columns, self.dtype.itemsize, self.partial.itemsize, limit
        )
        self.memory = scratch.take(slot * (count + 3), device)
        *self.sending, self.receiving, self.summing, self.widening = self.memory[: slot * (count + 3)].split(
            slot
        )
        if how.grid is not None:
            self.peak = torch.zeros((), dtype=torch.int32, device=device)
            how.grid.peaks.append(self.peak)

    def into(self, out: Tensor) -> None:
        for start in range(0, self.columns, self.widths[-1]):
            width = min(self.widths[-1], self.columns - start)
            part = out[start : start + width]
            total = self._round(len(self.widths) - 1, start, width)[: len(part)]
            if self.how.average:
                divide(total, self.transport.size)
            if self.how.grid is None:
                part.copy_(total)
            else:
                fixed_point.to_float(part, total, self.how.grid.exponent)
        scratch.give_back(self.memory, self.limit)

    def _round(self, index: int, start: int, width: int) -> Tensor:
        """These columns of the shards that this rank goes on with, summed over the levels up to `index`."""
        level, shape = self.transport.levels[index], (*self.transport.radices[index:], width)
        sent = _view(self.sending[index], self.partial if index else self.dtype, shape)
        if index:
            step = self.widths[index - 1]
            for offset in range(0, width, step):
                window = sent[..., offset : offset + step]
                window.copy_(self._round(index - 1, start + offset, window.shape[-1]))
        else:
            self._load(sent, slice(start, start + width))
        sent = sent.view(len(level.ranks), -1)
        rows, total = (
            _view(self.receiving, sent.dtype, sent.shape),
            _view(self.summing, self.partial, shape[1:]),
        )
        works = self.transport.exchange(level, rows.unbind(), sent.unbind())
        rows[level.place].copy_(sent[level.place])
        self.transport.wait(works)
        if index or self.how.grid is None:
            ordered_sum(rows, total.view(-1), wide=self.widening.view(torch.float32))
        else:
            total.zero_()
            for row in rows:
                fixed_point.accumulate(total.view(-1), row, self.how.grid.exponent, self.peak)
        return total

    def _load(self, sent: Tensor, window: slice) -> None:
        if isinstance(self.parts, Tensor):
            sent.copy_(self.parts[..., window])
        else:
            for rank, part in enumerate(self.parts):
                digits = tuple(level.place for level in schedule.levels_of(rank, self.transport.radices))
                pad(sent[digits], part[window])
        scale(sent, self.how)


def _view(slot: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return slot.view(dtype)[: math.prod(shape)].view(shape)
