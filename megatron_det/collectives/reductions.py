"""The bodies of reductions: sums go in the specified order, and what is exact in any order goes native."""

from typing import Any

import torch
from torch import Tensor

from megatron_det.collectives import sums
from megatron_det.collectives.communicator import Body
from megatron_det.collectives.transports import Transport
from megatron_det.errors import InputError
from megatron_det.numerics.ordered_sum import FUSED_DTYPES

# In each function, `transport` is None for a group of one. What is refused raises there and then, in the
# caller's thread, and not when the body runs.


def all_reduce(transport: Transport | None, tensors: list[Tensor], op: Any, limit: int) -> Body:
    plans = _plan(transport, tensors, op)

    def body(staged: list[Tensor], _: list[Tensor]) -> None:
        for tensor, how in zip(staged, plans, strict=True):
            if transport is None:
                _alone(tensor, tensor, how)
            elif how is None:
                transport.run("allreduce", [tensor], reduceOp=op)
            else:
                sums.all_reduce(transport, sums.vector(tensor), how, limit)

    return body


def reduce(transport: Transport | None, tensor: Tensor, op: Any, limit: int, root: int) -> Body:
    (how,) = _plan(transport, [tensor], op, native=False)

    def body(staged: list[Tensor], outputs: list[Tensor]) -> None:
        (data,) = staged
        if transport is None:
            _alone(data, data, how)
        elif how is None:
            # gloo uses the other ranks' tensors as scratch.
            transport.run("reduce", [data if outputs else data.clone()], reduceOp=op, rootRank=root)
        else:
            sums.reduce(transport, sums.vector(data), how, limit, root)

    return body


def reduce_scatter(
    transport: Transport | None, outputs: list[Tensor], inputs: list[Tensor], op: Any, limit: int
) -> Body:
    """Each input is the concatenation of every rank's share of its output."""
    size = 1 if transport is None else transport.size
    for output, whole in zip(outputs, inputs, strict=True):
        require_shares("reduce_scatter", whole, output, size)
    plans = _plan(transport, inputs, op)

    def body(wholes: list[Tensor], shares: list[Tensor]) -> None:
        for whole, share, how in zip(wholes, shares, plans, strict=True):
            out = sums.vector(share)
            _scatter(transport, out, sums.vector(whole).view(size, out.numel()), op, how, limit)

    return body


def reduce_scatter_list(
    transport: Transport | None, output: Tensor, parts: list[Tensor], op: Any, limit: int
) -> Body:
    rank, size = (0, 1) if transport is None else (transport.rank, transport.size)
    require_list("reduce_scatter", parts, output, rank, size)
    (how,) = _plan(transport, [output], op, native=False)

    def body(staged: list[Tensor], outputs: list[Tensor]) -> None:
        _scatter(transport, sums.vector(outputs[0]), list(map(sums.vector, staged)), op, how, limit)

    return body


def require_shares(name: str, whole: Tensor, share: Tensor, size: int) -> None:
    if whole.dtype != share.dtype or whole.numel() != size * share.numel():
        raise InputError(
            f"{name} over {size} ranks needs a whole of {size} times the share, in one dtype. It got a whole "
            f"of {whole.numel()} {whole.dtype} and a share of {share.numel()} {share.dtype}."
        )


def require_list(name: str, parts: list[Tensor], mine: Tensor, rank: int, size: int) -> None:
    if len(parts) != size:
        raise InputError(f"{name} over {size} ranks needs a list of {size} tensors. It got {len(parts)}.")
    if parts[rank].numel() != mine.numel() or any(part.dtype != mine.dtype for part in parts):
        raise InputError(
            f"{name} needs a list of {mine.dtype} whose entry for this rank has {mine.numel()} elements. It "
            f"got {[(part.numel(), part.dtype) for part in parts]}."
        )


def _plan(
    transport: Transport | None, tensors: list[Tensor], op: Any, *, native: bool = True
) -> list[sums.Sum | None]:
    """For each tensor, our sum, or None for the backend's own call. `native` offers it floating-point sums too."""
    if transport is None:
        return [sums.classify(op, tensor) for tensor in tensors]
    plans = []
    for tensor in tensors:
        how = sums.classify(op, tensor, integers=not transport.sums_integers)
        if (
            how is not None
            and native
            and transport.sums_floats
            and how.is_plain
            and tensor.dtype in FUSED_DTYPES
        ):
            how = None
        if how is not None and tensor.is_cuda and not transport.host_only:
            sums.prepare(transport, tensor, how)
        plans.append(how)
    return plans


def _scatter(
    transport: Transport | None,
    out: Tensor,
    parts: Tensor | list[Tensor],
    op: Any,
    how: sums.Sum | None,
    limit: int,
) -> None:
    if transport is None:
        _alone(out, parts[0], how)
    elif how is None:
        result = torch.empty_like(out) if len(out) and sums.overlaps_misaligned(out, parts) else out
        transport.exact_reduce_scatter(result, parts, op)
        copy_unless_same([result], [out])
    else:
        sums.reduce_scatter(transport, out, parts, how, limit)


def _alone(out: Tensor, operand: Tensor, how: sums.Sum | None) -> None:
    copy_unless_same([operand], [out])
    if how is not None:
        sums.scale(out, how)
        if how.grid is not None:
            how.grid.sum(out.view(1, -1), out.view(-1))


def copy_unless_same(inputs: list[Tensor], outputs: list[Tensor]) -> None:
    """The body of any data movement in a group of one."""
    for source, target in zip(inputs, outputs, strict=False):
        if source.data_ptr() != target.data_ptr():
            target.view(-1).copy_(source.view(-1))
