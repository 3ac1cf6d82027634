"""Adam and the other operations on lists of tensors.

Each element's result is made of single IEEE operations, so it does not depend on where a shard is cut.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_det.cpu.engine.extension import tex
from megatron_det.cpu.engine.operands import widened

Lists = Sequence[Sequence[Tensor]]


@tex.provides
def multi_tensor_scale(chunk_size: int, overflow: Tensor, lists: Lists, scale: float | Tensor) -> None:
    for source, target in zip(*lists, strict=True):
        values = widened(source)
        if not values.isfinite().all():
            overflow.fill_(1)
        target.data.copy_(values * scale)


@tex.provides
def multi_tensor_scale_tensor(chunk_size: int, overflow: Tensor, lists: Lists, scale: Tensor) -> None:
    multi_tensor_scale(chunk_size, overflow, lists, scale.float().reshape(()))


@tex.provides
def multi_tensor_l2norm(
    chunk_size: int, overflow: Tensor, lists: Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    squares = torch.stack([widened(tensor).square().sum() for tensor in lists[0]])
    return squares.sum().sqrt().view(1), squares.sqrt() if per_tensor else squares.new_empty(0)


@tex.provides
def multi_tensor_adam(
    chunk_size: int,
    overflow: Tensor,
    lists: Lists,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    decoupled: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """The lists are gradients, parameters, both moments, and optionally master weights."""
    first, second = (1 - beta**step if bias_correction else 1.0 for beta in (beta1, beta2))
    for gradient, parameter, moment, square, *master in zip(*lists, strict=True):
        g, p = widened(gradient), widened(master[0] if master else parameter)
        if not decoupled:
            g = g + p * weight_decay
        m, v = widened(moment) * beta1 + g * (1 - beta1), widened(square) * beta2 + g * g * (1 - beta2)
        update = m / first / ((v / second).sqrt() + eps)
        p = p - (update + p * weight_decay if decoupled else update) * lr
        for target, values in ((moment, m), (square, v), *((each, p) for each in (parameter, *master))):
            target.data.copy_(values)


@tex.provides
def multi_tensor_adam_param_remainder(
    chunk_size: int, overflow: Tensor, lists: Lists, *settings: Any
) -> None:
    """A master weight is its bf16 parameter's bits, followed by 16 zeros, plus a signed 16-bit remainder."""
    for gradient, parameter, moment, square, remainder in zip(*lists, strict=True):
        high = parameter.data.view(torch.int16)
        bits = (high.int() << 16) + remainder.data
        multi_tensor_adam(
            chunk_size, overflow, [[gradient], [bits.view(torch.float32)], [moment], [square]], *settings
        )
        high.copy_((bits + 0x8000) >> 16)
        remainder.data.copy_(bits - (high.int() << 16))


@tex.provides
def multi_tensor_unscale_l2norm(
    chunk_size: int, overflow: Tensor, lists: Lists, inv_scale: Tensor, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    return multi_tensor_l2norm(chunk_size, overflow, [[widened(x) * inv_scale for x in lists[0]]], per_tensor)


@tex.provides
def multi_tensor_sgd(
    chunk_size: int,
    overflow: Tensor,
    lists: Lists,
    weight_decay: float,
    momentum: float,
    dampening: float,
    lr: float,
    nesterov: bool,
    first_run: bool,
    decay_after_momentum: bool,
    scale: float,
) -> None:
    """The lists are gradients, parameters, momenta, and optionally 16-bit copies of the parameters."""
    if overflow.item():
        return
    for gradient, parameter, buffer, *copies in zip(*lists, strict=True):
        p, g = widened(parameter), widened(gradient) * scale
        if not decay_after_momentum:
            g = g + p * weight_decay
        if momentum:
            m = g if first_run else widened(buffer) * momentum + g * (1 - dampening)
            buffer.data.copy_(m)
            g = g + m * momentum if nesterov else m
        p = p - (g + p * weight_decay if decay_after_momentum else g) * lr
        for target in (parameter, *copies):
            target.data.copy_(p)
