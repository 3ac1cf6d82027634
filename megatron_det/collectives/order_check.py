"""Checking the summation order on real hardware."""

import dataclasses

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_det.collectives import functional
from megatron_det.collectives.group import is_fixed_order
from megatron_det.numerics.ordered_sum import revealing_data, same_bits
from megatron_det.text import name_ranks

# The data repeats with a prime period, so that no rank builds every rank's whole message, and a shard that
# lands in the wrong place still shows.
_PERIOD = 1021
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclasses.dataclass(frozen=True)
class OrderCheck:
    """The same on every rank. With fewer than three ranks, any order passes."""

    ranks: int
    cases: int
    failures: tuple[str, ...]

    @property
    def holds(self) -> bool:
        return not self.failures

    def __str__(self) -> str:
        if self.failures:
            return f"{len(self.failures)} of {self.cases} sums have other bits: {self.failures[0]}"
        caveat = "" if self.ranks > 2 else " (only three or more ranks can reveal an order)"
        return f"{self.cases} sums over {self.ranks} rank(s) have the specified bits{caveat}"


def check_order(group: dist.ProcessGroup | None = None, device: torch.device | str = "cpu") -> OrderCheck:
    """Compare sums over `group` with a reference computed on the host. Every rank of the group calls it.

    It takes seconds, and covers each algorithm, several chunks, and asynchronous calls. A fixed-order group
    is called as any program would call it, and another through our `all_reduce` and `reduce_scatter`.
    """
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    wrong: dict[str, bool] = {}
    for dtype in _DTYPES:
        operands = revealing_data((size, _PERIOD), dtype, seed=size)
        for op, count in (("SUM", 5), ("AVG", 700_001), *[("SUM", 9_000_001)] * (dtype == torch.float32)):
            share = -(-count // size)
            mine, expected = (
                row.to(device).repeat(-(-share * size // _PERIOD))[: share * size]
                for row in (operands[rank], _reference(operands, op == "AVG"))
            )
            reduction, whole, part = getattr(dist.ReduceOp, op), mine[:count].clone(), mine.new_empty(share)
            if is_fixed_order(group):
                work = dist.all_reduce(whole, reduction, group, async_op=True)
                functional.reduce_scatter(part, mine, reduction, group)
                work.wait()
            else:
                functional.all_reduce(whole, reduction, group)
                functional.reduce_scatter(part, mine, reduction, group)
            case = f"{op} of {count} {str(dtype).removeprefix('torch.')}"
            wrong[f"all-reduce {case}"] = not same_bits(whole, expected[:count]).all()
            wrong[f"reduce-scatter {case}"] = not same_bits(part, expected.view(size, share)[rank]).all()
    flags = torch.tensor(list(wrong.values()), dtype=torch.uint8, device=device)
    gathered = [torch.empty_like(flags) for _ in range(size)]
    dist.all_gather(gathered, flags, group)
    ranks = dist.get_process_group_ranks(group)
    failures = tuple(
        f"{case} is wrong on {name_ranks(r for r, flag in zip(ranks, column, strict=True) if flag)}"
        for case, column in zip(wrong, torch.stack(gathered).T.tolist(), strict=True)
        if any(column)
    )
    return OrderCheck(size, len(wrong), failures)


def _reference(operands: Tensor, average: bool) -> Tensor:
    """The order from the top down, in numpy, so that it shares nothing with `ordered_sum`."""

    def tree(rows: np.ndarray) -> np.ndarray:
        if len(rows) == 1:
            return rows[0]
        left = 1 << (len(rows) - 1).bit_length() - 1
        return tree(rows[:left]) + tree(rows[left:])

    total = tree(operands.float().numpy())
    return torch.from_numpy(total / np.float32(len(operands)) if average else total).to(operands.dtype)
