"""Which of a step's differences came first.

On one rank it is the first in execution order. Ranks share no clock, so their first differences are ordered
by the flow of data through a step, after setting aside those that only arrived from another rank.
"""

import dataclasses
import enum

import numpy as np

from megatron_det.trace.format import Kind, Label
from megatron_det.trace.matching import UNPAIRED, Match, Side

_LATER_PARTS = {Kind.START: 0, Kind.LOCAL_GRADIENT: 2, Kind.REDUCED_GRADIENT: 3, Kind.END: 4}
_PASSES = 1
_LEAVES_A_RANK = (Kind.OUTPUT, Kind.INPUT_GRADIENT, Kind.COLLECTIVE_INPUT)


class Route(enum.Enum):
    CONTRIBUTED = 0  # it was made here, and went into a collective
    LOCAL = 1
    COLLECTIVE = 2  # it came out of a collective
    PIPELINE = 3  # it came from another stage

    @property
    def arrived(self) -> bool:
        return self in (Route.COLLECTIVE, Route.PIPELINE)


@dataclasses.dataclass(frozen=True)
class Finding:
    """The first difference on a rank of the second run. The event is the first run's if the second lacks it."""

    rank: int
    side: Side
    index: int
    route: Route
    collective: Label | None
    """The first collective that differed before it."""
    place: tuple[int, ...]
    """Where it stands in the flow of data. Ranks that run the same program side by side have equal places."""

    @property
    def label(self) -> Label:
        return self.side.label_of(self.index)


def first_differences(found: Match) -> list[Finding]:
    """One for each rank that has any, the origin first."""
    b, lacking = found.b, _lacking(found)
    findings = []
    for number, file in enumerate(b.files):
        span = b.span(number)
        indices = span.start + np.flatnonzero(b.differs[span] & ~b.columns.is_collective[b.label[span]])
        # An event that `b` lacks would have stood just before `position`.
        choices = [(int(indices[0]), 1, b, _skip_returned_biases(b, indices, span))] if len(indices) else []
        choices += [(position, 0, found.a, index) for position, index in lacking.get(number, ())]
        if choices:
            position, _, side, index = min(choices, key=lambda choice: choice[:2])
            findings.append(_finding(b, file.rank, slice(span.start, position), side, index))
    return sorted(findings, key=lambda f: (f.place[0], f.route.arrived, f.place, f.route.value, f.rank))


def _lacking(found: Match) -> dict[int, list[tuple[int, int]]]:
    """For each file of `b`, where it lacks the first event of a rank of `a`, and that event."""
    a, b = found.a, found.b
    lacking: dict[int, list[tuple[int, int]]] = {}
    for number in range(len(a.files)):
        span = a.span(number)
        if not a.differs[span].any():
            continue
        index = span.start + int(a.differs[span].argmax())
        before = a.partner[span.start : index][~a.columns.is_collective[a.label[span.start : index]]]
        if len(paired := before[before != UNPAIRED]):
            there, position = b.file_number(paired[-1]), int(paired[-1]) + 1
        else:
            there = min(number, len(b.files) - 1)
            position = b.span(there).start
        lacking.setdefault(there, []).append((position, index))
    return lacking


def _skip_returned_biases(side: Side, indices: np.ndarray, span: slice) -> int:
    """A module may return its bias for the caller to add. That gradient is the caller's work, and comes early."""
    first, kinds = int(indices[0]), side.columns.kind
    if kinds[side.label[first]] != Kind.PARAMETER_GRADIENT:
        return first
    others = np.flatnonzero(kinds[side.label[first : span.stop]] != Kind.PARAMETER_GRADIENT)
    following = index = first + int(others[0]) if len(others) else span.stop
    while index < span.stop and side.differs[index] and kinds[side.label[index]] == Kind.OUTPUT_GRADIENT:
        if side.label_of(index).module == side.label_of(first).module:
            return following
        index += 1
    return first


def _finding(b: Side, rank: int, earlier: slice, side: Side, index: int) -> Finding:
    label, kinds = side.label_of(index), b.columns.kind[b.label[earlier]]
    collectives = np.flatnonzero(b.differs[earlier])
    collective = b.label_of(earlier.start + collectives[0]) if len(collectives) else None

    route = Route.LOCAL
    if (label.crosses and label.kind not in _LEAVES_A_RANK) or (
        side is b and _came_from_another_rank(b, index)
    ):
        route = Route.PIPELINE
    elif collective:
        route = Route.CONTRIBUTED if collective.kind == Kind.COLLECTIVE_INPUT else Route.COLLECTIVE

    part = _LATER_PARTS.get(Kind(label.kind), _PASSES)
    if part != _PASSES:
        return Finding(rank, side, index, route, collective, (part,))
    backward = label.kind >= Kind.LOSS_GRADIENT or label.recomputed
    done = (kinds >= Kind.CALL) & (kinds <= Kind.PARAMETER_GRADIENT) & (kinds != Kind.HOOKED_GRADIENT)
    # A hook's change, or a missing event, comes before the event that other ranks have at this point.
    is_paired = side.partner[index] != UNPAIRED and label.kind != Kind.HOOKED_GRADIENT
    stage = -label.stage if backward else label.stage
    place = part, int(side.microbatch[index]), int(backward), stage, int(done.sum()), int(is_paired)
    return Finding(rank, side, index, route, collective, place)


def _came_from_another_rank(side: Side, index: int) -> bool:
    """Whether what entered the model here left another rank with these very bits, whatever carried it."""
    if side.label_of(index).kind not in (Kind.DATA, Kind.LOSS_GRADIENT):
        return False
    same = side.differs & (side.digest == side.digest[index])
    same[side.span(side.file_number(index))] = False
    return bool(np.isin(side.columns.kind[side.label[same]], _LEAVES_A_RANK[:2]).any())
