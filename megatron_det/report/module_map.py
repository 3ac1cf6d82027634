"""The map of modules by steps, which shows a difference spreading."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from megatron_det.trace.spread import Spread

MOST_ROWS, MOST_COLUMNS = 160, 100
_SEPARATE_UP_TO = 40  # columns; beyond that, like neighbours are drawn as one


def rows(spread: "Spread") -> dict[int, str]:
    """The modules' names by row, without those that had no tensor to compare."""
    origin = spread.origin_cell[0] if spread.origin_cell else None
    shown = (row for row, counts in enumerate(spread.compared) if any(counts) or row == origin)
    return {row: spread.modules[row] or "(the whole model)" for row in shown}


def stretches(spread: "Spread", row: int) -> Iterator[tuple[str, list[int], str]]:
    """A row's boxes: the shade, the columns and the tooltip of each."""
    compared, differing = spread.compared[row], spread.differing[row]
    separate = len(spread.steps) <= _SEPARATE_UP_TO

    def look(column: int) -> tuple[str, int]:
        return _shade(compared[column], differing[column]), column if separate else 0

    for (shade, _), group in itertools.groupby(range(len(spread.steps)), key=look):
        columns = list(group)
        first, last = spread.steps[columns[0]][0], spread.steps[columns[-1]][1]
        steps = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
        some, total = (sum(counts[column] for column in columns) for counts in (differing, compared))
        found = f"{some:,} of {total:,} tensors differ" if total else "not traced"
        yield shade, columns, f"{steps}: {found}"


def _shade(compared: int, differing: int) -> str:
    if not differing:
        return "equal" if compared else "untraced"
    return "all" if differing >= compared else "few" if 3 * differing < compared else "many"
