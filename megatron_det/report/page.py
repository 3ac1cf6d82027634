"""The page's sections."""

import bisect
import itertools
import math
import os
import sys
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any, cast

from megatron_det.files import write_atomically
from megatron_det.numerics.ulp import same_bits, ulp_distance
from megatron_det.records import fingerprint
from megatron_det.records.compare import Comparison, describe_steps
from megatron_det.records.run import Run
from megatron_det.report import charts, module_map
from megatron_det.report.charts import Points, Series
from megatron_det.report.markup import Markup, shortened, table, tag
from megatron_det.version import __version__

if TYPE_CHECKING:
    from megatron_det.trace.diagnosis import Diagnosis

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MOST_CURVES, _MOST_DISTANCES = 13, 4
_CLOSE_UP, _CLOSE_UP_FROM = (10, 40), 200  # steps before and after the first difference; steps compared
_LONGEST_VALUE = 2000


def write_report(comparison: Comparison, path: str | os.PathLike[str]) -> None:
    write_atomically(path, render(comparison))


def render(comparison: Comparison) -> str:
    """The whole page."""
    trace, headline = cast("Diagnosis | None", comparison.trace), _headline(comparison)
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    sections = [
        tag("header", tag("h1", headline), _runs(comparison), class_=comparison.verdict),
        _origin(trace),
        *_charts(comparison),
        _map(trace),
        _first_differences(comparison),
        _settings(comparison),
        _other_metrics(comparison),
        tag("footer", f"megatron-det {__version__}"),
    ]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"{tag('title', headline)}<style>\n{style}</style></head>\n{tag('body', tag('main', sections))}</html>\n"
    )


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


def _runs(comparison: Comparison) -> Markup:
    lines = []
    for letter, run in (("A", comparison.a), ("B", comparison.b)):
        facts = [describe_steps(list(run.steps))]
        if guarantee := run.launch_at(comparison.steps[-1]).get("guarantee"):
            facts.append(f"guarantee: {guarantee}")
        if run.unfinished_because:
            facts.append(run.unfinished_because)
        lines.append(tag("p", _key(letter.lower(), letter), tag("code", run.path), " ", ", ".join(facts)))
    return tag("div", lines, class_="runs")


def _origin(trace: "Diagnosis | None") -> Markup | None:
    if not (trace and (origin := trace.origin)):
        return None
    place = {
        "step": f"{origin.step:,}",
        "rank": origin.rank,
        "microbatch": origin.microbatch,
        "module": origin.module or "(the whole model)",
        "phase": origin.phase,
        "cause": origin.cause,
    }
    facts = [tag("div", tag("dt", name), tag("dd", it)) for name, it in place.items() if it is not None]
    lists = [
        tag("div", tag("h3", title), tag("ul", [tag("li", line) for line in lines]))
        for title, lines in (("Evidence", origin.evidence), ("What to try", origin.advice))
        if lines
    ]
    return _section(
        "origin", "Origin", tag("dl", facts), tag("p", origin.summary), tag("div", lists, class_="pair")
    )


def _numeric_metrics(comparison: Comparison) -> list[str]:
    return [metric for metric in comparison.metrics if metric != "state"]


def _charts(comparison: Comparison) -> Iterable[Markup]:
    metrics, steps, mark = _numeric_metrics(comparison), comparison.steps, _first_step(comparison)
    if not metrics:
        return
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
        keys = [_key(each.style, shortened(each.name, 24)) for each in apart]
        keys += [_key("box band", "state differs")] * bool(bands)
        distance = _figure(title, keys, charts.distances(title, within[::-1], span, mark, bands))
        yield tag("section", _curve(comparison, metrics[0], span, suffix), distance, id=name, class_="pair")


def _where_the_state_differs(comparison: Comparison) -> list[tuple[int, int]]:
    """The digest has no distance, and often differs some steps before any metric does."""
    a, b = (_column(run, "state") for run in (comparison.a, comparison.b))
    stretches = itertools.groupby((step for step in a if step in b), key=lambda step: a[step] != b[step])
    found = (list(steps) for differs, steps in stretches if differs)
    return [(steps[0], steps[-1]) for steps in found]


