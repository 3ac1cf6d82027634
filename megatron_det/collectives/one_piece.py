"""Sums on NCCL whose operands fit the scratch at once, as most do. They take few calls on the host."""

import torch
from torch import Tensor

from megatron_det.collectives.operands import Sum
from megatron_det.collectives.transports import Transport

# The part of the scratch that is kept for widening narrow floats.
_WIDE_PART = 8


def fits(transport: Transport, received_bytes: int, how: Sum, limit: int) -> bool:
    return not transport.sends_rows and how.factor is None and received_bytes <= limit - limit // _WIDE_PART


def gather_and_sum(transport: Transport, data: Tensor, how: Sum, limit: int) -> None:
    rows = data.new_empty((transport.size, data.numel()))
    transport.wait(transport.all_gather(rows, data))
    _sum(rows, data, how, limit)


def all_reduce(transport: Transport, data: Tensor, how: Sum, limit: int) -> None:
    """The group's size divides the length of `data`."""
    shards = data.view(transport.size, -1)
    mine = shards[transport.rank]
    _sum(_exchanged(transport, shards), mine, how, limit)
    transport.wait(transport.all_gather(data, mine))


def reduce_scatter(transport: Transport, out: Tensor, parts: Tensor, how: Sum, limit: int) -> None:
    """`out` may overlap `parts` anywhere, since they have been sent when it is written."""
    rows = _exchanged(transport, parts)
    transport.end_with(lambda: _sum(rows, out, how, limit))


def _exchanged(transport: Transport, parts: Tensor) -> Tensor:
    rows = torch.empty_like(parts)
    transport.wait(transport.all_to_all(rows, parts))
    return rows


def _sum(rows: Tensor, out: Tensor, how: Sum, limit: int) -> None:
    how.add(rows, out, limit // _WIDE_PART // 4)
