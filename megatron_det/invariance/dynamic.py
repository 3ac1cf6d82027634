"""A reference layout for a trainer that splits each batch itself, into as many microbatches as it sees fit."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.compat import stack
from megatron_det.errors import DeterminismError
from megatron_det.invariance.api import LayoutInvariance
from megatron_det.invariance.reference import CURRENT, ReferenceLayout


class DynamicInvariance(LayoutInvariance):
    """The model is built already, so only the data-parallel size can differ from the reference layout's.

    It is attached to one model at a time: the one that the latest training pass ran.
    """

    def __init__(self, groups: Any, *, seed: int, grid: int, reference_layout: str | None) -> None:
        asked = None if reference_layout == CURRENT else ReferenceLayout.parse(reference_layout)
        sizes = {axis: getattr(groups, axis).size() for axis in ("tp", "cp", "ep")}
        sizes["etp"] = groups.expt_tp.size()
        if asked and not asked.dp:
            raise DeterminismError(
                "This trainer splits each batch by its data-parallel ranks, so its bits follow their number. "
                "Pass --reference-layout current, or one with dp=."
            )
        for axis, size in sizes.items() if asked else ():
            if (wanted := getattr(asked, axis, None) or (1 if axis == "ep" else size)) != size:
                raise DeterminismError(
                    f"This trainer builds and loads its model itself, so --reference-layout {asked} needs "
                    f"{axis.upper()}={wanted}, and this launch has {size}. Change the launch."
                )
        self._size = asked.dp if asked and asked.dp else groups.dp.size()
        least = self._size * groups.pp.size()
        super().__init__(
            groups, seed=seed, num_microbatches=least, grid=grid, reference_layout=reference_layout
        )
        self._initialised = True
        self.is_followed = self._size == groups.dp.size()
        """Whether the trainer splits its batches as the reference layout's ranks would."""

    @property
    def ranks(self) -> tuple[list[int], int]:
        """The reference layout's data-parallel ranks that this rank stands for, and how many there are in all."""
        return list(range(self._groups.dp.rank(), self._size, self._groups.dp.size())), self._size

    def places(self, count: int) -> list[int]:
        """In the global batch, of this rank's `count` microbatches."""
        mine = self.ranks[0]
        if not self.is_followed:
            raise DeterminismError(
                f"A replay of --reference-layout {self.reference_layout} must split each batch as {self._size} "
                f"data-parallel ranks would, and this trainer splits it for {self._groups.dp.size()}. Have it ask "
                f"megatron_det.data_parallel_ranks(), or run on {self._size}."
            )
        return [rank + turn * self._size for rank in mine for turn in range(count // len(mine))]

    def is_attached_to(self, optimizer: Any) -> bool:
        return self._optimizer is optimizer

    def fit(self, model: Sequence[Any], optimizer: Any, arguments: dict[str, Any]) -> None:
        """Before a training pass with these arguments. Every rank calls it."""
        count, mine = arguments["num_microbatches"], self.ranks[0]
        each = count // len(mine) if len(self.places(count)) == count else 0
        tokens = (arguments["micro_batch_size"] or 1) * (arguments["seq_length"] or 1)
        found = torch.tensor([each, -each, tokens], device=stack.device())
        dist.all_reduce(found, op=dist.ReduceOp.MAX, group=self._groups.dp)
        most, least, self._tokens = found.abs().tolist()
        if most != least or not least:
            raise DeterminismError(
                f"Under --reference-layout {self.reference_layout}, each of the {self._size} data-parallel ranks must "
                "have as many microbatches in a step, and here they have not. Split for the largest count."
            )
        if not self.is_attached_to(optimizer):
            self.detach()
            self.attach(model, optimizer)
        self.resize(most * self._size, model, optimizer)

    def infer(self, schedule: Callable[..., Any], step: int, arguments: dict[str, Any]) -> Any:
        """A forward-only pass, on any model."""
        mine = self.places(arguments["num_microbatches"])
        if len(mine) < arguments["num_microbatches"]:
            raise DeterminismError(
                f"This rank stands for {len(self.ranks[0])} data-parallel ranks. Give each as many microbatches."
            )
        with self._streams.seeding(step, mine, arguments["forward_step_func"]) as forward_step:
            return schedule(**{**arguments, "forward_step_func": forward_step})

    def _shift(self, arguments: dict[str, Any]) -> int:
        """Each rank may name the sizes of its own microbatches."""
        return super()._shift({"micro_batch_size": 1, "seq_length": self._tokens})
