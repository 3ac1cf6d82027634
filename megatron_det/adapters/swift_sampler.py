"""ms-swift's order of samples, on any number of ranks and from any step."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any


class ExactSampler:
    """Of each step's `microbatches` that `ranks` ranks would draw from `sampler`, it yields `mine`, without end.

    It replays the first `consumed` samples. ms-swift's own resume gives other ones where an epoch has just ended,
    if the ranks cannot share that epoch equally.
    """

    def __init__(
        self, sampler: Any, ranks: int, microbatches: int, mine: Sequence[int], consumed: int
    ) -> None:
        self._sampler, self._ranks, self._mine = sampler, ranks, mine
        self._each, self._skipped = microbatches // ranks, consumed // (sampler.micro_batch_size * ranks)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[list[int]]:
        streams = {rank: self._stream(rank) for rank in {number % self._ranks for number in self._mine}}
        while True:
            drawn = {rank: list(itertools.islice(stream, self._each)) for rank, stream in streams.items()}
            yield from (drawn[number % self._ranks][number // self._ranks] for number in self._mine)

    def _stream(self, rank: int) -> Iterator[list[int]]:
        own, in_a_round = copy.copy(self._sampler), self._sampler.micro_batch_size * self._ranks
        vars(own).update(
            consumed_samples=0,
            data_parallel_rank=rank,
            data_parallel_size=self._ranks,
            micro_batch_times_data_parallel_size=in_a_round,
            last_batch_size=own.total_samples % in_a_round,
        )
        return itertools.islice(itertools.chain.from_iterable(itertools.repeat(own)), self._skipped, None)
