"""Comparisons for the report's tests: made-up records, and a stand-in for a diagnosis."""

import dataclasses
import types
from pathlib import Path

from megatron_det.records.compare import compare_runs
from megatron_det.records.run import Run
from megatron_det.trace.origin import Origin
from megatron_det.trace.spread import Spread

MARKUP = '</title></svg><script>document.title="ran"</script><img src=x onerror="alert(1)">&amp;'


def run(losses, name="run", metric="lm loss", **header):
    steps = {step: {metric: loss, "num-zeros": 0} for step, loss in enumerate(losses, start=1)}
    return Run(Path(name), {"status": "finished", **header}, steps)


def compare(a, b):
    return compare_runs(run(a, "a"), run(b, "b"))


def with_trace(comparison, modules, step):
    """In the map, the middle module differs at `step`, and every module after it."""

    def spread(max_rows, max_columns):
        names, width = modules[:max_rows], -(-len(comparison.steps) // max_columns)
        spans = [(first, first + width - 1) for first in comparison.steps[::width]]
        cell = len(names) // 2, (step - 1) // width
        differing = [
            [6 if column > cell[1] else int((row, column) == cell) for column in range(len(spans))]
            for row in range(len(names))
        ]
        return Spread(names, spans, [[6] * len(spans) for _ in names], differing, cell)

    name = modules[len(modules) // 2]
    origin = Origin(step, 3, name, "forward", 0, "kernel", f"{name} differs.", [name], [name])
    return dataclasses.replace(
        comparison, trace=types.SimpleNamespace(origin=origin, notes=[name], spread=spread)
    )


def full_of_markup():
    """Everything that a run can name is markup."""
    a, b = (
        run(losses, MARKUP, MARKUP, guarantee=MARKUP, arguments={MARKUP: value}, platform={"gpu": value})
        for losses, value in (([3.0, 2.0, 1.0], MARKUP), ([3.0, 2.5, 1.5], "\ud800\u202e"))
    )
    return with_trace(compare_runs(a, b), [MARKUP, MARKUP], 2)
