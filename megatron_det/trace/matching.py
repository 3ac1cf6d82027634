"""Pairing the events of one step of two runs, by what they are and not by where they stand in a file."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from megatron_det.trace.format import Kind, Label
from megatron_det.trace.reader import RankTrace

UNPAIRED = -1
_MASK = 2**64 - 1
_BATCH = 2**15


class Columns:
    """What matching needs of each label, as arrays that an event's label indexes."""

    def __init__(self, labels: Sequence[Label]) -> None:
        def column(value_of: Callable[[Label], int], kind: type = np.int64) -> np.ndarray:
            return np.fromiter(map(value_of, labels), kind, len(labels))

        def numbered(key_of: Callable[[Label], Hashable]) -> np.ndarray:
            numbers: dict[Hashable, int] = {}
            return column(lambda label: numbers.setdefault(key_of(label), len(numbers)))

        self.labels = labels
        self.kind = column(lambda label: label.kind, np.uint8)
        self.stage = column(lambda label: label.stage)
        self.tp_rank = column(lambda label: -1 if label.tp_rank is None else label.tp_rank)
        self.portable = column(lambda label: label.portable, bool)
        self.is_piece = column(lambda label: label.piece is not None, bool)
        self.is_collective = self.kind >= Kind.COLLECTIVE_INPUT
        # A module keeps its identity when its class is swapped for another.
        self.identity = numbered(lambda label: (*label[:3], label.recomputed, label.piece))
        # Other events come and go with recomputation, sharding and which tensors need a gradient.
        self.required = column(
            lambda label: (
                label.kind == Kind.HOOKED_GRADIENT or (label.kind == Kind.CALL and not label.recomputed)
            ),
            bool,
        )


class Side:
    """One run's events of a step, rank after rank, each rank's in execution order."""

    def __init__(self, files: Sequence[RankTrace], parts: Sequence[np.ndarray], columns: Columns) -> None:
        self.files, self.columns = files, columns
        self.bounds = np.cumsum([0, *map(len, parts)])
        events = np.concatenate(parts)
        self.label, self.microbatch = events["label"], events["microbatch"]
        self.digest, self.random = events["digest"], events["random"]
        self.partner = np.full(len(events), UNPAIRED)
        self.compared = np.zeros(len(events), bool)
        self.differs = np.zeros(len(events), bool)

    def label_of(self, index: int) -> Label:
        return self.columns.labels[self.label[index]]

    def file_number(self, index: int) -> int:
        return int(np.searchsorted(self.bounds, index, side="right")) - 1

    def span(self, number: int, count: int = 1) -> slice:
        """The events of `count` files, from this one on."""
        return slice(int(self.bounds[number]), int(self.bounds[number + count]))

    def global_microbatch(self, index: int) -> int | None:
        file, local = self.files[self.file_number(index)], self.microbatch[index : index + 1]
        later = _places(file, self.columns.tp_rank[self.label[index : index + 1]])[2]
        return None if local[0] < 0 else int((file.global_microbatches(local) + later)[0])

    def keys(self, files: range, same_layout: bool) -> np.ndarray:
        """A hash of what each event of those files is: equal for its counterpart in the other run."""

        def each(value_of: Callable[[RankTrace], int]) -> np.ndarray:
            values = np.array([value_of(self.files[number]) for number in files])
            return np.repeat(values, np.diff(self.bounds[files.start : files.stop + 1]))

        columns, span = self.columns, self.span(files.start, len(files))
        label, microbatch, rank = self.label[span], self.microbatch[span], each(lambda file: file.rank)
        identity, occurrence = columns.identity[label], _occurrences(_mix(rank, label, microbatch))
        if same_layout:
            return _mix(identity, occurrence, microbatch, rank, columns.stage[label], columns.tp_rank[label])
        microbatch = np.concatenate(
            [self.files[n].global_microbatches(self.microbatch[self.span(n)]) for n in files]
        )
        places = [_places(self.files[n], columns.tp_rank[self.label[self.span(n)]]) for n in files]
        tp_rank, cp_rank, later = np.concatenate(places, axis=1)
        share, microbatch = tp_rank << 31 | cp_rank, microbatch + later
        is_state = columns.is_piece[label]  # the same on every replica
        return _mix(identity, occurrence, np.where(is_state, 0, microbatch), np.where(is_state, 0, share))


def _places(file: RankTrace, shards: np.ndarray) -> np.ndarray:
    """For events of these shards: their TP and CP ranks, and how far their microbatch is after the header's."""
    (tp_rank, tp), (cp_rank, cp) = (file.place.get(axis, (0, 1)) for axis in ("tp", "cp"))
    slots, tp_ranks = np.divmod(np.where(shards < 0, tp_rank, shards), tp)
    later, cp_ranks = np.divmod(slots if file.place.get("lockstep") else slots + cp_rank, cp)
    return np.stack([tp_ranks, cp_ranks, later])


@dataclasses.dataclass(frozen=True)
class Match:
    """`b.differs` marks each event with other bits than in `a`, or that `a` lacks. `a.differs`, each that `b` lacks."""

    step: int
    a: Side
    b: Side
    complete: bool
    """Whether every rank of both jobs is here."""


