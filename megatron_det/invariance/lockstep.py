"""The microbatches of several context-parallel or expert-parallel ranks, as one microbatch of Megatron's schedule.

The script's forward step and loss function run once for each, in a thread that has that rank's context-parallel
group. So the script cuts the sequence as it would there. The threads meet where they call the model.
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismError
from megatron_det.invariance.hooks import lockstep as hooks
from megatron_det.invariance.hooks import shard_state
from megatron_det.invariance.hooks.threads import Threads
from megatron_det.invariance.network import Network
from megatron_det.invariance.placement import Placement
from megatron_det.invariance.virtual_groups import VirtualGroups


class Lockstep:
    """A "round" is one microbatch of each of the slots that this rank runs."""

    def __init__(self, groups: Any, placement: Placement, virtual: VirtualGroups) -> None:
        self._real, self._placement, self._slot = groups, placement, groups.dp_cp.rank()
        slots = placement.slots(self._slot)
        self.cp_ranks = [slot % placement.whole.cp for slot in slots]
        self._offsets = [slot // placement.whole.cp for slot in slots]
        self.threads = Threads(len(slots), self._context)
        network = Network(self.threads, groups.tp_dp_cp)
        self._groups = [virtual.of_a_slot(slot, network) for slot in slots]
        self._globals = [shard_state.Globals(each) for each in self._groups]
        self._collections: list[Any] = []

    def share(self, microbatches: int, virtual_ranks: int) -> list[range]:
        """The rounds of each virtual rank that a thread plays, by their first microbatches."""
        placement, width = self._placement, self._placement.whole.ranks_that_share_experts
        if microbatches % width or virtual_ranks < width * placement.teams:
            raise DeterminismError(
                f"A batch of {microbatches} microbatches cannot be run here: the reference layout's ranks share "
                f"their experts in {width}s, and this launch runs {placement.teams} such sets at a time. Use fewer "
                f"ranks, or a multiple of {width * placement.teams} microbatches."
            )
        return placement.share(self._slot, microbatches, virtual_ranks)

    def loaded(self, share: Sequence[range]) -> list[int]:
        """The microbatches that the rank reads. Context-parallel ranks have the same."""
        return [first + each for first in itertools.chain(*share) for each in dict.fromkeys(self._offsets)]

    def computed(self, share: Sequence[range]) -> list[int]:
        """The microbatch of each call of the script's forward step."""
        return [first + each for first in itertools.chain(*share) for each in self._offsets]

    def redistributed(self, batches: Any, count: int, wanted: Sequence[int]) -> Any:
        """From `count` microbatches on each data-parallel rank, in the order of Megatron's sampler, the `wanted`."""
        if isinstance(batches, list):
            return [self.redistributed(each, count, wanted) for each in batches]
        dp = self._real.dp
        if batches is None or dp.size() == self._placement.team == 1:
            return batches
        found: list[Any] = [None] * dp.size()
        dist.all_gather_object(found, hooks.on_the_host([next(batches) for _ in range(count)]), group=dp)
        return iter([hooks.as_they_were(found[each % dp.size()][each // dp.size()]) for each in wanted])

    @contextlib.contextmanager
    def running(self, model: Sequence[Any], schedule: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
        """Yields a schedule whose `num_microbatches` counts rounds, and that returns a report for each thread."""
        whole, launch = self._placement.whole, self._placement.launch

        def in_rounds(**arguments: Any) -> Any:
            for name in ("seq_length", "decoder_seq_length"):  # for the shape of what stages send each other
                if arguments.get(name):
                    arguments[name] = arguments[name] // whole.cp * launch.cp * len(self._offsets)
            step = functools.partial(self._forward_step, arguments["forward_step_func"])
            return schedule(**arguments | {"forward_step_func": step})

        with Patches() as patches:
            patches.set(self, "_collections", [self._real, *hooks.collections_of(model)])
            hooks.calculate_losses_with(self._losses, patches)
            hooks.without_overlap(model, patches)
            yield in_rounds

    @contextlib.contextmanager
    def _context(self, index: int) -> Iterator[None]:
        with Patches() as patches, self._globals[index].in_place():
            for collection, (name, group) in itertools.product(
                self._collections, self._groups[index].items()
            ):
                patches.set(collection, name, group)
            yield

    def _forward_step(
        self, step: Callable[..., Any], batches: Any, chunk: Any, *args: Any
    ) -> tuple[Any, Any]:
        read: dict[int, list[Any]] = {offset: [] for offset in self._offsets}

        def own(offset: int) -> Iterator[Any]:
            for number in itertools.count():
                if number == len(read[offset]):
                    read[offset].append(next(batches))
                yield copy.deepcopy(read[offset][number])  # a forward step may cut it in place

        for each in self._globals:
            each.take_generators()
        with Patches() as patches:
            hooks.pretend_context_parallel_size(chunk, self._placement.whole.cp, patches)
            results = self.threads.run(
                lambda index: step(None if batches is None else own(self._offsets[index]), chunk, *args)
            )
        outputs = [output for output, _ in results]
        if hooks.has_the_loss(chunk):
            return outputs[0], results
        if len({output.shape for output in outputs}) > 1:
            raise DeterminismError(
                "Below the reference layout's EP size, microbatches of different lengths cannot share a pipeline. "
                "Run with one stage, or at that size."
            )
        return torch.cat(outputs), results

    def _losses(self, calculate: Callable[..., Any], given: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Each thread's loss gets the gradient that it would get alone."""
        results, config = given["loss_func"], given["config"]
        given = given | {"cp_group_size": self._placement.whole.cp}
        if not hooks.has_the_loss(given["model"]):
            return calculate(**given)
        with Patches() as patches:
            patches.set(config, "timers", None)
            losses = self.threads.run(
                lambda i: calculate(**given | {"output_tensor": results[i][0], "loss_func": results[i][1]})
            )
        if config.timers is not None:
            config.timers("forward-compute").stop()
        total = torch.stack([loss.sum() for loss, _ in losses]).sum()
        return total, functools.reduce(torch.add, [tokens for _, tokens in losses])
