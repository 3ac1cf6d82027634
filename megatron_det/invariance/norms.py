"""Norms and counts that do not depend on how their tensors are cut or spread over ranks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.compat import stack
from megatron_det.numerics import fixed_point


@torch.no_grad()
def exact_norm(tensors: Sequence[torch.Tensor], groups: Sequence[Any]) -> float:
    """The 2-norm of every rank's `tensors`, rounded to float32. Reducing over each of `groups` reaches all ranks.

    Each square is rounded to 2**-46 of the largest, or finer than float32 can show, and they add up exactly.
    """
    tensors = [tensor for tensor in tensors if tensor.numel()]
    peak = fixed_point.largest(tensors or [torch.zeros(1, device=stack.device())])
    for group in groups:
        dist.all_reduce(peak, op=dist.ReduceOp.MAX, group=group)
    largest = peak.view(torch.float32).item()
    if largest == 0 or not math.isfinite(largest):
        return largest
    exponent = min(fixed_point.SQUARE_BITS // 2 - math.frexp(largest)[1], 127)
    scale = torch.tensor(2.0**exponent, device=peak.device)
    limbs = torch.zeros(2, dtype=torch.int64, device=peak.device)
    for tensor in tensors:
        fixed_point.add_squares(limbs, tensor, scale)
    for group in groups:
        dist.all_reduce(limbs, group=group)
    high, low = limbs.tolist()
    norm = math.ldexp(math.sqrt((high << fixed_point.LIMB_BITS) + low), -exponent)
    return torch.tensor(norm, dtype=torch.float32).item()


def count_zeros(tensors: Sequence[torch.Tensor], groups: Sequence[Any]) -> int:
    """In integers. Some versions of Megatron count in float32, which rounds from 2**24 on."""
    total = torch.tensor(sum(tensor.numel() for tensor in tensors), device=stack.device())
    if tensors:
        total -= torch.stack([tensor.count_nonzero() for tensor in tensors]).sum()
    for group in groups:
        dist.all_reduce(total, group=group)
    return int(total)


def share_of(tensors: Sequence[torch.Tensor], group: Any) -> list[torch.Tensor]:
    """This rank's part of tensors that every rank of `group` holds."""
    return [tensor.detach().reshape(-1).tensor_split(group.size())[group.rank()] for tensor in tensors]