def _whole_span(comparison: Comparison) -> tuple[int, int]:
    runs = (comparison.a.steps, comparison.b.steps)
    return min(map(min, runs)), max(map(max, runs))


def _curve(comparison: Comparison, metric: str, span: tuple[int, int], suffix: str = "") -> Markup:
    series = [
        Series(letter, letter.lower(), _within(_values(run, metric), span))
        for letter, run in (("A", comparison.a), ("B", comparison.b))
    ]
    chart = charts.curves(metric + suffix, series, span, _first_step(comparison))
    keys = [_key(each.style, each.name) for each in series]
    if not all(math.isfinite(value) for each in series for _, value in each.points):
        keys.append(_key("cross", "NaN or infinite"))
    return _figure(metric + suffix, keys, chart)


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


def _map(trace: "Diagnosis | None") -> Markup:
    title = "Modules by steps"
    if trace is None:
        return _section("map", title, _note("This needs a trace of both runs. Launch them with --trace."))
    spread, notes = trace.spread(module_map.MOST_ROWS, module_map.MOST_COLUMNS), list(map(_note, trace.notes))
    if not (spread.modules and spread.steps):
        return _section("map", title, notes or _note("The traces have no step in common."))
    shades = {**module_map.LEGEND, **({"origin": "origin"} if spread.origin_cell else {})}
    keys = [_key(f"box {shade}", text) for shade, text in shades.items()]
    return tag("section", _figure(title, keys, module_map.module_map(spread)), notes, id="map")


def _first_differences(comparison: Comparison) -> Markup:
    firsts = {each.metric: each for each in comparison.differences}
    rows: list[list[object]] = [
        [metric, f"{each.step:,}", tag("code", str(each.a)), tag("code", str(each.b)), each.distance]
        for metric, each in firsts.items()
    ]
    rows += [[metric, "never", None, None, None] for metric in comparison.metrics if metric not in firsts]
    notes = [
        f"Compared {describe_steps(comparison.steps)}, with a difference in {comparison.differing_steps:,}."
    ]
    if comparison.not_compared:
        notes.append(f"Not compared (measured, or in one run only): {', '.join(comparison.not_compared)}.")
    body = table(["metric", "first differs at step", "A", "B", "apart"], rows)
    return _section("metrics", "Metrics", body, _note(" ".join(notes)))


def _settings(comparison: Comparison) -> Markup:
    rows = [
        [
            kind,
            tag("code", name),
            *(tag("code", shortened(fingerprint.show(v), _LONGEST_VALUE)) for v in pair),
        ]
        for kind, entries in (("argument", comparison.arguments), ("platform", comparison.platform))
        for name, pair in entries.items()
    ]
    body = (
        table(["kind", "setting", "A", "B"], rows)
        if rows
        else _note("None, in the arguments or the platform.")
    )
    return _section("settings", "Differences in settings", body)


def _other_metrics(comparison: Comparison) -> Markup | None:
    metrics, span = _numeric_metrics(comparison), _whole_span(comparison)
    if len(metrics) < 2:
        return None
    figures = [_curve(comparison, metric, span) for metric in metrics[1:_MOST_CURVES]]
    left_out = _note(f"{len(metrics) - _MOST_CURVES} more are not drawn.") if metrics[_MOST_CURVES:] else None
    return tag("section", tag("div", figures, class_="pair"), left_out, id="other-metrics")


def _section(name: str, title: str, *body: object) -> Markup:
    return tag("section", tag("h2", title), *body, id=name)


def _figure(title: str, keys: Sequence[Markup], picture: Markup) -> Markup:
    return tag("figure", tag("figcaption", tag("h2", title), tag("div", list(keys))), picture)


def _key(style: str, text: str) -> Markup:
    return tag("span", tag("i", class_=style), text, class_="key")


def _note(text: str) -> Markup:
    return tag("p", text, class_="note")
