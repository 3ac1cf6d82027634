"""The process groups that a tensor-parallel shard sees when its rank holds several."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_det.collectives.work import Done
from megatron_det.compat.torch import c10d
from megatron_det.errors import DeterminismError
from megatron_det.invariance.hooks import threads
from megatron_det.numerics.ordered_sum import ordered_sum


class ShardGroup(dist.ProcessGroup):
    """A group of the reference layout, in which each rank of `real` stands for `count` neighbours.

    Every collective gathers all the operands, so a sum has the specified order whatever the number of real ranks.
    """

    def __init__(self, real: Any, index: int, count: int, shards: threads.Threads) -> None:
        super().__init__(real.rank() * count + index, real.size() * count)  # type: ignore[call-arg, arg-type]
        self.real, self._shards = real, shards
        threads.register_group(self)

    def _gather(self, name: str, mine: Tensor) -> Tensor:
        """Every rank's `mine`, flattened, as the rows of a matrix that the shards of this rank share."""
        if not self._shards.is_inside:
            raise DeterminismError(
                f"{name} on a tensor-parallel shard's group, outside the model's forward and backward passes. "
                "Run this at the reference layout's TP size."
            )
        return self._shards.meet(
            (name, id(self.real), mine.dtype, mine.numel()), mine.data.reshape(-1), self._rows
        )

    def _rows(self, local: Sequence[Tensor]) -> Tensor:
        rows = torch.stack(list(local))
        if self.real.size() == 1 or not rows.numel():
            return rows.repeat(self.real.size(), 1) if self.real.size() > 1 else rows
        everyones = rows.new_empty(self.size(), rows.shape[1])
        dist.all_gather(list(everyones.split(len(local))), rows, group=self.real)
        return everyones

    def allreduce(self, tensors: Any, options: Any) -> Any:  # type: ignore[override]
        if not self._shards.is_inside:  # Megatron's logs, to which this rank's shards have all added
            return self.real.allreduce(tensors, options)
        return _reduce(self._gather("all_reduce", tensors[0]), tensors[0], options)

    def all_gather_single(self, output: Tensor, input: Tensor, options: Any) -> Done:  # type: ignore[override]
        output.data.copy_(self._gather("all_gather", input).view(output.shape))
        return Done([output])

    def allgather(self, outputs: Any, inputs: Any, options: Any) -> Done:  # type: ignore[override]
        """The parts may differ in length."""
        (parts,), (mine,) = outputs, inputs
        padded = mine.new_zeros(max(part.numel() for part in parts))
        padded[: mine.numel()] = mine.data.reshape(-1)
        for part, row in zip(parts, self._gather("all_gather", padded), strict=True):
            part.data.copy_(row[: part.numel()].view(part.shape))
        return Done(parts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, options: Any) -> Done:  # type: ignore[override]
        return self.reduce_scatter([output], [list(input.data.reshape(self.size(), output.numel()))], options)

    def reduce_scatter(self, outputs: Any, inputs: Any, options: Any) -> Done:  # type: ignore[override]
        (output,), (parts,) = outputs, inputs
        rows = self._gather("reduce_scatter", torch.cat([part.data.reshape(-1) for part in parts]))
        return _reduce(rows.split([part.numel() for part in parts], dim=1)[self.rank()], output, options)

    _allgather_base = all_gather_single  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]


def real_group(group: Any) -> Any:
    """The group over which `group`'s data travels."""
    return group.real if isinstance(group, ShardGroup) else group


def _reduce(rows: Tensor, out: Tensor, options: Any) -> Done:
    kind = c10d.reduction_name(options.reduceOp)
    if kind in ("SUM", "AVG") and rows.is_floating_point():
        total = rows.new_empty(rows.shape[1])
        ordered_sum(rows.clone(memory_format=torch.contiguous_format), total, average=kind == "AVG")
    elif kind in _EXACT:
        total = _EXACT[kind](rows)
    else:
        raise DeterminismError(
            f"ReduceOp.{kind} cannot run below the reference layout's TP size. Run at that size."
        )
    out.data.copy_(total.view(out.shape))
    return Done([out])


_EXACT = {
    name: functools.partial(f, dim=0)
    for name, f in (("SUM", torch.sum), ("MAX", torch.amax), ("MIN", torch.amin))
}
