"""Accumulating and reducing gradients as integers, inside Megatron's DDP."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.compat.megatron import ddp
from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismError, DeterminismWarning
from megatron_det.numerics import fixed_point

# Below this many bits between the grid and the largest gradient, typical ones keep fewer than float32's.
_ENOUGH_BITS = 32
_SUGGESTED_BITS = 46


class Gradients:
    """Each microbatch's gradients go onto the grid, and `main_grad` is written once, from the exact sum."""

    def __init__(self, model: Sequence[Any], groups: Any, exponent: int, patches: Patches) -> None:
        self._groups, self._exponent = groups, exponent
        self._microbatches, self._warned = 1, False
        self._buckets = [bucket for chunk in model for bucket in ddp.reduce_integers(chunk, patches)]
        self._totals = {param: total for bucket in self._buckets for param, total in bucket.totals.items()}
        self._peak = torch.zeros((), dtype=torch.int32, device=self._buckets[0].integers.device)
        for chunk in model:
            ddp.hook_gradients(chunk, self._add, patches)
        # Megatron finishes the chunks in order, and then reads `main_grad`.
        finish = functools.partial(self._finish, model[-1].finish_grad_sync)
        patches.set(model[-1], "finish_grad_sync", finish)

    def begin(self, microbatches: int) -> None:
        """Start on a global batch of this many microbatches."""
        self._microbatches = microbatches
        self._peak.zero_()
        for bucket in self._buckets:
            bucket.integers.zero_()

    def _add(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        fixed_point.accumulate(self._totals[parameter], gradient, self._exponent, self._peak)

    @torch.no_grad()
    def _finish(self, wait_for_the_sums: Any, *args: Any, **kwargs: Any) -> None:
        wait_for_the_sums(*args, **kwargs)
        tied = [parameter for parameter in self._totals if getattr(parameter, "shared_embedding", False)]
        for parameter in tied:
            dist.all_reduce(self._totals[parameter], group=self._groups.embd)
            if getattr(parameter, "shared", False):
                # Megatron adds the two stages' gradients again, in floating point. Leave it nothing to round.
                self._totals[parameter].zero_()

        stray = fixed_point.largest([bucket.floats for bucket in self._buckets])
        found = torch.stack([self._peak, stray])
        for group in (self._groups.dp_cp, self._groups.mp):
            dist.all_reduce(found, op=dist.ReduceOp.MAX, group=group)
        peak, stray = found.view(torch.float32).tolist()
        if stray != 0:
            raise DeterminismError(
                "Something wrote to main_grad outside a parameter's backward hook, or it was not zeroed before "
                "the step, so its sum would depend on the layout. Call zero_grad_buffer() before each step, and "
                "have a fused kernel set grad_added_to_main_grad on its parameter."
            )
        if math.isfinite(peak):
            self._check_grid(peak)
        for bucket in self._buckets:
            if math.isfinite(peak):
                fixed_point.to_float(bucket.floats, bucket.integers, self._exponent)
            else:
                # Integers cannot carry it. Megatron's own checks, and the gradient norm, take it from here.
                bucket.floats.fill_(peak)
            bucket.check()

    def _check_grid(self, peak: float) -> None:
        if peak == 0:
            return
        # No sum is above this, whatever the signs. A tied embedding has two terms in each microbatch.
        magnitude = math.frexp(2 * self._microbatches * peak)[1]
        bits, fix = magnitude + self._exponent, f"--gradient-grid {_SUGGESTED_BITS - magnitude}"
        if bits > 62:
            raise DeterminismError(
                f"A microbatch's gradient reached {peak:.3g}, and {self._microbatches} of those could overflow the "
                f"grid of 2**-{self._exponent}. No weight was updated. Resume with a coarser grid: {fix}."
            )
        if bits < _ENOUGH_BITS and not self._warned:
            self._warned = True
            if self._groups.dp_cp.rank() == self._groups.mp.rank() == 0:
                warnings.warn(
                    f"The largest gradient of a microbatch is {peak:.3g}, so the grid of 2**-{self._exponent} is "
                    f"coarser than float32 for most. Use a finer one: {fix}.",
                    DeterminismWarning,
                    stacklevel=2,
                )
