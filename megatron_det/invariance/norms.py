"""Norms and counts that do not depend on how their tensors are cut or spread over ranks."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.invariance import host_adam
from megatron_det.invariance.hooks import ddp
from megatron_det.model_state import main_weights, shards
from megatron_det.numerics import fixed_point
from megatron_det.numerics.runs import equal_part, joined


class Norms:
    """Takes over the optimizer's gradient norm and its count of zeros, and evens out its update on the host."""

    def __init__(self, model: Sequence[Any], optimizer: Any, groups: Any, patches: Patches) -> None:
        self._model, self._optimizer = model, optimizer
        self._groups = groups.dp_cp, groups.mp
        patches.set(optimizer, "get_grad_norm", lambda: exact_norm(self._gradients(), self._groups))
        patches.set(optimizer, "count_zeros", lambda: count_zeros(self._gradients(), self._groups))
        if optimizer.config.optimizer_cpu_offload:
            host_adam.install(patches)

    def params_norm(self) -> float:
        return exact_norm(self._own_share(main_weights.of), self._groups)

    def _gradients(self) -> list[torch.Tensor]:
        # The precision-aware optimizer keeps gradients apart, since their type is not the parameters'.
        return self._own_share(lambda shard: getattr(shard.main, "decoupled_grad", shard.main.grad))

    @functools.cached_property
    def _counted(self) -> list[tuple[shards.Shard, slice | None]]:
        """The shards, and the elements of each that this rank counts. Replicas share that work."""
        by_replicas: dict[Any, list[shards.Shard]] = {}
        for shard in shards.owned_shards(self._model, self._optimizer):
            parameter = shard.of.parameter
            split = getattr(parameter, "tensor_model_parallel", False)
            if shard.main is not None and not shard.of.is_copy and (split or shard.of.tp_rank == 0):
                group = shard.of.ancestors[0].param_to_bucket_group[parameter]  # type: ignore[index]
                by_replicas.setdefault(ddp.replicas(group, sharded=bool(shard.sharding)), []).append(shard)
        counted: list[tuple[shards.Shard, slice | None]] = [
            (each, None) for each in by_replicas.pop(None, ())
        ]
        for replicas, found in by_replicas.items():
            sizes = [shard.numel for shard in found]
            for index, start, stop in equal_part(sizes, replicas.rank(), replicas.size()):
                counted.append((found[index], None if stop - start == sizes[index] else slice(start, stop)))
        return counted

    @torch.no_grad()
    def _own_share(self, tensor_of: Callable[[Any], torch.Tensor | None]) -> list[torch.Tensor]:
        return joined(
            tensor if part is None else tensor.reshape(-1)[part]
            for shard, part in self._counted
            if (tensor := tensor_of(shard)) is not None
        )


@torch.no_grad()
def exact_norm(tensors: Sequence[torch.Tensor], groups: Sequence[Any]) -> float:
    """The 2-norm of every rank's `tensors`, rounded to float32. Reducing over each of `groups` reaches all ranks.

    Each square is rounded to 2**-46 of the largest, or finer than float32 can show, and they add up exactly.
    """
    tensors = [tensor for tensor in tensors if tensor.numel()]
    peak = fixed_point.largest(tensors or [torch.zeros(1, device=stack.device())])
    largest = _reduced(peak, groups, dist.ReduceOp.MAX).view(torch.float32).item()
    if largest == 0 or not math.isfinite(largest):
        return largest
    exponent = min(fixed_point.SQUARE_BITS // 2 - math.frexp(largest)[1], 127)
    high, low = _reduced(fixed_point.sum_squares(tensors, exponent, peak.device), groups).tolist()
    norm = math.ldexp(math.sqrt((high << fixed_point.LIMB_BITS) + low), -exponent)
    return torch.tensor(norm, dtype=torch.float32).item()


def count_zeros(tensors: Sequence[torch.Tensor], groups: Sequence[Any]) -> int:
    """In integers. Some versions of Megatron count in float32, which rounds from 2**24 on."""
    zeros = sum(tensor.numel() - fixed_point.count_nonzero(tensor) for tensor in tensors)
    return int(_reduced(torch.as_tensor(zeros, device=stack.device()), groups))


def _reduced(integers: torch.Tensor, groups: Sequence[Any], op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
    for group in groups:
        if group.size() > 1:
            dist.all_reduce(integers, op=op, group=group)
    return integers
