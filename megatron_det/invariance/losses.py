"""Reducing the loss function's reports in an order that does not depend on who computed them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.errors import DeterminismError
from megatron_det.numerics.ordered_sum import ordered_sum


def combine(
    reports: list[dict[str, Any]],
    mine: Sequence[int],
    microbatches: int,
    group: Any,
    cp_ranks: Sequence[int] = (0,),
    cp: int = 1,
) -> list[dict[str, Any]]:
    """This rank's reports, one for each of `mine`, in the form that `LayoutInvariance.forward_backward` describes.

    A rank that stands for several of `cp` context-parallel ranks has reports of `cp_ranks` in turn, and adds them
    as the trainer would over their group.
    """
    tables = {}
    for key in reports[0]:
        rows = torch.stack([torch.as_tensor(report[key]).detach().reshape(-1) for report in reports])
        tables[key] = rows.new_zeros(cp, microbatches, rows.shape[1])
        tables[key][list(cp_ranks) * (len(mine) // len(cp_ranks)), list(mine)] = rows
        dist.all_reduce(tables[key], group=group)  # each row has one term
    if all(table.shape[2] == 2 for table in tables.values()):
        totals = {key: _total(table) for key, table in tables.items()}
        return [{key: torch.zeros_like(total) if group.rank() else total for key, total in totals.items()}]
    tables = {key: table[-1] for key, table in tables.items()}  # the last rank logs them
    if any(table.shape[1] == 2 for table in tables.values()):
        raise DeterminismError(
            f"The loss function mixes (sum, tokens) pairs with other reports in {sorted(tables)}, so they "
            "cannot be averaged in one order. Report every value as a pair."
        )
    return [{key: table[row].squeeze() for key, table in tables.items()} for row in range(microbatches)]


def _total(table: torch.Tensor) -> torch.Tensor:
    of_ranks = torch.stack([each.sum(0, dtype=torch.float64).to(table.dtype) for each in table])
    if len(table) == 1 or not table.is_floating_point():
        return of_ranks.sum(0, dtype=table.dtype)
    ordered_sum(of_ranks, total := of_ranks.new_empty(2))
    return total
