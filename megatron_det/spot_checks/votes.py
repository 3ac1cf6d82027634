"""From what the ranks computed to the rank that is at fault. Nothing here imports torch."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple


class Event(NamedTuple):
    module: str
    """The one whose code has made the tensor."""
    phase: str
    digest: int


@dataclasses.dataclass(frozen=True)
class Fault:
    ranks: list[int]
    module: str
    phase: str
    repeats: bool
    witness: int | None = None
    """A replica that computed rightly."""


def of_passes(passes: Sequence[Sequence[Sequence[Event]]], replicas: Iterable[Sequence[int]]) -> Fault | None:
    """`passes` has each rank's. The first difference is the fault: ranks that only receive its result differ later."""
    found = [each for ranks in replicas if (each := _among({rank: passes[rank] for rank in ranks}))]
    if not found:
        return None
    index, first = min(found, key=lambda each: each[0])
    alike = (
        fault for at, fault in found if (at, fault.module, fault.phase) == (index, first.module, first.phase)
    )
    return dataclasses.replace(first, ranks=sorted(rank for fault in alike for rank in fault.ranks))


def _among(passes: Mapping[int, Sequence[Sequence[Event]]]) -> tuple[int, Fault] | None:
    """Every pass of every replica has a vote. So of two replicas, one that disagrees with itself loses."""
    longest = max((events for its in passes.values() for events in its), key=len)
    for index, event in enumerate(longest):
        seen = {rank: [tuple(events[index : index + 1]) for events in its] for rank, its in passes.items()}
        votes = collections.Counter(each for its in seen.values() for each in its).most_common(2)
        if len(votes) == 1:
            continue
        unsteady = [rank for rank, its in seen.items() if len(set(its)) > 1]
        right = votes[0][0] if votes[0][1] > votes[1][1] else None
        wrong = unsteady or [rank for rank, its in seen.items() if its[0] != right]
        witness = next((rank for rank in seen if rank not in wrong), None)
        return index, Fault(wrong, event.module, event.phase, repeats=not unsteady, witness=witness)
    return None


def of_updates(unlike: Sequence[Sequence[str | None]]) -> Fault | None:
    """`unlike[rank][d]` is a module whose update that rank made otherwise than the rank `d` before it."""
    size, found = len(unlike), []
    for owner in range(size):
        checkers = {(owner + d) % size: unlike[(owner + d) % size][d] for d in range(len(unlike[owner]))}
        if others := {rank: module for rank, module in checkers.items() if module is not None}:
            is_clear = owner in others or len(others) > 1
            ranks = [owner] if is_clear else sorted({owner, *others}) if size == 2 else list(others)
            found.append(
                (not is_clear, Fault(ranks, next(iter(others.values())), "optimizer", owner not in others))
            )
    return min(found, key=lambda each: each[0])[1] if found else None
