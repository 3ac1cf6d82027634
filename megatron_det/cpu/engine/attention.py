"""Fused attention, one sequence at a time.

The backward pass rebuilds the probabilities from the statistics that it is given. Context parallelism depends on
that: it passes those of the whole sequence with one block of the keys.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_det.cpu.engine.extension import missing, tex
from megatron_det.cpu.engine.operands import delivered, widened
from megatron_det.cpu.engine.packed import spans


def _format(layout: Any) -> str:
    """SBHD, BSHD or THD, for a layout such as NVTE_SBHD_SB2HD. Any other result is not supported."""
    parts = layout.name.replace("2", "").replace("3", "").split("_")[1:]
    return "_".join(dict.fromkeys(parts))


def supports(layout: Any, bias_type: Any) -> bool:
    return _format(layout) in ("SBHD", "BSHD", "THD") and bias_type.name == "NVTE_NO_BIAS"


class _Sequence(NamedTuple):
    """Where one sequence is, without its padding. Each field indexes a tensor to give [tokens, heads, size]."""

    queries: Any
    keys: Any


@dataclasses.dataclass(frozen=True)
class _Attention:
    """What the forward and the backward pass have in common."""

    format: str
    mask: str
    window: tuple[int, int]
    bottom_right: bool
    scale: float
    dropout: float

    def tokens(self, x: Tensor, cu_seqlens: Tensor, padded: Tensor | None) -> list[Any]:
        if self.format == "THD":
            return spans(cu_seqlens, padded)
        size = x.shape[self.format.index("B")]
        lengths = cu_seqlens.diff().tolist() if "PADDING" in self.mask else [None] * size
        return [(i, slice(n)) if self.format == "BSHD" else (slice(n), i) for i, n in enumerate(lengths)]

    def by_token(self, statistics: Tensor) -> Tensor:
        """A view, in the queries' format, of statistics that are [b, h, s, 1], or [t, h, 1] when packed."""
        if self.format == "THD":
            return statistics
        return statistics.permute(*("BHSD".index(axis) for axis in self.format))

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        rows, columns = q.shape[1], k.shape[1]
        shift = columns - rows if self.bottom_right or "BOTTOM_RIGHT" in self.mask else 0
        ahead = torch.arange(columns) - torch.arange(shift, rows + shift)[:, None]
        left, right = (math.inf if side < 0 else side for side in self.window)
        hidden = (ahead < -left) | (ahead > (0 if "CAUSAL" in self.mask else right))
        return (q @ k.mT * self.scale).masked_fill_(hidden, -math.inf)

    def kept(self, scores: Tensor, generator: torch.Generator) -> Tensor | float:
        """Dropout's factor for each probability."""
        if self.dropout in (0, 1):
            return 1 - self.dropout
        draws = torch.rand(scores.shape, generator=generator, dtype=torch.float32)
        return (draws >= self.dropout).float() / (1 - self.dropout)


