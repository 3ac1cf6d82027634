"""The map of modules by steps, which shows a difference spreading."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from megatron_det.report.markup import Markup, shortened, tag

if TYPE_CHECKING:
    from megatron_det.trace.spread import Spread

MOST_ROWS, MOST_COLUMNS = 160, 100
LEGEND = {
    "equal": "equal",
    "few": "under a third of the tensors differ",
    "many": "more differ",
    "all": "all differ",
    "untraced": "not traced",
}

_WIDTH, _TOP, _ROW = 1080, 20, 13
_LETTER, _LONGEST_LABEL = 6.4, 68
_SEPARATE_UP_TO = 40  # columns; beyond that, like neighbours are drawn as one


def module_map(spread: "Spread") -> Markup:
    """Modules that had no tensor to compare are left out."""
    origin_row = spread.origin_cell[0] if spread.origin_cell else None
    rows = [row for row, counts in enumerate(spread.compared) if any(counts) or row == origin_row]
    names = [spread.modules[row] or "(the whole model)" for row in rows]
    left = 12 + _LETTER * min(max(map(len, names), default=4), _LONGEST_LABEL)
    width = (_WIDTH - left - 2) / len(spread.steps)

    parts = []
    every = int(_LETTER * (len(f"{spread.steps[-1][0]:,}") + 3) / width) + 1
    for column, (first, _) in list(enumerate(spread.steps))[::every]:
        middle = left + (column + 0.5) * width
        if middle + _LETTER * len(f"{first:,}") / 2 <= _WIDTH:
            parts.append(tag("text", f"{first:,}", x=middle, y=_TOP - 7, text_anchor="middle"))
    parts.append(tag("text", "step", x=left - 8, y=_TOP - 7, text_anchor="end"))
    for place, (row, name) in enumerate(zip(rows, names, strict=True)):
        top = _TOP + place * _ROW
        label = [shortened(name, _LONGEST_LABEL), tag("title", name)]
        style = "module mark" if row == origin_row else "module"
        parts.append(tag("text", label, x=left - 8, y=top + _ROW - 4, text_anchor="end", class_=style))
        for shade, columns, text in _stretches(spread, row):
            box = {"x": left + columns[0] * width, "y": top, "width": len(columns) * width - 1}
            parts.append(tag("rect", tag("title", text), **box, height=_ROW - 1, class_=shade))
    if spread.origin_cell:
        row, column = spread.origin_cell
        box = {"x": left + column * width - 1, "y": _TOP + rows.index(row) * _ROW - 1, "width": width + 1}
        parts.append(tag("rect", **box, height=_ROW + 1, rx=2, class_="origin"))
    size = f"0 0 {_WIDTH} {_TOP + len(names) * _ROW + 2}"
    return tag("svg", parts, viewBox=size, role="img", aria_label="modules by steps", class_="map")


def _stretches(spread: "Spread", row: int) -> Iterator[tuple[str, list[int], str]]:
    compared, differing = spread.compared[row], spread.differing[row]
    separate = len(spread.steps) <= _SEPARATE_UP_TO

    def look(column: int) -> tuple[str, int]:
        return _shade(compared[column], differing[column]), column if separate else 0

    for (shade, _), group in itertools.groupby(range(len(spread.steps)), key=look):
        columns = list(group)
        first, last = spread.steps[columns[0]][0], spread.steps[columns[-1]][1]
        steps = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
        some, total = (sum(counts[column] for column in columns) for counts in (differing, compared))
        yield (
            shade,
            columns,
            f"{steps}: " + (f"{some:,} of {total:,} tensors differ" if total else "not traced"),
        )


def _shade(compared: int, differing: int) -> str:
    if not differing:
        return "equal" if compared else "untraced"
    return "all" if differing >= compared else "few" if 3 * differing < compared else "many"
