"""Holding, pairing and describing steps, in little memory however many there are."""

import marshal
import weakref
from collections.abc import ItemsView, Iterable, Iterator, Mapping, MutableMapping

Value = int | float | str
Line = dict[str, Value]
"""A step's metrics, and its digests where they were taken."""

_MOST_STRETCHES = 6


class Span:
    """A summary of increasing steps, which keeps only the first few stretches of evenly spaced ones."""

    def __init__(self, steps: Iterable[int] = ()) -> None:
        self.count = self.first = self.last = 0
        self._stretches: list[list[int]] = []  # the first, the last and the interval, which is 0 for one step
        for step in steps:
            self.add(step)

    def add(self, step: int) -> None:
        stretches, interval = self._stretches, step - self.last
        if not self.count:
            self.first = step
            stretches.append([step, step, 0])
        elif len(stretches) <= _MOST_STRETCHES:
            start, end, known = stretch = stretches[-1]
            if known in (0, interval):
                stretch[1:] = step, interval
            elif end - start == known:  # two steps set no pattern
                stretches[-1:] = [start, start, 0], [end, step, interval]
            else:
                stretches.append([step, step, 0])
        self.count += 1
        self.last = step

    def __bool__(self) -> bool:
        return self.count > 0

    def to_json(self) -> dict[str, int]:
        return {"first": self.first, "last": self.last, "count": self.count}

    def __str__(self) -> str:
        if self.count < 2:
            return f"step {self.first}" if self.count else "no steps"
        parts = [_stretch(*each) for each in self._stretches[:_MOST_STRETCHES]]
        if len(self._stretches) > _MOST_STRETCHES:
            parts.append(f"and more up to {self.last}")
        return f"{self.count} steps ({', '.join(parts)})"


def _stretch(first: int, last: int, interval: int) -> str:
    if interval == 1:
        return f"{first} to {last}"
    if last - first > 2 * interval:
        return f"{first} to {last} at intervals of {interval}"
    return ", ".join(map(str, range(first, last + 1, interval or 1)))


def describe_steps(steps: Iterable[int]) -> str:
    """`step 3`, or `6 steps (1 to 4, 9, 12)`."""
    return str(Span(steps))


def paired(a: Mapping[int, Line], b: Mapping[int, Line]) -> Iterator[tuple[int, Line, Line]]:
    """Each step of either run, in order, with both lines. A line that a run lacks is empty."""
    theirs = iter(b.items())
    other = next(theirs, None)
    for step, line in a.items():
        while other and other[0] < step:
            yield other[0], {}, other[1]
            other = next(theirs, None)
        if other and other[0] == step:
            yield step, line, other[1]
            other = next(theirs, None)
        else:
            yield step, line, {}
    while other:
        yield other[0], {}, other[1]
        other = next(theirs, None)


class StepsOnDisk(MutableMapping[int, Line]):
    """A long run's lines in increasing order, in a temporary file that SQLite removes.

    It is a copy, since the run's own file may grow or be replaced while it is compared.
    """

    def __init__(self) -> None:
        import sqlite3

        self._file = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._file.close)
        self._file.execute("CREATE TABLE steps (step INTEGER PRIMARY KEY, line BLOB)")

    def __setitem__(self, step: int, line: Line) -> None:
        self._file.execute("REPLACE INTO steps VALUES (?, ?)", (step, marshal.dumps(line)))

    def __delitem__(self, step: int) -> None:
        if not self._file.execute("DELETE FROM steps WHERE step = ?", (step,)).rowcount:
            raise KeyError(step)

    def __getitem__(self, step: int) -> Line:
        for (line,) in self._file.execute("SELECT line FROM steps WHERE step = ?", (step,)):
            return marshal.loads(line)
        raise KeyError(step)

    def __iter__(self) -> Iterator[int]:
        return (step for (step,) in self._file.execute("SELECT step FROM steps ORDER BY step"))

    def __len__(self) -> int:
        return self._file.execute("SELECT count(*) FROM steps").fetchone()[0]

    def items(self) -> ItemsView[int, Line]:
        return _Items(self)


class _Items(ItemsView[int, Line]):
    """One query, and not one for each step."""

    _mapping: StepsOnDisk

    def __iter__(self) -> Iterator[tuple[int, Line]]:
        rows = self._mapping._file.execute("SELECT step, line FROM steps ORDER BY step")
        return ((step, marshal.loads(line)) for step, line in rows)
