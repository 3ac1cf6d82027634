"""Each virtual rank accumulates its gradients as Megatron does, and the virtual ranks are added on the grid."""

import collections
import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from megatron_det.collectives import is_fixed_order, sums
from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismError, DeterminismWarning
from megatron_det.invariance import grid, twins
from megatron_det.invariance.embeddings import TiedEmbedding
from megatron_det.invariance.hooks import ddp
from megatron_det.invariance.reference import ReferenceLayout
from megatron_det.model_state import parameters
from megatron_det.numerics import fixed_point


class Gradients:
    """Works inside Megatron's DDP, in one of two ways that give the same bits.

    Where each rank is one virtual rank, DDP sends its floats, and the receiver rounds them as it adds. Otherwise
    `main_grad` moves to an int64 buffer after each virtual rank, and DDP reduces that.
    """

    def __init__(
        self,
        model: Sequence[Any],
        groups: Any,
        reference: ReferenceLayout,
        share: Sequence[range],
        microbatches: int,
        exponent: int,
        patches: Patches,
        *,
        in_lockstep: bool = False,
    ) -> None:
        self._groups, self._exponent, self._shift, self._warned = groups, exponent, 0, False
        self._ends = set(itertools.accumulate(map(len, share[:-1])))
        self._count = sum(map(len, share))
        # With `ep` left out, the experts' gradients go onto the grid after each microbatch.
        by_microbatch = reference.dp is not None and reference.ep is None
        self._experts = {chunk: _experts(chunk) if by_microbatch else [] for chunk in model}
        has_experts = by_microbatch and bool(model[0].config.num_moe_experts)
        cp = reference.cp or groups.cp.size()
        self._terms = (microbatches if has_experts else reference.dp or microbatches) * cp
        self._as_integers = in_lockstep or (
            reference.dp != groups.dp.size() or has_experts or ddp.reduces_in_two_stages(model[0])
        )
        if not is_fixed_order(model[0].intra_dp_cp_group):
            raise DeterminismError("Layout invariance needs DDP on the fixed-order groups that it was given.")

        # A rank's shards add their copies of a norm's gradient, so it needs each, and not just its optimizer's part.
        self._options = {"force_all_reduce": True} if (reference.tp or 0) > groups.tp.size() else {}
        for chunk in model:
            if chunk.config.gradient_accumulation_fusion:
                ddp.align_gradients(chunk)
        self._bucket_groups = {chunk: ddp.bucket_groups(chunk) for chunk in model}
        self._buckets = {
            group: ddp.take_buckets(group, patches, as_integers=self._as_integers)
            for found in self._bucket_groups.values()
            for group in found
        }
        self._all = [bucket for buckets in self._buckets.values() for bucket in buckets]
        self._totals = {param: total for bucket in self._all for param, total in bucket.totals.items()}
        self._peak = torch.zeros((), dtype=torch.int32, device=self._all[0].floats.device)
        self._tied = TiedEmbedding.find(model, groups, patches, apart=reference.dp is None)
        self._writes: dict[Any, list[int] | None] = dict.fromkeys(model)
        self._reset()

        for group in self._buckets:
            ddp.around(group, "start_grad_sync", functools.partial(self._start, group), patches)
            patches.set(group, "complete_gradients", functools.partial(self._complete, group))
        for chunk in model:
            ddp.around(chunk, "zero_grad_buffer", functools.partial(self._zero, chunk), patches)
        # Megatron finishes the chunks in order, and then reads `main_grad`.
        ddp.around(model[0], "finish_grad_sync", self._release_the_embedding, patches)
        ddp.around(model[-1], "finish_grad_sync", self._finish, patches)

    def _reset(self) -> None:
        self._grid = sums.Grid(self._exponent - self._shift, [self._peak.zero_()])
        self._passes: collections.Counter[Any] = collections.Counter()
        self._completed: set[Any] = set()
        self._stray = False
        # The embedding's bucket waits for the second term, and these are its calls to `start_grad_sync`.
        self._held = {tied.chunk.param_to_bucket_group[tied.weight] for tied in self._tied}
        self._held_calls: dict[Any, Callable[..., Any]] = {}

    def buffers(self) -> Iterator[torch.Tensor]:
        """What it keeps beside DDP's buffers."""
        yield from (bucket.integers for bucket in self._all if bucket.integers is not None)
        for chunk in self._writes:
            yield from itertools.chain(*map(twins.other_gradients, chunk.parameters()))
        for tied in self._tied:
            yield from tied.gradients()

    def begin(self, shift: int) -> None:
        """Start on a global batch whose gradients come about 2**shift times too large, and are scaled later."""
        self._shift = shift
        self._reset()
        for tied in self._tied:
            tied.begin()
        for other in itertools.chain(*map(twins.other_gradients, self._totals)):
            other.zero_()
        for bucket in self._all:
            if bucket.integers is not None:
                bucket.integers.zero_()
        for chunk, writes in self._writes.items():
            if writes != ddp.writes(chunk) and not ddp.gathers_in_gradients(
                chunk
            ):  # It was not zero_grad_buffer() that came last.
                floats = [b.floats for group in self._bucket_groups[chunk] for b in self._buckets[group]]
                self._stray |= bool(floats and fixed_point.largest(floats))
                self._writes[chunk] = ddp.writes(chunk)

    @contextlib.contextmanager
    def backward(self, chunk: Any) -> Iterator[None]:
        """Around each microbatch's backward pass."""
        if self._passes[chunk] or not ddp.gathers_in_gradients(chunk):
            self._stray |= self._writes[chunk] != ddp.writes(chunk)
        yield
        self._passes[chunk] += 1
        if self._passes[chunk] in self._ends:
            for tied in self._tied:
                if tied.chunk is chunk:
                    tied.end_virtual_rank(self._add)
            for group in self._bucket_groups[chunk]:
                self._move(group)
        elif self._passes[chunk] < self._count:
            self.move(self._experts[chunk])
            self._move_the_twins(self._experts[chunk])
        self._writes[chunk] = ddp.writes(chunk)

    def move(self, parameters: Iterable[Any]) -> None:
        """Put what these have accumulated onto the grid."""
        for parameter in parameters:
            if parameter.requires_grad:
                fixed_point.move(
                    self._totals[parameter], parameter.main_grad, self._grid.exponent, self._peak
                )

    def _move_the_twins(self, parameters: Iterable[Any]) -> None:
        for parameter in parameters:
            for other in twins.other_gradients(parameter):
                fixed_point.move(self._totals[parameter], other, self._grid.exponent, self._peak)

    def between_schedules(self) -> None:
        for tied in self._tied:
            tied.exchange(self._add)

    def _zero(self, chunk: Any, zero: Callable[[], Any]) -> None:
        zero()
        self._writes[chunk] = ddp.writes(chunk)

    def _add(self, parameter: Any, gradient: torch.Tensor) -> None:
        fixed_point.accumulate(self._totals[parameter], gradient, self._grid.exponent, self._peak)

    def _move(self, group: Any) -> None:
        for bucket in self._buckets[group]:
            if bucket.integers is not None:
                fixed_point.move(bucket.integers, bucket.floats, self._grid.exponent, self._peak)
                self._move_the_twins(bucket.totals)

    def _complete(self, group: Any) -> None:
        """Add the last virtual rank, once. DDP may ask to start a reduction that is under way."""
        if group not in self._held and group not in self._completed:
            self._completed.add(group)
            self._move(group)

    def _start(self, group: Any, start: Callable[..., Any]) -> None:
        if group in self._held:
            self._held_calls[group] = start
            return
        self._complete(group)
        with sums.on_grid(self._grid):
            start(**self._options)

    def _release_the_embedding(self, finish: Callable[[], Any]) -> None:
        if self._held:
            self._held = set()
            for tied in self._tied:
                tied.end_step(self._add, self._totals.get(tied.weight))
            for group, start in self._held_calls.items():
                self._start(group, start)
        finish()

    @torch.no_grad()
    def _finish(self, wait_for_the_sums: Callable[[], Any]) -> None:
        wait_for_the_sums()
        self._writes = dict.fromkeys(self._writes)
        peaks = torch.stack([peak.to(self._peak.device) for peak in self._grid.peaks])
        stray = self._stray or any(self._passes[chunk] != self._count for chunk in self._writes)
        found = torch.stack([peaks.amax(), torch.full_like(self._peak, stray)])
        for group in (self._groups.dp_cp, self._groups.mp):
            dist.all_reduce(found, op=dist.ReduceOp.MAX, group=group)
        bits, stray = found.tolist()
        peak = float(np.int32(bits).view(np.float32))
        if stray:
            raise DeterminismError(
                "Something wrote to main_grad outside the schedule's backward passes, or it was not zeroed before "
                "the step, so its sum would depend on the layout. Call zero_grad_buffer() before each step, and "
                "compute every gradient in its microbatch's backward pass."
            )
        if finite := math.isfinite(peak):
            self._warn_once(grid.judge(peak, self._terms, self._exponent, self._shift))
        for bucket in self._all:
            if not finite:
                # Integers cannot carry it. Megatron's own checks, and the gradient norm, take it from here.
                bucket.floats.fill_(peak)
            elif bucket.integers is not None:
                fixed_point.to_float(bucket.floats, bucket.integers, self._grid.exponent)
            bucket.check(finite)

    def _warn_once(self, warning: str | None) -> None:
        if warning and not self._warned:
            self._warned = True
            if self._groups.dp_cp.rank() == self._groups.mp.rank() == 0:
                warnings.warn(warning, DeterminismWarning, stacklevel=3)


def _experts(chunk: Any) -> list[Any]:
    found = parameters.global_parameters([chunk])
    return [each.parameter for each in found if each.is_expert]
