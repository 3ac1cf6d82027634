"""Choosing a rank's samples in the data loaders of Megatron-LM and Megatron-Bridge, whose samplers are alike."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from megatron_det.compat.classes import is_a

IN_ORDER, SHUFFLED = "MegatronPretrainingSampler", "MegatronPretrainingRandomSampler"
Share = Callable[[int], Sequence[int]]
"""Of a batch of so many microbatches, those that this rank loads."""


def take_over(loader: Any, kind: str, microbatches: int | None, mine: Share) -> bool:
    """Of each so many microbatches that one rank alone would get, load `mine`. False for another kind of sampler.

    With None, the number follows Megatron's batch-size schedule.
    """
    if not is_a(sampler := getattr(loader, "batch_sampler", None), kind):
        return False
    vars(loader)["batch_sampler"] = _Sampler(sampler, microbatches, mine)  # torch forbids setting it
    return True


def take_over_full_validation(loader: Any, microbatches: int, group: Any) -> None:
    """Each evaluation reads the set once, in batches of so many samples. The last is filled from the start."""
    if is_a(getattr(loader, "batch_sampler", None), "MegatronFullValidationSampler"):
        vars(loader)["batch_sampler"] = _WholeSet(len(loader.dataset), microbatches, group)


def scheduled_batch_size(consumed: int | None = None) -> int:
    """After so many samples, or now."""
    from megatron.core import num_microbatches_calculator as module

    calculator: Any = module._GLOBAL_NUM_MICROBATCHES_CALCULATOR
    if consumed is not None:
        (calculator := copy.copy(calculator)).update(consumed, consistency_check=False)
    return calculator.get_current_running_global_batch_size()


class _WholeSet:
    def __init__(self, samples: int, microbatches: int, group: Any) -> None:
        self._samples, self._batches = samples, -(-samples // microbatches)
        self._mine = range(group.rank(), self._batches * microbatches, group.size())

    def __len__(self) -> int:
        """Megatron takes it for the number of batches."""
        return self._batches

    def __iter__(self) -> Iterator[list[int]]:
        return ([place % self._samples] for place in self._mine)


class _Sampler:
    def __init__(self, sampler: Any, microbatches: int | None, mine: Share) -> None:
        self._alone, self._microbatches, self._mine = copy.copy(sampler), microbatches, mine
        vars(self._alone).update(
            data_parallel_rank=0,
            data_parallel_size=1,
            micro_batch_times_data_parallel_size=sampler.micro_batch_size,
            last_batch_size=sampler.total_samples % sampler.micro_batch_size,
        )
        self._batch: list[list[int]] = []  # it may span two epochs
        self._consumed = sampler.consumed_samples

    def __len__(self) -> int:
        return len(self._alone)

    def __iter__(self) -> Iterator[list[int]]:
        size = self._alone.micro_batch_size
        for microbatch in self._alone:
            self._batch.append(microbatch)
            if len(self._batch) == (self._microbatches or scheduled_batch_size(self._consumed) // size):
                batch, self._batch = self._batch, []
                self._consumed += len(batch) * size
                yield from (batch[number] for number in self._mine(len(batch)))
