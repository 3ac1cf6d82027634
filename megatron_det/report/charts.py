"""Values by step, laid out for `figures.html`. A chart's size depends on its width, and not on the number of steps."""

import dataclasses
import itertools
import math
import sys
from collections.abc import Callable, Sequence

Points = list[tuple[int, float]]
"""Steps in increasing order, with their values."""

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


@dataclasses.dataclass(frozen=True)
class Series:
    name: str
    style: str
    points: Points
    extremes: tuple[Callable[..., tuple[int, float]], ...] = (min, max)
    """What a pixel column keeps of its steps, so that a spike of one step is never lost."""


@dataclasses.dataclass(frozen=True)
class _Axis:
    fraction: Callable[[float], float]
    """From 0 at the bottom to 1 at the top."""
    ticks: list[tuple[float, str]]


@dataclasses.dataclass(frozen=True)
class Chart:
    title: str
    series: Sequence[Series]
    span: tuple[int, int]
    mark: int | None
    axis: _Axis
    bands: Sequence[tuple[int, int]] = ()

    width, height = 520, 190
    left, right, top, bottom = 58, 508, 16, 168

    def x(self, step: int) -> float:
        first, last = self.span
        return self.left + (self.right - self.left) * (
            (step - first) / (last - first) if last > first else 0.5
        )

    def y(self, value: float) -> float:
        return self.bottom - (self.bottom - self.top) * self.axis.fraction(value)

    def band_edges(self) -> list[tuple[int, int]]:
        first, last = self.span
        within = ((max(a, first), min(b, last)) for a, b in self.bands if a <= last and b >= first)
        return sorted({(round(self.x(a)), round(self.x(b))) for a, b in within})

    def paths(self, series: Series) -> tuple[str, str]:
        """The line, and the crosses where it breaks."""
        line, crosses, pen = [], [], "M"
        for _, group in itertools.groupby(series.points, key=lambda point: round(self.x(point[0]))):
            column = list(group)
            finite = [point for point in column if math.isfinite(point[1])]
            if len(finite) < len(column):
                crosses.append(f"M{self.x(column[0][0]) - 3:.1f} {self.top - 3}l6 6m0 -6l-6 6")
            if not finite:
                pen = "M"
                continue
            for step, value in sorted({choose(finite, key=lambda p: p[1]) for choose in series.extremes}):
                # "h0" gives a lone point its round cap.
                line.append(f"{pen}{self.x(step):.1f} {self.y(value):.1f}" + "h0" * (pen == "M"))
                pen = "L"
        return "".join(line), "".join(crosses)


def round_steps(first: int, last: int, most: int) -> range:
    """At most `most` round numbers from `first` to `last`."""
    sizes = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    size = next(size for size in sizes if (last - first) // size < most)
    return range(-(-first // size) * size, last + 1, size)


def curves(title: str, series: Sequence[Series], span: tuple[int, int], mark: int | None) -> Chart:
    """A metric of both runs. A cross at the top stands for a value that is not finite."""
    values = [value for each in series for _, value in each.points if math.isfinite(value)]
    low, high = min(values, default=0.0), max(values, default=1.0)
    axis = _logarithmic(low, high) if 0 < low < high / 100 else _linear(low, high)
    return Chart(title, series, span, mark, axis)


def distances(
    title: str,
    series: Sequence[Series],
    span: tuple[int, int],
    mark: int | None,
    bands: Sequence[tuple[int, int]],
) -> Chart:
    """Counts on a logarithmic axis, with a place of its own for zero. `bands` are stretches of steps to shade."""
    high = max((value for each in series for _, value in each.points if math.isfinite(value)), default=0)
    top = math.ceil(math.log10(max(high, 10)))
    gap = max(1.0, top / 6)
    ticks = [(0.0, "0")] + [(10.0**power, _power(power)) for power in round_steps(0, top, 6)]
    axis = _Axis(lambda value: (math.log10(value) + gap) / (top + gap) if value else 0.0, ticks)
    return Chart(title, series, span, mark, axis, bands)


def _power(exponent: int) -> str:
    return f"{10**exponent:g}" if 0 <= exponent < 3 else "10" + str(exponent).translate(_SUPERSCRIPTS)


def _logarithmic(low: float, high: float) -> _Axis:
    bottom, top = math.log10(low), math.log10(high)
    ticks = [(10.0**power, _power(power)) for power in round_steps(math.ceil(bottom), math.floor(top), 6)]
    return _Axis(lambda value: (math.log10(value) - bottom) / (top - bottom), [t for t in ticks if t[0]])


def _linear(low: float, high: float) -> _Axis:
    half = high / 2 - low / 2  # the whole span may overflow
    if half < max(abs(low) * 1e-14, sys.float_info.min * 1e3):
        return _Axis(lambda value: 0.5, [(low, f"{low:.6g}")])
    unit = 10.0 ** math.floor(math.log10(half / 3))
    size = next(unit * digit for digit in (1, 2, 5, 10) if half / 3 <= unit * digit)
    values = [index * size for index in range(math.ceil(low / size), math.floor(high / size) + 1)]
    digits = next((n for n in range(6, 17) if len({f"{v:.{n}g}" for v in values}) == len(values)), 17)
    return _Axis(lambda value: (value / 2 - low / 2) / half, [(v, f"{v:.{digits}g}") for v in values])
