"""The bits of EP=1 on any EP size: the experts serve each source microbatch by itself."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_det.compat.classes import is_a
from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismError
from megatron_det.invariance.hooks import experts

Move = Callable[[Iterable[Any]], None]
"""Puts what these parameters have accumulated onto the grid."""
_ROWS = 64


def align(model: Sequence[Any], patches: Patches) -> None:
    """Where sizes are odd, keep an expert's bits from following the tokens of its neighbours on the rank.

    A GEMM's kernel follows its operands' alignment, and an element-wise kernel's tail rounds unlike its body.
    """
    for layer in experts.layers(model):
        config = layer.config
        width = config.moe_ffn_hidden_size // (config.expert_tensor_parallel_size or 1)
        if is_a(layer.experts, "SequentialMLP"):
            for expert in layer.experts.local_experts if config.hidden_size % 16 else ():
                patches.set(expert, "forward", functools.partial(_on_copies, expert.forward))
        elif config.hidden_size % 16 or width % 32:
            patches.set(layer.experts, "forward", functools.partial(_padded, layer.experts.forward))


def _on_copies(forward: Callable[..., Any], tokens: Tensor, *args: Any) -> Any:
    output, bias = forward(tokens.clone(), *args)
    if output.requires_grad:
        output.register_hook(torch.clone)
    return output, bias


def _padded(forward: Callable[..., Any], tokens: Tensor, per_expert: Tensor, probs: Tensor) -> Any:
    counts = per_expert.cpu()
    added = -counts % _ROWS
    rows = torch.arange(len(tokens)) + (added.cumsum(0) - added).repeat_interleave(counts)
    rows, length = rows.to(tokens.device), len(tokens) + int(added.sum())
    tokens, probs = (
        each.new_zeros(length, *each.shape[1:]).index_copy(0, rows, each) for each in (tokens, probs)
    )
    output, bias = forward(tokens, (counts + added).to(per_expert), probs)
    return output.index_select(0, rows), bias


def attach(model: Sequence[Any], move: Move, patches: Patches) -> None:
    for layer in experts.layers(model):
        if not is_a(layer.token_dispatcher, "MoEAlltoAllTokenDispatcher"):
            raise DeterminismError(
                "With `ep` left out of the reference layout, experts need the all-to-all dispatcher. Build the model "
                'under initialising(), or with moe_token_dispatcher_type="alltoall".'
            )
        forward = functools.partial(_by_source, layer, layer.experts.forward, move)
        patches.set(layer.experts, "forward", forward)


def _by_source(
    layer: Any, forward: Callable[..., Any], move: Move, tokens: Tensor, per_expert: Tensor, probs: Tensor
) -> tuple[Tensor, None]:
    counts = experts.received(layer)
    sources = torch.arange(counts.shape[2]).expand_as(counts).flatten().repeat_interleave(counts.flatten())
    # A stable sort leaves each source's rows by expert and then by TP rank, as they are at EP=1.
    order = sources.argsort(stable=True).to(tokens.device)
    calls = [functools.partial(_call, forward, each.to(per_expert)) for each in counts.sum(1).t()]
    between = functools.partial(move, list(layer.experts.parameters()))
    rows, grad = order.split(counts.sum((0, 1)).tolist()), torch.is_grad_enabled()
    return _EachSource.apply(
        calls, rows, between, grad, tokens, probs, torch.empty(0, requires_grad=grad)
    ), None


def _call(forward: Callable[..., Any], per_expert: Tensor, tokens: Tensor, probs: Tensor) -> Tensor:
    return forward(tokens, per_expert, probs)[0]


class _EachSource(torch.autograd.Function):
    """The sources' graphs stay apart, so that each one's weight gradients can go onto the grid before the next's."""

    @staticmethod
    def forward(ctx: Any, calls: Any, rows: Any, between: Any, grad: bool, *tensors: Tensor) -> Tensor:
        inputs = [
            [tensor.index_select(0, each).requires_grad_(grad) for tensor in tensors[:2]] for each in rows
        ]
        with torch.set_grad_enabled(grad):
            outputs = [
                call(*(tensor.clone() for tensor in each)) for call, each in zip(calls, inputs, strict=True)
            ]
        places = torch.cat(rows).argsort()
        ctx.state = rows, places, between, inputs, outputs
        return torch.cat(outputs).index_select(0, places)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        rows, places, between, inputs, outputs = vars(ctx).pop("state")
        for index, output in enumerate(outputs):
            if index:  # The last one's go with the microbatch, and DDP may already be reducing them.
                between()
            torch.autograd.backward(output, gradient.index_select(0, rows[index]))
        gradients = [
            torch.cat([torch.zeros_like(part) if part.grad is None else part.grad for part in parts])
            for parts in zip(*inputs, strict=True)
        ]
        return None, None, None, None, *(each.index_select(0, places) for each in gradients), None
