"""Rotary position embeddings. `freqs` is [position, 1, 1, channel], and channels beyond it pass through."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_det.cpu.engine.extension import tex
from megatron_det.cpu.engine.operands import delivered, widened


def _own_positions(length: int, cp_size: int, cp_rank: int) -> Tensor:
    """Under context parallelism, a rank has one chunk from each end of the sequence."""
    if cp_size == 1:
        return torch.arange(length)
    chunks = torch.arange(length * cp_size).view(2 * cp_size, length // 2)
    return torch.cat([chunks[cp_rank], chunks[-1 - cp_rank]])


def positions(
    x: Tensor, starts: Tensor | None, layout: str, cu_seqlens: Tensor | None, cp_size: int, cp_rank: int
) -> Tensor:
    """Of each token in its sequence. The shape broadcasts over the dimensions of `x` before the heads."""
    if cu_seqlens is not None and layout == "NVTE_THD":
        found = torch.zeros(len(x), dtype=torch.long)
        for index, (first, end) in enumerate(itertools.pairwise((cu_seqlens // cp_size).tolist())):
            start = 0 if starts is None else starts[index]
            found[first:end] = _own_positions(end - first, cp_size, cp_rank) + start
        return found
    batch_first = layout == "NVTE_BSHD"
    found = _own_positions(x.shape[batch_first], cp_size, cp_rank)[:, None]
    if starts is not None:
        found = found + starts[: x.shape[not batch_first]]
    return found.T if batch_first else found


def _quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    if interleaved:
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def rotation(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool, backward: bool) -> Tensor:
    return x * cos + (
        -_quarter_turn(x * sin, interleaved) if backward else _quarter_turn(x, interleaved) * sin
    )


def _rotated(x: Tensor, freqs: Tensor, at: Tensor, interleaved: bool, *, backward: bool = False) -> Tensor:
    table, width = widened(freqs)[:, 0], freqs.shape[-1]
    cos, sin = table.cos()[at], table.sin()[at]
    part, rest = widened(x).split([width, x.shape[-1] - width], -1)
    turned = rotation(part, cos, sin, interleaved=interleaved, backward=backward)
    return delivered(torch.cat([turned, rest], -1), x.dtype)


@tex.provides
def fused_rope_forward(
    x: Tensor, freqs: Tensor, starts: Tensor | None, layout: Any, interleaved: bool, *split: Any
) -> Tensor:
    """`split` is cu_seqlens, cp_size and cp_rank."""
    return _rotated(x, freqs, positions(x, starts, layout.name, *split), interleaved)


@tex.provides
def fused_rope_backward(
    dy: Tensor, freqs: Tensor, starts: Tensor | None, layout: Any, interleaved: bool, *split: Any
) -> Tensor:
    return _rotated(dy, freqs, positions(dy, starts, layout.name, *split), interleaved, backward=True)


@tex.provides
def fused_qkv_rope_forward(
    qkv: Tensor,
    q_freqs: Tensor,
    k_freqs: Tensor,
    starts: Tensor | None,
    widths: Sequence[int],
    layout: Any,
    interleaved: bool,
    cp_size: int,
    cp_rank: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The last dimension holds a group's query heads, its key and its value, of those `widths`."""
    at = positions(qkv, starts, layout.name, None, cp_size, cp_rank)
    q, k, v = qkv.detach().split(list(widths), -1)
    q = q.reshape(*q.shape[:2], -1, widths[1])
    return _rotated(q, q_freqs, at, interleaved), _rotated(k, k_freqs, at, interleaved), delivered(v, v.dtype)


@tex.provides
def fused_qkv_rope_backward(
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    q_freqs: Tensor,
    k_freqs: Tensor,
    widths: Sequence[int],
    layout: Any,
    interleaved: bool,
    cp_size: int,
    cp_rank: int,
) -> Tensor:
    at = positions(dq, None, layout.name, None, cp_size, cp_rank)
    dq = _rotated(dq, q_freqs, at, interleaved, backward=True).view(*dk.shape[:3], widths[0])
    return torch.cat([dq, _rotated(dk, k_freqs, at, interleaved, backward=True), dv], -1)