def match(step: int, a: Side, b: Side, *, same_layout: bool, complete: bool) -> Match:
    columns = a.columns
    usable = [columns.portable[side.label] | same_layout for side in (a, b)]
    if same_layout:
        _leave_out_regrouped_collectives(step, a, b, usable)
    for files in _batches(b) if same_layout else [None]:
        ranges = [files or range(len(side.files)) for side in (a, b)]
        _pair((a, b), ranges, usable, same_layout)

    # On another layout, several events of `a` may have one partner. It differs if it does from any.
    repeated = np.flatnonzero(a.differs)
    repeated = repeated[~b.differs[a.partner[repeated]]]
    b.differs[a.partner[repeated]], b.partner[a.partner[repeated]] = True, repeated
    a.differs[:] = False

    _compare_whole_tensors(a, b, usable)
    if same_layout or complete:
        for side, mine in zip((a, b), usable, strict=True):
            alone = mine & (side.partner == UNPAIRED) & columns.required[side.label]
            side.differs |= alone
            side.compared |= alone
    return Match(step, a, b, complete)


def _batches(side: Side) -> Iterator[range]:
    """On one layout a rank pairs with itself. A few at a time stay in cache, which keeps the time linear."""
    start = 0
    for stop in range(1, len(side.files) + 1):
        if stop == len(side.files) or side.bounds[stop] - side.bounds[start] >= _BATCH:
            yield range(start, stop)
            start = stop


def _pair(sides: tuple[Side, Side], files: list[range], usable: list[np.ndarray], same_layout: bool) -> None:
    """Give each usable event of those files the first of the other side that has its key."""
    ordered = []
    for side, numbers, mine in zip(sides, files, usable, strict=True):
        span = side.span(numbers.start, len(numbers))
        indices = np.flatnonzero(mine[span])
        keys = side.keys(numbers, same_layout)[indices]
        order = np.argsort(keys, kind="stable")
        ordered.append((side, keys[order], span.start + indices[order]))
    for (side, keys, indices), (other, their_keys, theirs) in (ordered, ordered[::-1]):
        if len(theirs):
            places = np.searchsorted(their_keys, keys).clip(max=len(theirs) - 1)
            found = their_keys[places] == keys
            indices, partners = indices[found], theirs[places[found]]
            side.partner[indices], side.compared[indices] = partners, True
            side.differs[indices] = side.digest[indices] != other.digest[partners]


def _leave_out_regrouped_collectives(step: int, a: Side, b: Side, usable: list[np.ndarray]) -> None:
    """With another bucket size, a group's n-th collective carries other values in each run."""
    columns = a.columns
    for number, files in enumerate(zip(a.files, b.files, strict=True)):
        ours, theirs = (file.frames[step].patterns for file in files)
        if ours == theirs:
            continue
        for side, mine in zip((a, b), usable, strict=True):
            labels = side.label[span := side.span(number)]
            groups = (
                (each, columns.labels[each].module)
                for each in np.unique(labels[columns.is_collective[labels]])
            )
            mine[span] &= ~np.isin(
                labels, [each for each, group in groups if ours.get(group) != theirs.get(group)]
            )


def _compare_whole_tensors(a: Side, b: Side, usable: list[np.ndarray]) -> None:
    """Where the runs cut a tensor into other shards, the shards' digests add up to the same digest of the whole."""
    pieces = [
        np.flatnonzero(mine & a.columns.is_piece[side.label])
        for side, mine in zip((a, b), usable, strict=True)
    ]
    alone = pieces[1][b.partner[pieces[1]] == UNPAIRED]
    if not len(alone):
        return
    ours, theirs = _whole_digests(a, pieces[0]), _whole_digests(b, pieces[1])
    for index in alone:
        name = _whole_name(b.label_of(index))
        if name in ours and name in theirs:
            b.compared[index], b.differs[index] = True, ours[name] != theirs[name]


def _whole_name(label: Label) -> Hashable:
    return *label[:3], label.piece and label.piece[0]


def _whole_digests(side: Side, indices: np.ndarray) -> dict[Hashable, int]:
    """The digest of each tensor of which the traced ranks have all shards. The lowest rank stands for its replicas."""
    numbers, first = np.unique(side.label[indices], return_index=True)
    shards: dict[Hashable, dict[tuple[int, ...], int]] = collections.defaultdict(dict)
    for number, digest in zip(numbers.tolist(), side.digest[indices[first]].tolist(), strict=True):
        label = side.columns.labels[number]
        assert label.piece is not None
        shards[_whole_name(label)].setdefault(label.piece[1:], digest)
    return {
        name: sum(found.values()) & _MASK
        for name, found in shards.items()
        if sum(count for _, count, _ in found) == next(iter(found))[2]
    }


def _mix(*fields: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each row."""
    key = np.zeros(len(fields[0]), np.uint64)
    for field in fields:
        key += field.astype(np.uint64)
        for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            key *= np.uint64(multiplier)
            key ^= key >> np.uint64(29)
    return key


def _occurrences(keys: np.ndarray) -> np.ndarray:
    """How many equal keys come before each."""
    order = np.argsort(keys, kind="stable")
    ordered, places = keys[order], np.arange(len(keys))
    starts = np.where(ordered != np.roll(ordered, 1), places, 0)
    counts = np.empty_like(places)
    counts[order] = places - np.maximum.accumulate(starts)
    return counts