def _operands(
    q: Tensor, k: Tensor, v: Tensor, queries: list[Any], keys: list[Any]
) -> Iterator[tuple[_Sequence, Tensor, Tensor, Tensor]]:
    """Each sequence that has queries, as [heads, tokens, size], with a key and a value for every head."""
    for at in map(_Sequence, queries, keys):
        if len(q[at.queries]):
            shared = (_by_head(x[at.keys]).repeat_interleave(q.shape[-2] // x.shape[-2], 0) for x in (k, v))
            yield at, _by_head(q[at.queries]), next(shared), next(shared)


def _by_head(x: Tensor) -> Tensor:
    # A copy with fixed strides, so that the bits do not depend on the caller's layout.
    return widened(x).transpose(0, 1).contiguous()


def _probabilities(scores: Tensor, log_sum: Tensor) -> Tensor:
    """A query that sees no key has a `log_sum` of -inf, and gets zeros."""
    return (scores - log_sum.masked_fill(log_sum == -math.inf, 0)).exp()


def _zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32)


@tex.provides
def fused_attn_fwd(
    max_seqlen_q: int,
    max_seqlen_kv: int,
    is_training: bool,
    scale: float,
    dropout: float,
    set_zero: bool,
    layout: Any,
    o_format: Any,
    scale_inv_format: Any,
    bias_type: Any,
    mask_type: Any,
    softmax_type: Any,
    window: tuple[int, int],
    bottom_right: bool,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dtype: torch.dtype,
    padded_q: Tensor | None,
    padded_kv: Tensor | None,
    page_table_k: Tensor | None,
    page_table_v: Tensor | None,
    s_quantizer: Any,
    o_quantizer: Any,
    bias: Tensor | None,
    softmax_offset: Tensor | None,
    rng_gen: torch.Generator | None,
    rng_elts_per_thread: int,
    return_max_logit: bool,
    cuda_graph: bool,
) -> list[Tensor]:
    """The output, the statistics, the largest scores if asked for, the RNG state and the offset if any."""
    if not supports(layout, bias_type):
        missing(f"fused_attn_fwd with {layout.name} and {bias_type.name}")
    call = _Attention(_format(layout), mask_type.name, window, bottom_right, scale, dropout * is_training)
    offsets = [] if softmax_offset is None or "VANILLA" in softmax_type.name else [softmax_offset]
    rng_state = torch.zeros(2, dtype=torch.int64)  # a seed and an offset
    if call.dropout:
        rng_state[0].random_(generator=rng_gen)
    generator = torch.Generator().manual_seed(int(rng_state[0]))

    out = _zeros(*q.shape[:-1], v.shape[-1])
    axes = "TH" if call.format == "THD" else "BHS"
    log_sums = _zeros(*(q.shape[call.format.index(axis)] for axis in axes), 1)
    largest = torch.full_like(log_sums, -math.inf)
    queries, keys = call.tokens(q, cu_seqlens_q, padded_q), call.tokens(k, cu_seqlens_kv, padded_kv)
    for at, query, key, value in _operands(q, k, v, queries, keys):
        scores = call.scores(query, key)
        log_sum = scores.logsumexp(-1, keepdim=True)
        for offset in offsets:
            log_sum = log_sum.logaddexp(widened(offset).view(-1, 1, 1))
        weights = _probabilities(scores, log_sum) * call.kept(scores, generator)
        out[at.queries] = (weights @ value).transpose(0, 1)
        call.by_token(log_sums)[at.queries] = log_sum.transpose(0, 1)
        if return_max_logit and scores.numel():
            call.by_token(largest)[at.queries] = scores.amax(-1, keepdim=True).transpose(0, 1)
    statistics = [log_sums, largest] if return_max_logit else [log_sums]
    return [delivered(out, dtype, o_quantizer), *statistics, rng_state, *offsets]


@tex.provides
def fused_attn_bwd(
    max_seqlen_q: int,
    max_seqlen_kv: int,
    scale: float,
    dropout: float,
    set_zero: bool,
    layout: Any,
    o_format: Any,
    do_format: Any,
    dqkv_layout: Any,
    scale_inv_format: Any,
    do_scale_inv_format: Any,
    bias_type: Any,
    mask_type: Any,
    softmax_type: Any,
    window: tuple[int, int],
    bottom_right: bool,
    deterministic: bool,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    dout: Tensor,
    dtype: torch.dtype,
    saved: list[Tensor],
    padded_q: Tensor | None,
    padded_kv: Tensor | None,
    s_quantizer: Any,
    dp_quantizer: Any,
    dqkv_quantizer: Any,
    cuda_graph: bool,
) -> list[Tensor | None]:
    """The gradients of the queries, keys, values, bias and softmax offset."""
    call = _Attention(_format(layout), mask_type.name, window, bottom_right, scale, dropout)
    log_sums, rng_state, *offsets = saved
    generator = torch.Generator().manual_seed(int(rng_state[0]))
    out, dout = (x.reshape(*q.shape[:-1], v.shape[-1]) for x in (out, dout))
    dq, dk, dv = (_zeros(*x.shape) for x in (q, k, v))
    doffset = _zeros(1, q.shape[-2], 1, 1) if offsets else None
    queries, keys = call.tokens(q, cu_seqlens_q, padded_q), call.tokens(k, cu_seqlens_kv, padded_kv)
    for at, query, key, value in _operands(q, k, v, queries, keys):
        scores, log_sum = call.scores(query, key), _by_head(call.by_token(log_sums)[at.queries])
        probabilities, kept = _probabilities(scores, log_sum), call.kept(scores, generator)
        grad = _by_head(dout[at.queries])
        expected = (grad * _by_head(out[at.queries])).sum(-1, keepdim=True)
        dscores = probabilities * (grad @ value.mT * kept - expected) * scale
        dq[at.queries] = (dscores @ key).transpose(0, 1)
        for total, by_head in ((dk, dscores.mT @ query), (dv, (probabilities * kept).mT @ grad)):
            total[at.keys] = by_head.unflatten(0, (total.shape[-2], -1)).sum(1).transpose(0, 1)
        if doffset is not None:
            share = _probabilities(widened(offsets[0]).view(-1, 1, 1), log_sum)
            doffset -= (share * expected).sum(1, keepdim=True)
    return [*(delivered(x, dtype, dqkv_quantizer) for x in (dq, dk, dv)), None, doffset]
