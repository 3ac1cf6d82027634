"""Running one rank's share of a global batch through Megatron's schedule: in one call, or in several."""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from megatron_det.compat.megatron import cuda_graphs
from megatron_det.compat.patches import Patches
from megatron_det.invariance import experts
from megatron_det.invariance.gradients import Gradients
from megatron_det.invariance.hooks import language_models, routers, schedules
from megatron_det.invariance.lockstep import Lockstep
from megatron_det.invariance.logs import Logs
from megatron_det.invariance.reference import ReferenceLayout
from megatron_det.invariance.routers import GlobalLoss

Seeding = Callable[[], contextlib.AbstractContextManager[Callable[..., Any]]]
"""Around one pass over the rank's microbatches. It yields the forward step."""


class Passes:
    """At the reference layout this is one call of the schedule, as in Megatron."""

    def __init__(
        self,
        model: Sequence[Any],
        groups: Any,
        reference: ReferenceLayout,
        microbatches: int,
        exponent: int,
        patches: Patches,
        lockstep: Lockstep | None = None,
    ) -> None:
        self._model, self.config = model, schedules.config_of(model)
        self._divisor = microbatches * (reference.cp or groups.cp.size())
        if lockstep:
            share = lockstep.share(microbatches, reference.dp or microbatches)
        else:
            share = reference.share(groups.dp.rank(), groups.dp.size(), microbatches)
        self.gradients = Gradients(
            model, groups, reference, share, microbatches, exponent, patches, in_lockstep=bool(lockstep)
        )
        self._calls = [sum(map(len, share))]
        if reference.dp and groups.pp.size() > 1 and _is_tied(model):
            multiple = self.config.microbatch_group_size_per_vp_stage or groups.pp.size()
            self._calls = split_calls([len(each) for each in share], multiple)

        if reference.ep is None:
            experts.align(model, patches)
            if groups.ep.size() > 1:
                experts.attach(model, self.gradients.move, patches)
        self._logs = Logs(model, groups, reference, microbatches, patches)
        found = routers.find(model)
        for router in found:
            routers.count_in_integers(router, patches)
        self._global_loss = None
        is_megatrons = reference.dp == groups.dp.size() and not microbatches % groups.dp.size()
        if "global_aux_loss" in self.config.moe_router_load_balancing_type and (lockstep or not is_megatrons):
            positions = [position for each in share for position in range(len(each))]
            length = math.ceil(microbatches / (reference.dp or microbatches))
            self._global_loss = GlobalLoss(routers.with_global_loss(model), positions, length, groups.dp_cp)

    def run(
        self, schedule: Callable[..., Any], seeding: Seeding, shift: int, arguments: dict[str, Any]
    ) -> Any:
        """Returns the reports of this rank's microbatches. `shift` is as in `Gradients.begin`."""
        reports, tokens = [], list[Any]()
        with Patches() as patches:
            if self._global_loss:
                first, arguments["data_iterator"] = _twice(arguments["data_iterator"])
                self._global_loss.collect(
                    lambda: self._discarded_pass(schedule, seeding, {**arguments, "data_iterator": first}),
                    patches,
                )
            self.gradients.begin(shift)
            schedules.hook(self._divisor, self.gradients.backward, patches)
            if cuda_graphs.are_on(self.config):
                schedules.after_each_pass(self._logs.take_what_graphs_added, patches)
            with seeding() as forward_step, self._logs.step():
                arguments["forward_step_func"] = forward_step
                for count in self._calls[:-1]:
                    with schedules.without_reduction(self._model, tokens):
                        reports += schedule(**{**arguments, "num_microbatches": count})
                    self.gradients.between_schedules()
                schedules.count_earlier_tokens(self._model, tokens, patches)
                return reports + schedule(**{**arguments, "num_microbatches": self._calls[-1]})

    def _discarded_pass(
        self, schedule: Callable[..., Any], seeding: Seeding, arguments: dict[str, Any]
    ) -> None:
        """Backward too, since that is where a layer that is recomputed counts its tokens."""
        with seeding() as forward_step, schedules.without_reduction(self._model, []):
            schedule(**{**arguments, "forward_step_func": forward_step})
        routers.forget(self._model)
        for chunk in self._model:
            chunk.zero_grad_buffer()


def split_calls(lengths: Sequence[int], multiple: int) -> list[int]:
    """The microbatches of each call of the schedule, for virtual ranks of these `lengths`.

    Two stages keep each virtual rank's gradient of a tied embedding until the call ends, so calls are as short
    as they can be: whole virtual ranks, and a `multiple` of microbatches, which interleaving needs.
    """
    calls, left = [0], sum(lengths)
    for length in lengths:
        if calls[-1] and not calls[-1] % multiple and left >= multiple:
            calls.append(0)
        calls[-1] += length
        left -= length
    return calls


def _is_tied(model: Sequence[Any]) -> bool:
    """Whether the first and last stages share a weight. The stages between them know that too."""
    root = language_models.roots_of(model[0])[0]
    return bool(root.share_embeddings_and_output_weights or root.config.mtp_num_layers)


def _twice(batches: Any) -> tuple[Any, Any]:
    """Two of the schedule's `data_iterator`. A forward step may change what it takes from the first."""
    if isinstance(batches, list):
        first, second = zip(*map(_twice, batches), strict=True)
        return list(first), list(second)
    if batches is None:
        return None, None
    # Megatron's wrapper for reruns has __next__ alone.
    one, other = itertools.tee(map(next, itertools.repeat(batches)))
    return map(copy.deepcopy, one), other
