"""Finding the first place where two runs differ."""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from megatron_det.errors import InputError
from megatron_det.numerics.ulp import Distance, same_bits, ulp_distance
from megatron_det.records import fingerprint
from megatron_det.records.run import FORMAT_VERSION, Line, Run, Value
from megatron_det.text import printable

# The order in which a step computes them. Other metrics come after the loss.
_ORDER = {"lm loss": 0, "grad-norm": 2, "num-zeros": 3, "params-norm": 4, "state": 5}
_MEASURED = re.compile(r"(^|[-_/ ])(time|throughput|mem|memory)($|[-_/ ])")


def is_measurement(metric: str) -> bool:
    """Whether the metric is a time or an amount of memory, which never repeats."""
    return bool(_MEASURED.search(metric.lower()))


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
    """The steps that both runs have."""
    metrics: list[str]
    not_compared: list[str]
    differences: list[Difference]
    """The first difference in each metric, earliest first."""
    differing_steps: int
    arguments: dict[str, tuple[Any, Any]]
    platform: dict[str, tuple[Any, Any]]
    trace: TraceFindings | None = None
    """What the traces show. `compare_with_traces` fills it in."""

    @property
    def origin(self) -> Origin | None:
        return self.trace.origin if self.trace else None

    @property
    def first(self) -> Difference | None:
        return self.differences[0] if self.differences else None

    @property
    def verdict(self) -> str:
        """One of "identical", "differs", and "incomplete": no difference, but a run did not finish."""
        if self.differences or self.origin:
            return "differs"
        return "identical" if self.a.finished and self.b.finished else "incomplete"

    @property
    def identical(self) -> bool:
        return self.verdict == "identical"

    def steps_to_trace(self) -> tuple[int, int]:
        """From just after the last state that both runs share, to their first difference."""
        last = self.first.step if self.first else self.steps[-1]
        runs = self.a, self.b
        equal = (s for s in reversed(self.steps) if s < last and all("state" in r.steps[s] for r in runs))
        return next(equal, self.steps[0] - 1) + 1, last

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "verdict": self.verdict,
            "identical": self.identical,
            "first_difference": self.first and self.first.to_json(),
            "origin": self.origin and self.origin.to_json(),
            "trace": self.trace and self.trace.to_json(),
            "differences": [difference.to_json() for difference in self.differences],
            "steps": {**_span(self.steps), "differing": self.differing_steps},
            "metrics": self.metrics,
            "not_compared": self.not_compared,
            "runs": {
                name: {"path": str(run.path), "finished": run.finished, "steps": _span(list(run.steps))}
                for name, run in (("a", self.a), ("b", self.b))
            },
            "arguments": {name: {"a": a, "b": b} for name, (a, b) in self.arguments.items()},
            "platform": {name: {"a": a, "b": b} for name, (a, b) in self.platform.items()},
        }

    def __str__(self) -> str:
        compared = describe_steps(self.steps)
        if self.first:
            lines = [f"The runs differ, first at step {self.first.step} in {self.first.metric}."]
            lines += [f"  step {difference.step}, {difference}" for difference in self.differences]
            lines.append(f"Compared {compared}, with a difference in {self.differing_steps}.")
        elif self.origin:
            lines = [f"The runs differ in their traces, though their records agree over {compared}."]
        elif self.identical:
            lines = [f"The runs are bit-identical over {compared}: {', '.join(self.metrics)}."]
        else:
            lines = [f"Incomplete: nothing differs over {compared}, but a run did not finish."]
        if self.trace:
            lines += self.trace.lines()
        for run in (self.a, self.b):
            if not run.finished:
                lines.append(f"{run.path} {run.unfinished_because}.")
            if len(run.steps) > len(self.steps):
                lines.append(f"{run.path} has {describe_steps(list(run.steps))}; the rest were not compared.")
        if self.not_compared:
            lines.append(f"Not compared (measured, or in one run only): {', '.join(self.not_compared)}.")
        for title, entries in (("Arguments", self.arguments), ("Platform", self.platform)):
            if entries:
                lines.append(f"{title}, {self.a.path} against {self.b.path}:")
            for name, (a, b) in entries.items():
                lines.append(f"  {name}: {fingerprint.show(a)} against {fingerprint.show(b)}")
        return printable(lines)


def compare_runs(a: Run, b: Run) -> Comparison:
    """Compare every step and metric that both runs have. Nothing in common is an `InputError`."""
    steps = [step for step in a.steps if step in b.steps]
    if not steps:
        raise InputError(
            f"the runs have no step in common: {a.path} has {describe_steps(list(a.steps))}, and {b.path} "
            f"has {describe_steps(list(b.steps))}. Compare runs that overlap."
        )
    seen: set[str] = set()
    shared: set[str] = set()
    firsts: dict[str, Difference] = {}
    differing_steps = 0
    for step in steps:
        left, right = a.steps[step], b.steps[step]
        seen.update(left, right)
        shared.update(left.keys() & right.keys())
        found = list(line_differences(step, left, right))
        differing_steps += bool(found)
        for difference in found:
            firsts.setdefault(difference.metric, difference)
    metrics = [metric for metric in in_order(shared) if not is_measurement(metric)]
    if not metrics:
        raise InputError(
            f"{a.path} and {b.path} have no metric in common at any step. Record the same metrics in both."
        )

    step = next((difference.step for difference in firsts.values()), steps[-1])
    launches = a.launch_at(step), b.launch_at(step)
    return Comparison(
        a,
        b,
        steps,
        metrics,
        in_order(seen.difference(metrics)),
        list(firsts.values()),
        differing_steps,
        fingerprint.differences(*map(_settings, launches)),
        fingerprint.differences(*(launch.get("platform") or {} for launch in launches)),
    )


def describe_steps(steps: list[int]) -> str:
    if len(steps) < 2:
        return f"step {steps[0]}" if steps else "no steps"
    return f"{len(steps)} steps ({steps[0]} to {steps[-1]})"


def _span(steps: list[int]) -> dict[str, int]:
    return {"first": steps[0], "last": steps[-1], "count": len(steps)}


def in_order(metrics: Iterable[str]) -> list[str]:
    return sorted(metrics, key=lambda metric: (_ORDER.get(metric, 1), metric))


def _settings(launch: dict[str, Any]) -> dict[str, Any]:
    settings = {name: launch.get(name) for name in ("guarantee", "ranks")}
    return {**settings, **(launch.get("arguments") or {}), "run_dir": None}
