"""Exchanging boundary slices with the neighbours in a group."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_det.collectives.confinement import require_member
from megatron_det.compat.torch import c10d, native_calls
from megatron_det.errors import InputError

# gloo matches by tag, so a receive that the caller has pending cannot take an edge.
_TAG = 0x4A10


def halo_exchange(tensor: Tensor, group: dist.ProcessGroup, width: int | tuple[int, int], dim: int) -> Tensor:
    """`tensor` between the last `width` slices of the previous rank and the first `width` of the next.

    The ranks of `group` hold consecutive parts of one tensor along `dim`, and all of them call this. Zeros
    stand in beyond the first and the last. `width` may be `(before, after)`: a causal window needs `(n, 0)`.

    A slice's gradient is its own plus the previous rank's, plus the next rank's, added in that order.
    """
    require_member(group, "halo_exchange")
    before, after = width if isinstance(width, (tuple, list)) else (width, width)
    if not -tensor.dim() <= dim < tensor.dim():
        raise InputError(f"halo_exchange got dim={dim} for a tensor of {tensor.dim()} dimensions.")
    if before < 0 or after < 0 or before > tensor.size(dim) or after > tensor.size(dim):
        raise InputError(
            f"halo_exchange got width={width}, and this rank holds {tensor.size(dim)} slices along dim "
            f"{dim}. A halo comes from one neighbour: pass a width from 0 to the shortest part's length."
        )
    return _attach(tensor, group.group_name, before, after, dim % tensor.dim())


@torch.library.custom_op("megatron_det::halo_exchange", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _attach(tensor: Tensor, group_name: str, before: int, after: int, dim: int) -> Tensor:
    length = tensor.size(dim)
    result = _resized(tensor, dim, before + after)
    head, body, tail = result.split([before, length, after], dim)
    body.copy_(tensor)
    edges = tensor.narrow(dim, 0, after), tensor.narrow(dim, length - before, before)
    for halo, received in zip((head, tail), _trade(group_name, *edges), strict=True):
        if received is None:
            halo.zero_()
        else:
            halo.copy_(received)
    return result


@torch.library.custom_op(
    "megatron_det::halo_exchange_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _hand_back(grad: Tensor, group_name: str, before: int, after: int, dim: int) -> Tensor:
    """The adjoint of `_attach`. The sums are inside the operator, where no compiler can reorder them."""
    length = grad.size(dim) - before - after
    head, body, tail = grad.split([before, length, after], dim)
    result = _resized(grad, dim, -before - after).copy_(body)
    edges = result.narrow(dim, 0, after), result.narrow(dim, length - before, before)
    for edge, received in zip(edges, _trade(group_name, head, tail), strict=True):
        if received is not None:
            edge.add_(received)
    return result


def _resized(tensor: Tensor, dim: int, change: int) -> Tensor:
    shape = list(tensor.shape)
    shape[dim] += change
    return tensor.new_empty(shape)


def _trade(group_name: str, to_previous: Tensor, to_next: Tensor) -> list[Tensor | None]:
    """What the previous rank sends to its next, and the next to its previous. None where there is nothing."""
    group, device = native_calls.group_named(group_name), to_next.device
    # gloo sends host memory only. The fixed-order backends make such copies themselves.
    wire = torch.device("cpu") if c10d.native_backend_of(group, device) == "gloo" else device
    ops, received = [], []
    for peer, sent, like in (
        (group.rank() - 1, to_previous, to_next),
        (group.rank() + 1, to_next, to_previous),
    ):
        exists, buffer = 0 <= peer < group.size(), None
        if exists and sent.numel():
            ops.append(dist.P2POp(dist.isend, sent.to(wire).contiguous(), None, group, _TAG, group_peer=peer))
        if exists and like.numel():
            buffer = torch.empty(like.shape, dtype=like.dtype, device=wire)
            ops.append(dist.P2POp(dist.irecv, buffer, None, group, _TAG, group_peer=peer))
        received.append(buffer)
    for work in dist.batch_isend_irecv(ops) if ops else ():
        work.wait()
    return [None if buffer is None else buffer.to(device) for buffer in received]


def _register(op: Any, adjoint: Any, sign: int) -> None:
    def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.settings = inputs[1:]

    op.register_fake(
        lambda tensor, group_name, before, after, dim: _resized(tensor, dim, sign * (before + after))
    )
    op.register_autograd(
        lambda ctx, grad: (adjoint(grad, *ctx.settings), *[None] * 4), setup_context=remember
    )
    native_calls.keep_in_program_order(op)


_register(_attach, _hand_back, +1)
_register(_hand_back, _attach, -1)
