"""Reducing the loss function's reports in an order that does not depend on who computed them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.errors import DeterminismError


def combine(
    reports: list[dict[str, Any]], mine: Sequence[int], microbatches: int, group: Any
) -> list[dict[str, Any]]:
    """This rank's reports, one for each of `mine`, in the form that `LayoutInvariance.forward_backward` describes."""
    tables = {}
    for key in reports[0]:
        rows = torch.stack([torch.as_tensor(report[key]).detach().reshape(-1) for report in reports])
        tables[key] = rows.new_zeros(microbatches, rows.shape[1])
        tables[key][list(mine)] = rows
        dist.all_reduce(tables[key], group=group)  # each row has one term
    if all(table.shape[1] == 2 for table in tables.values()):
        totals = {key: table.sum(0, dtype=torch.float64).to(table.dtype) for key, table in tables.items()}
        return [{key: torch.zeros_like(total) if group.rank() else total for key, total in totals.items()}]
    if any(table.shape[1] == 2 for table in tables.values()):
        raise DeterminismError(
            f"The loss function mixes (sum, tokens) pairs with other reports in {sorted(tables)}, so they "
            "cannot be averaged in one order. Report every value as a pair."
        )
    return [{key: table[row].squeeze() for key, table in tables.items()} for row in range(microbatches)]
