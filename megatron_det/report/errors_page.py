"""`compare --html`: each module's error against its noise, in the order of execution."""

import itertools
import math
import os
from typing import Any

from megatron_det.files import write_atomically
from megatron_det.report.page import template
from megatron_det.rounding.errors import Error
from megatron_det.rounding.judgement import describe
from megatron_det.rounding.verdict import Verdict, share
from megatron_det.version import __version__

WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 1100, 250, 56, 22, 240
_MOST_POINTS, _MOST_ROWS, _LOWEST = 800, 12, -9


def write(verdict: Verdict, path: str | os.PathLike[str]) -> None:
    steps = itertools.groupby(verdict.errors, lambda each: each.key.step)
    page = template("errors.html").render(
        verdict=verdict,
        charts=[_chart(step, list(errors)) for step, errors in steps],
        beyond=[each for each in verdict.errors if each.score > 1][:_MOST_ROWS],
        size={"width": WIDTH, "height": HEIGHT, "left": LEFT, "top": TOP, "bottom": BOTTOM},
        describe=describe,
        share=share,
        version=__version__,
    )
    write_atomically(path, page)


def _chart(step: int, errors: list[Error]) -> dict[str, Any]:
    """Neighbours in one phase share a point, their worst, where there are too many to draw."""
    together, points = -(-len(errors) // _MOST_POINTS), list[Error]()
    phases = []
    for phase, group in itertools.groupby(errors, lambda each: each.key.kind.phase):
        its = list(group)
        phases.append((phase, len(points)))
        points += [
            max(its[at : at + together], key=lambda each: each.score) for at in range(0, len(its), together)
        ]
    values = [
        value for each in points for value in (each.apart.distance, each.noise.distance, each.smallest_seen)
    ]
    powers = [math.log10(value) for value in values if 0 < value < math.inf]
    low = max(math.floor(min(powers)), _LOWEST)
    high = max(math.ceil(max(powers)), low + 1)

    def x(index: float) -> float:
        return LEFT + (WIDTH - LEFT) * (index + 0.5) / len(points)

    def y(value: float) -> float:
        power = min(max(math.log10(value), low), high) if value else low
        return BOTTOM - (BOTTOM - TOP) * (power - low) / (high - low)

    ticks = [(y(10.0**power), f"1e{power}") for power in range(low, high + 1, 1 + (high - low) // 10)]
    return {"step": step, "points": points, "phases": phases, "ticks": ticks, "x": x, "y": y}
