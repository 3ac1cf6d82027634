"""Choosing a rank's samples in the data loaders of Megatron-LM and Megatron-Bridge, whose samplers are alike."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from megatron_det.compat.classes import is_a

IN_ORDER, SHUFFLED = "MegatronPretrainingSampler", "MegatronPretrainingRandomSampler"


def take_over(loader: Any, kind: str, microbatches: int, mine: Sequence[int]) -> bool:
    """Of each so many microbatches that one rank alone would get, load `mine`. False for another kind of sampler."""
    if not is_a(sampler := getattr(loader, "batch_sampler", None), kind):
        return False
    vars(loader)["batch_sampler"] = _Sampler(sampler, microbatches, mine)  # torch forbids setting it
    return True


class _Sampler:
    def __init__(self, sampler: Any, microbatches: int, mine: Sequence[int]) -> None:
        self._alone, self._microbatches, self._mine = copy.copy(sampler), microbatches, mine
        vars(self._alone).update(
            data_parallel_rank=0,
            data_parallel_size=1,
            micro_batch_times_data_parallel_size=sampler.micro_batch_size,
            last_batch_size=sampler.total_samples % sampler.micro_batch_size,
        )
        self._batch: list[list[int]] = []  # it may span two epochs

    def __len__(self) -> int:
        return len(self._alone)

    def __iter__(self) -> Iterator[list[int]]:
        for microbatch in self._alone:
            self._batch.append(microbatch)
            if len(self._batch) == self._microbatches:
                batch, self._batch = self._batch, []
                yield from (batch[number] for number in self._mine)
