"""The MoE router's scores, its choice of experts, and its auxiliary loss.

What a forward function keeps for its backward function is ours to choose. It is the logits.
"""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_det.cpu.engine.extension import missing, tex
from megatron_det.cpu.engine.operands import widened


@tex.provides
class NVTERoutingMapFormat(enum.IntEnum):
    BYTEMAP = 0
    BITMAP_U8 = 1


def _scores(logits: Tensor, function: str) -> Tensor:
    if function == "softmax":
        return logits.softmax(-1)
    # Through float64, so that the rounding does not depend on an element's position.
    wide = logits.double()
    return (wide.sigmoid() if function == "sigmoid" else torch.nn.functional.softplus(wide).sqrt()).float()


def _shares(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


def _best(scores: Tensor, count: int) -> Tensor:
    """Indices. Of equal scores, the first wins."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _as_map(indices: Tensor, like: Tensor, map_format: int = 0) -> Tensor:
    if map_format != NVTERoutingMapFormat.BYTEMAP:
        missing("A router's map of packed bits")
    return torch.zeros_like(like, dtype=torch.bool).scatter_(-1, indices.long(), True)


def _probs(
    logits: Tensor, chosen: Tensor, topk: int, pre_softmax: bool, scale: float | None, function: str
) -> Tensor:
    if function == "softmax" and not pre_softmax:
        probs = logits.masked_fill(~chosen, -torch.inf).softmax(-1)
    else:
        probs = _scores(logits, function) * chosen
    return (_shares(probs) if function != "softmax" and topk > 1 else probs) * (scale or 1.0)


def _write_gradient(function: Callable[[Tensor], Tensor], logits: Tensor, dy: Tensor, out: Tensor) -> None:
    with torch.enable_grad():
        leaf = logits.detach().requires_grad_()
        out.data.copy_(torch.autograd.grad(function(leaf), leaf, widened(dy))[0])


@tex.provides
def fused_topk_with_score_function_fwd(
    logits: Tensor,
    topk: int,
    pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scale: float | None,
    function: str,
    expert_bias: Tensor | None,
    map_format: int,
    indices_out: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    kept = widened(logits).clone()
    merit = kept if function == "softmax" and not pre_softmax else _scores(kept, function)
    if expert_bias is not None:
        merit = merit + widened(expert_bias)
    if num_groups and group_topk and group_topk > 0:
        groups = merit.unflatten(-1, (num_groups, -1))
        totals = groups.topk(topk // group_topk).values.sum(-1)
        allowed = _as_map(_best(totals, group_topk), totals)
        merit = groups.masked_fill(~allowed[..., None], -torch.inf).flatten(-2)
    indices = _best(merit, topk)
    if indices_out is not None:
        indices_out.data.copy_(indices)
    chosen = _as_map(indices, kept, map_format)
    return _probs(kept, chosen, topk, pre_softmax, scale, function).to(logits.dtype), chosen, kept


@tex.provides
def fused_topk_with_score_function_bwd(
    routing: Tensor,
    logits: Tensor,
    dy: Tensor,
    out: Tensor,
    topk: int,
    pre_softmax: bool,
    scale: float | None,
    function: str,
    as_indices: bool,
    map_format: int,
) -> None:
    chosen = _as_map(routing, logits) if as_indices else routing
    _write_gradient(lambda x: _probs(x, chosen, topk, pre_softmax, scale, function), logits, dy, out)


def _loss_scores(logits: Tensor, function: str) -> Tensor:
    return logits.softmax(-1) if function == "softmax" else _shares(_scores(logits, function))


@tex.provides
def fused_score_for_moe_aux_loss_fwd(
    logits: Tensor, topk: int, score_function: str, routing_map_format: int
) -> tuple[Tensor, Tensor, Tensor]:
    kept = widened(logits).clone()
    scores = _loss_scores(kept, score_function)
    return scores, _as_map(_best(scores, topk), scores, routing_map_format), kept


@tex.provides
def fused_score_for_moe_aux_loss_bwd(
    intermediate_output: Tensor, grad_scores: Tensor, grad_logits: Tensor, topk: int, score_function: str
) -> None:
    _write_gradient(lambda x: _loss_scores(x, score_function), intermediate_output, grad_scores, grad_logits)


@tex.provides
@tex.provides_as("fused_moe_aux_loss_fwd_graph_safe")
def fused_moe_aux_loss_fwd(
    probs: Tensor,
    tokens_per_expert: Tensor,
    total_num_tokens: int | Tensor,
    num_experts: int,
    topk: int,
    coeff: float,
    **launch: Any,
) -> tuple[Tensor, Tensor]:
    factor = num_experts * coeff / topk / torch.as_tensor(total_num_tokens).float().reshape(()).square()
    return ((widened(probs).sum(0) * widened(tokens_per_expert)).sum() * factor).to(probs.dtype), factor


@tex.provides
def fused_moe_aux_loss_bwd(
    Const_buf: Tensor, tokens_per_expert: Tensor, num_rows: int, num_cols: int, grad_aux_loss: Tensor
) -> Tensor:
    row = widened(tokens_per_expert) * Const_buf * widened(grad_aux_loss)
    return row.to(grad_aux_loss.dtype).repeat(num_rows, 1)
