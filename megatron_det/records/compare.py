"""Finding the first place where two runs differ."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, Protocol

from megatron_det.errors import InputError
from megatron_det.numerics.ulp import Distance, same_bits, ulp_distance
from megatron_det.records import coverage, fingerprint
from megatron_det.records.metrics import DATA, FORWARD_DATA, STATE, in_order, is_evaluation, is_measurement
from megatron_det.records.run import FINISHED, FORMAT_VERSION, Run
from megatron_det.records.steps import Line, Value, describe_steps, paired
from megatron_det.text import count_of, printable


@dataclasses.dataclass(frozen=True)
class Difference:
    step: int
    metric: str
    a: Value
    b: Value

    @property
    def distance(self) -> Distance | None:
        return None if isinstance(self.a, str) or isinstance(self.b, str) else ulp_distance(self.a, self.b)

    def to_json(self) -> dict[str, Any]:
        ulps, width = self.distance or (None, None)
        a, b = (str(v) if isinstance(v, float) and not math.isfinite(v) else v for v in (self.a, self.b))
        return {"step": self.step, "metric": self.metric, "a": a, "b": b, "ulps": ulps, "width": width}

    def __str__(self) -> str:
        apart = f" ({self.distance} apart)" if self.distance else ""
        return f"{self.metric}: {self.a} against {self.b}{apart}"


def line_differences(step: int, a: Line, b: Line) -> Iterator[Difference]:
    """The metrics that both lines have, with other bits, in the order in which a step computes them."""
    if a == b and 0 not in a.values():
        return
    for metric in in_order(a.keys() & b.keys()):
        x, y = a[metric], b[metric]
        same = x == y if isinstance(x, str) or isinstance(y, str) else same_bits(x, y)
        if not same and not is_measurement(metric):
            yield Difference(step, metric, x, y)


class Origin(Protocol):
    """Where a difference began."""

    @property
    def step(self) -> int: ...
    def to_json(self) -> dict[str, Any]: ...


class TraceFindings(Protocol):
    """What two runs' traces add to the comparison of their records."""

    notes: list[str]

    @property
    def origin(self) -> Origin | None: ...
    def to_json(self) -> dict[str, Any]: ...
    def lines(self) -> list[str]: ...


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `diff` prints: `str()` for people, `to_json()` for programs."""

    a: Run
    b: Run
    steps: list[int]
    """The steps at which something was compared."""
    metrics: list[str]
    not_compared: list[str]
    """The metrics that were compared at no step."""
    differences: list[Difference]
    """The first difference in each metric, earliest first."""
    differing_steps: int
    arguments: dict[str, tuple[Any, Any]]
    platform: dict[str, tuple[Any, Any]]
    trace: TraceFindings | None = None
    """What the traces show. `compare_with_traces` fills it in."""
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    """The number of steps at which each of `metrics` was compared."""
    left_out: list[coverage.LeftOut] = dataclasses.field(default_factory=list)
    """Every sample that only one run has, measurements aside."""
    notes: list[str] = dataclasses.field(default_factory=list)
    """Sentences on all that limits the verdict, `left_out` included. They belong wherever it is shown."""

    @property
    def origin(self) -> Origin | None:
        return self.trace.origin if self.trace else None

    @property
    def first(self) -> Difference | None:
        return self.differences[0] if self.differences else None

    @property
    def verdict(self) -> str:
        """One of "identical", "differs", and "incomplete": no difference, but a record is not whole."""
        if self.differences or self.origin:
            return "differs"
        return "identical" if self.a.finished and self.b.finished else "incomplete"

    @property
    def identical(self) -> bool:
        return self.verdict == "identical"

    @property
    def incomplete_because(self) -> str:
        ended = all(run.header.get("status") == FINISHED for run in (self.a, self.b))
        return "a record is not whole" if ended else "a run did not finish"

    @property
    def same_data(self) -> bool | None:
        """Whether the runs had the same microbatches, up to their first difference. None if a record does not say."""
        step = self.first.step if self.first else self.steps[-1]
        if not all(isinstance(run.steps[step].get(DATA), str) for run in (self.a, self.b)):
            return None
        return not self.first or self.first.metric not in (DATA, FORWARD_DATA)

    @property
    def about_the_data(self) -> str | None:
        if not self.first or self.same_data is None:
            return None
        if self.same_data:
            return "The data was the same up to that point."
        return (
            "The data differed: that step consumed other microbatches. Check the dataset, its shuffle, the "
            "tokenizer, the batch sizes and any rollout."
        )

    def steps_to_trace(self) -> tuple[int, int]:
        """From just after the last state that both runs share, to their first difference."""
        last = self.first.step if self.first else self.steps[-1]
        runs = self.a, self.b
        equal = (s for s in reversed(self.steps) if s < last and all(STATE in r.steps[s] for r in runs))
        first = next(equal, self.steps[0] - 1) + 1
        if first == self.steps[0] and all(map(is_evaluation, self.a.steps[first])):
            first += 1  # an evaluation before the first step, of which there is no trace
        return first, max(first, last)

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "verdict": self.verdict,
            "identical": self.identical,
            "first_difference": self.first and self.first.to_json(),
            "same_data": self.same_data,
            "origin": self.origin and self.origin.to_json(),
            "trace": self.trace and self.trace.to_json(),
            "differences": [difference.to_json() for difference in self.differences],
            "steps": {
                "first": self.steps[0],
                "last": self.steps[-1],
                "count": len(self.steps),
                "differing": self.differing_steps,
            },
            "metrics": self.metrics,
            "compared_steps": self.counts,
            "not_compared": self.not_compared,
            "left_out": [each.to_json() for each in self.left_out],
            "notes": self.notes,
            "runs": {
                name: {"path": str(run.path), "finished": run.finished, "steps": run.span.to_json()}
                for name, run in (("a", self.a), ("b", self.b))
            },
            "arguments": {name: {"a": a, "b": b} for name, (a, b) in self.arguments.items()},
            "platform": {name: {"a": a, "b": b} for name, (a, b) in self.platform.items()},
        }

    def __str__(self) -> str:
        compared = describe_steps(self.steps)
        if self.first:
            lines = [f"The runs differ, first at step {self.first.step} in {self.first.metric}."]
            lines += filter(None, [self.about_the_data])
            lines += [f"  step {difference.step}, {difference}" for difference in self.differences]
            lines.append(f"Compared {compared}, with a difference in {self.differing_steps}.")
        elif self.origin:
            lines = [f"The runs differ in their traces, though their records agree over {compared}."]
        elif self.identical:
            names = (
                f"{metric} (at {count_of(count, 'step')})" if count < len(self.steps) else metric
                for metric, count in self.counts.items()
            )
            lines = [f"The runs are bit-identical over {compared}: {', '.join(names)}."]
        else:
            lines = [f"Incomplete: nothing differs over {compared}, but {self.incomplete_because}."]
        if self.trace:
            lines += self.trace.lines()
        lines += self.notes
        for title, entries in (("Arguments", self.arguments), ("Platform", self.platform)):
            if entries:
                lines.append(f"{title}, {self.a.path} against {self.b.path}:")
            for name, (a, b) in entries.items():
                lines.append(f"  {name}: {fingerprint.show(a)} against {fingerprint.show(b)}")
        return printable(lines)


def compare_runs(a: Run, b: Run) -> Comparison:
    """Compare every step and metric that both runs have. Nothing in common is an `InputError`."""
    steps, seen = [], coverage.Coverage(str(a.path), str(b.path))
    firsts: dict[str, Difference] = {}
    differing_steps = 0
    for step, left, right in paired(a.steps, b.steps):
        if seen.add(step, left, right):
            steps.append(step)
            found = list(line_differences(step, left, right))
            differing_steps += bool(found)
            for difference in found:
                firsts.setdefault(difference.metric, difference)
    if not steps and not any(step in b.steps for step in a.steps):
        raise InputError(
            f"the runs have no step in common: {a.path} has {a.span}, and {b.path} has {b.span}. "
            "Compare runs that overlap."
        )
    if not steps:
        raise InputError(
            f"{a.path} and {b.path} have no metric in common at any step. Record the same metrics in both."
        )

    at_the_end = a.span.last == b.span.last
    late = list(line_differences(a.span.last, a.final, b.final)) if at_the_end and not firsts else []
    firsts.update({each.metric: each for each in late})
    differing_steps += bool(late)

    metrics, left_out = in_order(seen.compared), seen.left_out()
    recorded = {*metrics, *(each.metric for each in left_out)}
    notes = [*_about_the_records(a, b), *coverage.describe_not_finite(seen.not_finite)]
    notes += [*coverage.describe_left_out(left_out), *coverage.describe_digests(recorded)]
    notes += [coverage.CAUSES[each.metric] for each in late]
    if at_the_end and a.finished and b.finished and bool(a.final) != bool(b.final):
        notes.append(
            f"Not compared: the state when training ended, which only {(a if a.final else b).path} has."
        )
    if seen.measured:
        notes.append(f"Not compared: {', '.join(in_order(seen.measured))} (time or memory).")
    step = next((difference.step for difference in firsts.values()), steps[-1])
    launches = a.launch_at(step), b.launch_at(step)
    return Comparison(
        a,
        b,
        steps,
        metrics,
        in_order((recorded | seen.measured).difference(metrics)),
        list(firsts.values()),
        differing_steps,
        fingerprint.differences(*map(_settings, launches)),
        fingerprint.differences(*(launch.get("platform") or {} for launch in launches)),
        counts={metric: seen.compared[metric] for metric in metrics},
        left_out=left_out,
        notes=notes,
    )


def _about_the_records(a: Run, b: Run) -> Iterator[str]:
    for run, other in ((a, b), (b, a)):
        if not run.finished:
            yield f"{run.path} {run.unfinished_because}."
        yield from run.notes
        if run.span.to_json() != other.span.to_json():
            yield f"{run.path} has {run.span}."
        if run.traced and not other.traced:
            yield f"Not compared: the trace, which only {run.path} has."
    # Two launches that were given one --run-dir in the same second are far rarer than a copy.
    if a.path != b.path and a.header == b.header and (a.header.get("arguments") or {}).get("run_dir"):
        yield "The records have the same --run-dir and the same times, so one seems to be a copy of the other."


def _settings(launch: dict[str, Any]) -> dict[str, Any]:
    settings = {name: launch.get(name) for name in ("guarantee", "ranks")}
    return {**settings, **(launch.get("arguments") or {}), "run_dir": None}
