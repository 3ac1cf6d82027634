"""What `page.html` shows of a comparison."""

import bisect
import math
import os
from collections.abc import Iterator
from typing import Any

from megatron_det.files import write_atomically
from megatron_det.records import fingerprint
from megatron_det.records.compare import Comparison
from megatron_det.records.metrics import DIGESTS, FINAL_DIGESTS, INPUTS
from megatron_det.records.steps import describe_steps, paired
from megatron_det.report import charts, module_map
from megatron_det.report.charts import Chart, Series
from megatron_det.report.points import Drawn
from megatron_det.version import __version__

_DIGESTS = (*DIGESTS, *FINAL_DIGESTS, *INPUTS)
_MOST_CURVES, _MOST_DISTANCES = 13, 4
_CLOSE_UP, _CLOSE_UP_FROM = (10, 40), 200  # steps before and after the first difference; steps compared


def write_report(comparison: Comparison, path: str | os.PathLike[str]) -> None:
    write_atomically(path, render(comparison))


def template(name: str) -> Any:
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
    return templates.get_template(name)


def render(comparison: Comparison) -> str:
    """The whole page."""
    a, b = comparison.a, comparison.b
    metrics = [metric for metric in comparison.metrics if metric not in _DIGESTS]
    differing = [each.metric for each in comparison.differences if each.metric not in _DIGESTS]
    span = min(a.span.first, b.span.first), max(a.span.last, b.span.last)
    shown = list(dict.fromkeys(differing[:_MOST_CURVES] + metrics[:_MOST_CURVES]))
    whole = Drawn(paired(a.steps, b.steps), shown, span)
    return template("page.html").render(
        comparison=comparison,
        headline=_headline(comparison),
        pairs=_pairs(comparison, metrics[0], whole) if metrics else (),
        others=[_curve(comparison, metric, whole) for metric in metrics[1:_MOST_CURVES]],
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
    compared = describe_steps(comparison.steps)
    return f"Incomplete: nothing differs over {compared}, but {comparison.incomplete_because}"


def _pairs(comparison: Comparison, metric: str, whole: Drawn) -> Iterator[tuple[str, Chart, Chart]]:
    """The first metric beside the distances, over the whole run and close up."""
    steps, mark = comparison.steps, _first_step(comparison)
    # Counts have no last place, and are left out unless there is nothing else.
    measured = ([each for each in whole.metrics if each in whole.floats] or whole.metrics)[:_MOST_DISTANCES]
    views = {"curves": whole}
    if mark is not None and len(steps) > _CLOSE_UP_FROM:
        at = bisect.bisect_left(steps, mark)
        near = steps[max(0, at - _CLOSE_UP[0]) : at + _CLOSE_UP[1]]
        rows = ((step, comparison.a.steps[step], comparison.b.steps[step]) for step in near)
        views["close-up"] = Drawn(rows, whole.metrics, (near[0], near[-1]))
    for name, view in views.items():
        suffix = ", close up" * (name == "close-up")
        apart = [Series(each, f"m{n}", view.distances[each], (max,)) for n, each in enumerate(measured)]
        distances = charts.distances("ULPs" + (suffix or " apart"), apart, view.span, mark, view.bands)
        yield name, _curve(comparison, metric, view, suffix), distances


def _curve(comparison: Comparison, metric: str, view: Drawn, suffix: str = "") -> Chart:
    series = [Series("A", "a", view.a[metric]), Series("B", "b", view.b[metric])]
    return charts.curves(metric + suffix, series, view.span, _first_step(comparison))
