"""Softmax over the last dimension of scaled and masked attention scores."""

import torch
from torch import Tensor

from megatron_det.cpu.engine.extension import tex
from megatron_det.cpu.engine.operands import delivered, widened

_MASKED = -10000.0


@tex.provides
def scaled_softmax_forward(scores: Tensor, scale: float) -> Tensor:
    return delivered((widened(scores) * scale).softmax(-1), scores.dtype)


@tex.provides
def scaled_masked_softmax_forward(scores: Tensor, mask: Tensor, scale: float) -> Tensor:
    """True hides a score. A row that is hidden whole gives zeros."""
    hidden = mask.bool()
    probabilities = (widened(scores) * scale).masked_fill_(hidden, _MASKED).softmax(-1)
    return delivered(probabilities.masked_fill_(hidden.all(-1, keepdim=True), 0), scores.dtype)


@tex.provides
@tex.provides_as("scaled_upper_triang_masked_softmax_forward")
def scaled_aligned_causal_masked_softmax_forward(scores: Tensor, scale: float) -> Tensor:
    """The last query sees every key. The upper-triangular form is the square case."""
    queries, keys = scores.shape[-2:]
    future = torch.ones(queries, keys, dtype=torch.bool).triu_(keys - queries + 1)
    return delivered((widened(scores) * scale).masked_fill_(future, -torch.inf).softmax(-1), scores.dtype)


@tex.provides
@tex.provides_as("scaled_masked_softmax_backward")
@tex.provides_as("scaled_upper_triang_masked_softmax_backward")
@tex.provides_as("scaled_aligned_causal_masked_softmax_backward")
def scaled_softmax_backward(dy: Tensor, probabilities: Tensor, scale: float) -> Tensor:
    """It needs no mask, since a hidden score has probability zero."""
    y = widened(probabilities)
    weighted = widened(dy) * y
    return delivered((weighted - y * weighted.sum(-1, keepdim=True)) * scale, dy.dtype)
