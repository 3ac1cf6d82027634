"""Several jobs on the same devices, interleaved so that only one works at a time."""

from collections.abc import Iterator
from typing import Any


def order_of(round_number: int, jobs: int) -> list[int]:
    """A Williams square: in 2 x `jobs` rounds, each job has each place and each predecessor equally often."""
    first = [(place + 1) // 2 if place % 2 else -(place // 2) for place in range(jobs)]
    order = [(job + round_number // 2) % jobs for job in first]
    return order[::-1] if round_number % 2 else order


class Interleaving:
    """Every rank of every job has one. Ranks wait in `store`, where they use no processor time."""

    def __init__(self, store: Any, job: int, jobs: int, ranks: int) -> None:
        self._store, self._job, self._jobs, self._ranks = store, job, jobs, ranks
        self._series = 0

    def rounds(self, count: int) -> Iterator[int]:
        """Yield once a round, when the other jobs are idle and all of this job's ranks are ready."""
        self._series += 1
        end = count * self._jobs
        self._arrive(0, self._jobs)
        self._wait(0)
        for number in range(count):
            turn = number * self._jobs + order_of(number, self._jobs).index(self._job) + 1
            # A turn opens when its own ranks and those of the turn before have arrived.
            self._arrive(turn, 1 if turn == 1 else 2)
            self._wait(turn)
            yield number
            self._arrive(turn + 1, 1 if turn == end else 2)
        if count:
            self._wait(end + 1)

    def _arrive(self, turn: int, jobs: int) -> None:
        if self._store.add(f"{self._series}/arrived/{turn}", 1) == jobs * self._ranks:
            self._store.set(f"{self._series}/open/{turn}", "")

    def _wait(self, turn: int) -> None:
        self._store.wait([f"{self._series}/open/{turn}"])
