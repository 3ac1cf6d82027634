"""A tied embedding's gradient, whether its two terms are computed on one pipeline stage or on two."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismError
from megatron_det.invariance import twins
from megatron_det.invariance.hooks import ddp, language_models

Add = Callable[[Any, torch.Tensor], None]
"""Puts one term of a weight's gradient onto the grid."""


class TiedEmbedding:
    """The first term comes from the lookup of the input, and the second from the output layer and MTP.

    A virtual rank accumulates each by itself, as two stages do. With `apart` each then goes onto the grid.
    Otherwise they are added first, so that the data-parallel reduction carries one gradient.
    """

    def __init__(
        self, chunk: Any, roots: Sequence[Any], weight: Any, group: Any, patches: Patches, *, apart: bool
    ) -> None:
        """`roots` are the models that run with this weight."""
        self.chunk, self.weight, self._group, self._apart = chunk, weight, group, apart
        self._waiting: list[torch.Tensor] = []
        self._firsts, self._seconds = [weight.main_grad, *twins.other_gradients(weight)], []
        if roots[0].pre_process and roots[0].post_process:
            running = roots[: len(self._firsts)]
            self._seconds = [language_models.split_tied_weight(root, weight, patches) for root in running]
        language_models.keep_every_term(roots[0], weight, patches)

    @classmethod
    def find(
        cls, model: Sequence[Any], groups: Any, patches: Patches, *, apart: bool
    ) -> list["TiedEmbedding"]:
        """One for each tensor-parallel shard, or none."""
        roots = [(chunk, root) for chunk in model for root in language_models.roots_of(chunk)]
        alone = [getattr(root, "mtp_process", False) and not root.post_process for _, root in roots]
        if any(alone):
            raise DeterminismError(
                "Layout invariance needs MTP on the stage of the loss, since a stage of its own adds the gradients "
                "in another order. Put `m` and `L` in one stage of --pipeline-model-parallel-layout."
            )
        ddp.replace_in_finalize(model, "_allreduce_word_embedding_grads", lambda *_, **__: None, patches)
        users: dict[Any, tuple[Any, list[Any]]] = {}
        for chunk, root in roots:
            if (weight := language_models.tied_weight(root)) is not None:
                users.setdefault(weight, (chunk, []))[1].append(root)
        return [
            cls(chunk, its, weight, groups.embd, patches, apart=apart)
            for weight, (chunk, its) in users.items()
        ]

    def gradients(self) -> list[torch.Tensor]:
        return self._firsts + self._seconds

    def begin(self) -> None:
        self._waiting.clear()
        for second in self._seconds:
            second.zero_()

    def end_virtual_rank(self, add: Add) -> None:
        """What this leaves in `main_grad` goes onto the grid with the rest of the bucket."""
        if self._seconds:
            for first, second in zip(self._firsts, self._seconds, strict=True):
                add(self.weight, second) if self._apart else first.add_(second)
                second.zero_()
        elif not self._apart:  # Waiting here for the other stage would stall the schedule for good.
            for first in self._firsts:
                self._waiting.append(first.clone())
                first.zero_()

    def exchange(self, add: Add) -> None:
        """Between two schedules, on both stages."""
        while self._waiting:
            dist.all_reduce(gradient := self._waiting.pop(), group=self._group)
            add(self.weight, gradient)

    def end_step(self, add: Add, total: torch.Tensor | None) -> None:
        """For the last virtual rank, before the reduction. `total` is the weight's integers, if there are any."""
        if self._seconds:
            self.end_virtual_rank(add)
        elif self._apart:
            for first in self._firsts:
                add(self.weight, first)
                first.zero_()
            dist.all_reduce(total, group=self._group)
        else:
            self.exchange(add)
            for first in self._firsts:
                dist.all_reduce(first, group=self._group)
