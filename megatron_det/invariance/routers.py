"""MoE routers' statistics over the global batch, as the reference layout's ranks would have had them."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_det.compat.patches import Patches
from megatron_det.compat.torch import module_calls
from megatron_det.invariance.hooks import routers


class GlobalLoss:
    """The global auxiliary loss needs the counts of all virtual ranks' j-th microbatches before any backward pass.

    A rank that plays several has not routed those yet. No count depends on that loss, so a first pass over the
    batch collects them. `positions` has the j of each of this rank's microbatches, and `length` is the most.
    """

    def __init__(self, found: Sequence[Any], positions: Sequence[int], length: int, group: Any) -> None:
        self._routers, self._positions, self._length, self._group = found, positions, length, group

    def collect(self, run_the_batch: Callable[[], object], patches: Patches) -> None:
        """Make the first pass. Until `patches` are undone, the routers then use the totals."""
        seen: dict[Any, list[Tensor]] = collections.defaultdict(list)

        def keep(router: Any, per_expert: Tensor, tokens: Any) -> tuple[Tensor, Any]:
            seen[router].append(torch.cat([per_expert, torch.as_tensor(tokens).to(per_expert).view(1)]))
            return per_expert, tokens

        with Patches() as first_pass:
            module_calls.unwatched(first_pass)
            routers.replace_global_counts(
                {each: functools.partial(keep, each) for each in self._routers}, first_pass
            )
            run_the_batch()
        routers.replace_global_counts(
            {each: self._totals(each, seen[each]) for each in self._routers if seen[each]}, patches
        )

    def _totals(self, router: Any, seen: list[Tensor]) -> routers.Counts:
        calls = len(seen) // len(self._positions)  # MTP may use one layer several times in a microbatch
        rows = [position * calls + call for position in self._positions for call in range(calls)]
        table = seen[0].new_zeros(self._length * calls, len(seen[0]))
        for row, counts in zip(rows, seen, strict=True):
            table[row] += counts
        dist.all_reduce(table, group=self._group)
        earlier = [torch.zeros_like(router.global_tokens_per_expert)]
        for counts in table:
            earlier.append(earlier[-1].clone().add_(counts[:-1]))  # rounded as the router would
        waiting, all_tokens = iter(rows), table[:, -1].tolist()

        def totals(_: Tensor, tokens: Any) -> tuple[Tensor, Any]:
            row = next(waiting)
            routers.set_running_total(router, earlier[row], row)
            return table[row, :-1], table[row, -1] if isinstance(tokens, Tensor) else all_tokens[row]

        return totals
