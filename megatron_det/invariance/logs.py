"""The auxiliary losses and the largest attention logit that Megatron logs, the same on any layout.

Megatron adds a loss up in float32 on each rank, and then over the ranks. Here each term is split into two parts
whose sums in float64 are exact, so that their order does not matter.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_det.compat.megatron import cuda_graphs, trackers
from megatron_det.compat.patches import Patches
from megatron_det.invariance.reference import ReferenceLayout

_COARSE, _FINE = 2.0**10, 2.0**40
_MEANS_OVER_RANKS = ("z_loss", "mtp values", "mtp loss_values", "mtp ce_loss_values")


class Logs:
    """A trainer that logs less often than every step gets the mean over the steps since it last did."""

    def __init__(
        self,
        model: Sequence[Any],
        groups: Any,
        reference: ReferenceLayout,
        microbatches: int,
        patches: Patches,
    ) -> None:
        self._groups, self._microbatches = groups, microbatches
        self._tp, self._dp = reference.tp or groups.tp.size(), reference.dp or microbatches
        self._cp = reference.cp or groups.cp.size()
        self._terms: dict[str, list[Tensor]] | None = None
        self._sums: dict[str, Tensor] = {}
        self._steps, self._logged_at = 0, collections.Counter[str]()
        self._attention = trackers.largest_logits(model)
        of_routers = functools.partial(self._fill, (groups.mp, groups.dp_cp))
        of_mtp = functools.partial(self._fill, (groups.tp, groups.dp_cp))  # other stages have no tracker
        trackers.take_over(self._take, of_routers, of_mtp, patches)
        trackers.replace_largest_logit(self._largest_logit, patches)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Around the passes that count. What others have left in the trackers is dropped."""
        found: dict[str, list[Tensor]] = collections.defaultdict(list)
        trackers.clear()
        with Patches() as patches:
            patches.set(self, "_terms", found)
            yield
        self._steps += 1
        for name, terms in found.items():
            values = torch.stack(terms).double()
            coarse = (values * _COARSE).round() / _COARSE
            fine = ((values - coarse) * _FINE).round().nan_to_num() / _FINE
            self._sums[name] = self._sums.get(name, 0) + torch.stack([coarse.sum(0), fine.sum(0)])

    def take_what_graphs_added(self) -> None:
        """After each forward or backward pass. A graph adds to the trackers without calling their functions."""
        self._take(trackers.in_use())

    def _take(self, tensors: dict[str, Tensor]) -> None:
        if self._terms is not None and not cuda_graphs.is_capturing():
            for name, tensor in tensors.items():
                self._terms[name].append(tensor.clone())
                tensor.zero_()

    def _fill(self, groups: Sequence[Any], tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            parts = self._sums.pop(name, None)
            if parts is None:
                parts = tensor.new_zeros(2, len(tensor), dtype=torch.float64)
            for group in groups:
                dist.all_reduce(parts, group=group)
            steps, self._logged_at[name] = max(self._steps - self._logged_at[name], 1), self._steps
            tensor.copy_(parts.sum(0) / self._divisor(name, steps))

    def _divisor(self, name: str, steps: int) -> float:
        microbatches = steps * self._microbatches
        if name in _MEANS_OVER_RANKS:
            return microbatches * self._tp * self._cp
        if name.startswith("mtp "):  # a sum or a count, which each tensor-parallel rank has in full
            return self._tp
        # Each rank's load-balancing loss is a share: of its microbatch's, or of all data-parallel ranks'.
        return microbatches / self._dp if name.startswith("global_") else microbatches

    def _largest_logit(self, call: Callable[[], Any], given: dict[str, Any]) -> float:
        """Megatron takes it over the heads and layers of one rank."""
        largest = torch.zeros((), device=next(given["model"][0].parameters()).device)
        for module in self._attention:
            if module.current_max_attn_logits is not None:
                largest = largest.maximum(module.current_max_attn_logits.max().float())
            module.current_max_attn_logits = None
        for group in (self._groups.mp, self._groups.dp_cp):
            dist.all_reduce(largest, op=dist.ReduceOp.MAX, group=group)
        return largest.item()
