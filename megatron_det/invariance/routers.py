"""MoE routers' statistics over the global batch, as the reference layout's ranks would have had them."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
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

    def __init__(
        self, layers: Sequence[Sequence[Any]], positions: Sequence[int], length: int, group: Any
    ) -> None:
        """`layers` has each layer's routers on this rank, and `group` is that of the DP and CP ranks."""
        self._layers, self._positions, self._length, self._group = layers, positions, length, group

    def collect(self, run_the_batch: Callable[[], object], patches: Patches) -> None:
        """Make the first pass. Until `patches` are undone, the routers then use the totals."""
        seen: dict[Any, list[Tensor]] = collections.defaultdict(list)

        def keep(router: Any, per_expert: Tensor, tokens: Any) -> tuple[Tensor, Any]:
            seen[router].append(torch.cat([per_expert, torch.as_tensor(tokens).to(per_expert).view(1)]))
            return per_expert, tokens

        with Patches() as first_pass:
            module_calls.unwatched(first_pass)
            routers.replace_global_counts(
                {each: functools.partial(keep, each) for layer in self._layers for each in layer}, first_pass
            )
            run_the_batch()
        totals: dict[Any, routers.Counts] = {}
        for layer in ([each for each in layer if seen[each]] for layer in self._layers):
            if layer:
                rows, table = self._table(layer, seen)
                totals |= {each: self._totals(each, rows, table) for each in layer}
        routers.replace_global_counts(totals, patches)

    def _table(self, layer: Sequence[Any], seen: Mapping[Any, list[Tensor]]) -> tuple[list[int], Tensor]:
        """The row of each of a router's calls, and the rows' totals. A count covers the TP and CP ranks already."""
        first = seen[layer[0]]
        calls = len(first) // len(self._positions)  # MTP may use one layer several times in a microbatch
        rows = [position * calls + call for position in self._positions for call in range(calls)]
        table = first[0].new_zeros(self._length * calls, len(first[0]))
        for router in layer:
            if router.tp_cp_group.rank() == layer[0].tp_group.rank():
                for row, counts in zip(rows, seen[router], strict=True):
                    table[row] += counts
        dist.all_reduce(table, group=self._group)
        return rows, table

    def _totals(self, router: Any, rows: Sequence[int], table: Tensor) -> routers.Counts:
        earlier = [torch.zeros_like(router.global_tokens_per_expert)]
        for counts in table:
            earlier.append(earlier[-1].clone().add_(counts[:-1]))  # rounded as the router would
        waiting, all_tokens = iter(rows), table[:, -1].tolist()

        def totals(_: Tensor, tokens: Any) -> tuple[Tensor, Any]:
            row = next(waiting)
            routers.set_running_total(router, earlier[row], row)
            return table[row, :-1], table[row, -1] if isinstance(tokens, Tensor) else all_tokens[row]

        return totals
