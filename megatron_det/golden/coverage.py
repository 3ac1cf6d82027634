"""Which samples golden values, and what they are compared with, are expected to have."""

import bisect
import collections
import itertools
from collections.abc import Callable, Mapping

from megatron_det.golden.values import Metrics, Series
from megatron_det.records import coverage
from megatron_det.records.metrics import AUX_STATE, DIGESTS, STATE, in_order, is_evaluation
from megatron_det.records.steps import Span


def cannot_have(actual: Metrics, metric: str) -> str | None:
    """Why a source of this kind never has the metric. Any other absence is missing evidence."""
    if metric in actual.series:
        return None
    if actual.from_tensorboard and (metric in DIGESTS or is_evaluation(metric)):
        return "only a run record has it"
    is_older = STATE in actual.series and AUX_STATE not in actual.series
    if (
        is_older
        and not any(map(is_evaluation, actual.series))
        and (metric == AUX_STATE or is_evaluation(metric))
    ):
        return f"{actual.source} is from a release that did not record it"
    return None


def is_due(golden: Series) -> Callable[[int], bool]:
    """Whether a step without a golden sample should have one. Megatron-LM often keeps every fifth step.

    The interval is the commonest one between the samples, and two samples are too few to show any.
    """
    steps = list(golden.values)
    intervals = collections.Counter(b - a for a, b in itertools.pairwise(steps))
    interval = min(intervals, key=lambda each: (-intervals[each], each)) if len(steps) > 2 else 1
    return lambda step: abs(step - steps[max(bisect.bisect(steps, step) - 1, 0)]) >= interval


def describe_recorded(series: Mapping[str, Series], steps: int, source: Metrics) -> list[str]:
    """What a golden file of these series, with so many steps among them, will not catch."""
    partial = collections.defaultdict(list)
    for name in in_order(series):
        if len(series[name].values) < steps:
            partial[str(Span(series[name].values))].append(name)
    notes = [f"Only at {where}: {', '.join(names)}." for where, names in partial.items()]
    notes += coverage.describe_not_finite(
        {
            name: Span(step for step, value in one.values.items() if not coverage.is_finite(value))
            for name, one in series.items()
        }
    )
    if others := in_order(source.series.keys() - series.keys()):
        notes.append(f"Not recorded: {', '.join(others)}.")
    if STATE not in series:
        notes.append(f"Without {STATE}, these values do not cover the weights or the optimizer's state.")
    return notes
