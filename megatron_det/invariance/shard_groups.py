"""The process groups that a rank of the reference layout sees when it is a thread."""

import functools
import types
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_det.collectives.work import Done
from megatron_det.compat.torch import c10d
from megatron_det.errors import DeterminismError
from megatron_det.invariance.hooks import threads
from megatron_det.invariance.network import Network
from megatron_det.invariance.placement import Address
from megatron_det.numerics.ordered_sum import ordered_sum


class ShardGroup(dist.ProcessGroup):
    """A group of the reference layout, for the thread of its rank `own`. `real` is the launch's group of that name.

    `members` are by their ranks in the stage. A sum gathers its operands, so it has the specified order.
    """

    def __init__(self, name: str, real: Any, members: dict[int, Address], own: int, network: Network) -> None:
        super().__init__(list(members).index(own), len(members))  # type: ignore[call-arg, arg-type]
        self.real, self._name, self._members, self._network = real, name, list(members.values()), network
        threads.register_group(self, [rank - own for rank in members])

    @property
    def group_name(self) -> str:  # type: ignore[override]
        """torch knows no such group, so Megatron's batch-invariant sums do without symmetric memory."""
        return f"shards of {self._name}"

    def _exchange(self, name: str, sent: Tensor | Sequence[Tensor], likes: Sequence[Tensor]) -> list[Tensor]:
        """Send one tensor to all, or one to each. Each member's comes back in the shape of its `like`."""
        return self._network.exchange((name, self._name), self._members, sent, likes)

    def allreduce(self, tensors: Any, options: Any) -> Any:  # type: ignore[override]
        if not self._network.is_inside:  # Megatron's logs, to which this rank's shards have all added
            return self.real.allreduce(tensors, options)
        (mine,) = tensors
        return _reduce(self._exchange("all_reduce", mine, [mine] * self.size()), mine, options)

    def broadcast(self, tensors: Any, options: Any) -> Done:  # type: ignore[override]
        (mine,) = tensors
        parts = [mine if rank == options.rootRank else mine.new_empty(0) for rank in range(self.size())]
        return _fill(parts, self._exchange("broadcast", parts[self.rank()], parts))

    def all_gather_single(self, output: Tensor, input: Tensor, options: Any) -> Done:  # type: ignore[override]
        return _fill([output], [torch.stack(self._exchange("all_gather", input, [input] * self.size()))])

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, options: Any) -> Done:  # type: ignore[override]
        for output, input in zip(outputs, inputs, strict=True):
            self.all_gather_single(output, input, options)
        return Done(outputs)

    def _start_coalescing(self, device: torch.device) -> None:
        """Each collective is complete when it returns."""

    def _end_coalescing(self, device: torch.device) -> Done:
        return Done([])

    def allgather(self, outputs: Any, inputs: Any, options: Any) -> Done:  # type: ignore[override]
        return _fill(outputs[0], self._exchange("all_gather", inputs[0], outputs[0]))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, options: Any) -> Done:  # type: ignore[override]
        return self.reduce_scatter([output], [list(input.data.reshape(self.size(), output.numel()))], options)

    def reduce_scatter(self, outputs: Any, inputs: Any, options: Any) -> Done:  # type: ignore[override]
        return _reduce(
            self._exchange("reduce_scatter", inputs[0], outputs * self.size()), outputs[0], options
        )

    def all_to_all_single(  # type: ignore[override]
        self, output: Tensor, input: Tensor, received: Sequence[int], sent: Sequence[int], options: Any
    ) -> Done:
        def parts(tensor: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
            return tensor.data.split(list(lengths) or [len(tensor) // self.size()] * self.size())

        return self.alltoall(parts(output, received), parts(input, sent), options)

    def alltoall(self, outputs: Any, inputs: Any, options: Any) -> Done:  # type: ignore[override]
        return _fill(outputs, self._exchange("all_to_all", inputs, outputs))

    def send(self, tensors: list[Tensor], dstRank: int, tag: int = 0) -> Done:
        return self._network.send(self._members[dstRank], tensors[0])

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int = 0) -> Done:
        return self._network.receive(self._members[srcRank], tensors[0])

    def _get_backend(self, device: torch.device) -> Any:
        """`batch_isend_irecv` asks. Messages leave together anyway, when the thread first waits for one."""
        return types.SimpleNamespace(supports_coalescing=False)

    _allgather_base = all_gather_single  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]


def real_group(group: Any) -> Any:
    """The group over which `group`'s data travels."""
    return group.real if isinstance(group, ShardGroup) else group


def _fill(outputs: Sequence[Tensor], values: Sequence[Tensor]) -> Done:
    for output, value in zip(outputs, values, strict=True):
        output.data.copy_(value.view(output.shape))
    return Done(list(outputs))


def _reduce(operands: Sequence[Tensor], out: Tensor, options: Any) -> Done:
    kind, rows = c10d.reduction_name(options.reduceOp), torch.stack([each.view(-1) for each in operands])
    if kind in ("SUM", "AVG") and rows.is_floating_point():
        total = rows.new_empty(rows.shape[1])
        ordered_sum(rows, total, average=kind == "AVG")
    elif kind in _EXACT:
        total = _EXACT[kind](rows)
    else:
        raise DeterminismError(
            f"ReduceOp.{kind} cannot run below the reference layout's sizes. Run at those."
        )
    return _fill([out], [total])


_EXACT = {
    name: functools.partial(f, dim=0)
    for name, f in (("SUM", torch.sum), ("MAX", torch.amax), ("MIN", torch.amin))
}
