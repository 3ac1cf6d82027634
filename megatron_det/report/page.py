"""What `page.html` shows of a comparison."""

import bisect
import itertools
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

from megatron_det.files import write_atomically
from megatron_det.numerics.ulp import same_bits, ulp_distance
from megatron_det.records import fingerprint
from megatron_det.records.compare import Comparison, describe_steps
from megatron_det.records.run import Run
from megatron_det.report import charts, module_map
from megatron_det.report.charts import Chart, Points, Series
from megatron_det.version import __version__

_MOST_CURVES, _MOST_DISTANCES = 13, 4
_CLOSE_UP, _CLOSE_UP_FROM = (10, 40), 200  # steps before and after the first difference; steps compared


def write_report(comparison: Comparison, path: str | os.PathLike[str]) -> None:
    write_atomically(path, render(comparison))


def render(comparison: Comparison) -> str:
    """The whole page."""
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(grouped="{:,}".format, shortened=_shortened, show=fingerprint.show)
    templates.tests.update(finite=math.isfinite)
    templates.globals.update(
        describe_steps=describe_steps, round_steps=charts.round_steps, module_map=module_map
    )
    metrics, span = [metric for metric in comparison.metrics if metric != "state"], _whole_span(comparison)
    return templates.get_template("page.html").render(
        comparison=comparison,
        headline=_headline(comparison),
        pairs=_pairs(comparison, metrics) if metrics else (),
        others=[_curve(comparison, metric, span) for metric in metrics[1:_MOST_CURVES]],
        not_drawn=metrics[_MOST_CURVES:],
        version=__version__,
    )


def _printable(value: Any) -> Any:
    """Floats are coordinates. Text may have a lone surrogate, which UTF-8 cannot hold, or a change of direction."""
    if isinstance(value, float):
        return f"{value:.1f}"
    if hasattr(value, "__html__") or (value := "" if value is None else str(value)).isprintable():
        return value
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in value)


def _shortened(text: str, length: int) -> str:
    """The end of a name says most about it."""
    return text if len(text) <= length else "…" + text[1 - length :]


def _first_step(comparison: Comparison) -> int | None:
    found = (comparison.first, comparison.trace and comparison.trace.origin)
    return min((each.step for each in found if each), default=None)


def _headline(comparison: Comparison) -> str:
    if (step := _first_step(comparison)) is not None:
        return f"The runs differ, first at step {step:,}"
    if comparison.identical:
        return f"The runs are bit-identical over {describe_steps(comparison.steps)}"
    if comparison.verdict == "differs":
        return "The runs differ"
    return f"Incomplete: nothing differs over {describe_steps(comparison.steps)}, but a run did not finish"


def _pairs(comparison: Comparison, metrics: list[str]) -> Iterator[tuple[str, Chart, Chart]]:
    """The first metric beside the distances, over the whole run and close up."""
    steps, mark = comparison.steps, _first_step(comparison)
    differing = [each.metric for each in comparison.differences if each.metric != "state"]
    # Counts have no last place, and are left out unless there is nothing else.
    floats = [m for m in dict.fromkeys(differing + metrics) if not _is_count(comparison.a, m)] or metrics
    apart = [
        Series(metric, f"m{index}", _distances(comparison, metric))
        for index, metric in enumerate(floats[:_MOST_DISTANCES])
    ]
    bands = _where_the_state_differs(comparison)
    spans = {"curves": _whole_span(comparison)}
    if mark is not None and len(steps) > _CLOSE_UP_FROM:
        at = bisect.bisect_left(steps, mark)
        near = steps[max(0, at - _CLOSE_UP[0]) : at + _CLOSE_UP[1]]
        spans["close-up"] = near[0], near[-1]
    for name, span in spans.items():
        suffix = ", close up" * (name == "close-up")
        title = "ULPs" + (suffix or " apart")
        within = [Series(each.name, each.style, _within(each.points, span), (max,)) for each in apart]
        distances = charts.distances(title, within, span, mark, bands)
        yield name, _curve(comparison, metrics[0], span, suffix), distances


def _where_the_state_differs(comparison: Comparison) -> list[tuple[int, int]]:
    """The digest has no distance, and often differs some steps before any metric does."""
    a, b = (_column(run, "state") for run in (comparison.a, comparison.b))
    stretches = itertools.groupby((step for step in a if step in b), key=lambda step: a[step] != b[step])
    found = (list(steps) for differs, steps in stretches if differs)
    return [(steps[0], steps[-1]) for steps in found]


def _whole_span(comparison: Comparison) -> tuple[int, int]:
    runs = (comparison.a.steps, comparison.b.steps)
    return min(map(min, runs)), max(map(max, runs))


def _curve(comparison: Comparison, metric: str, span: tuple[int, int], suffix: str = "") -> Chart:
    series = [
        Series(letter, letter.lower(), _within(_values(run, metric), span))
        for letter, run in (("A", comparison.a), ("B", comparison.b))
    ]
    return charts.curves(metric + suffix, series, span, _first_step(comparison))


def _is_count(run: Run, metric: str) -> bool:
    return all(isinstance(line.get(metric, 0), int) for line in run.steps.values())


def _column(run: Run, metric: str) -> dict[int, Any]:
    return {step: line[metric] for step, line in run.steps.items() if metric in line}


def _values(run: Run, metric: str) -> Points:
    return [(step, _as_float(value)) for step, value in _column(run, metric).items()]


def _as_float(value: float) -> float:
    return math.inf if abs(value) > sys.float_info.max else float(value)


def _distances(comparison: Comparison, metric: str) -> Points:
    points, theirs = [], _column(comparison.b, metric)
    for step, a in _column(comparison.a, metric).items():
        if (b := theirs.get(step)) is None:
            continue
        if same_bits(a, b):
            points.append((step, 0.0))
        else:
            distance = ulp_distance(a, b)
            points.append((step, float(min(distance.ulps, 2**64)) if distance else math.nan))
    return points


def _within(points: Points, span: tuple[int, int]) -> Points:
    return [point for point in points if span[0] <= point[0] <= span[1]]
