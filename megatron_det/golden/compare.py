"""Comparing a run's metrics with golden values."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from megatron_det.errors import InputError
from megatron_det.golden.coverage import cannot_have, is_due
from megatron_det.golden.sources import is_loss
from megatron_det.golden.values import Metrics, Series, as_sample
from megatron_det.numerics.ulp import same_bits, to_float32, ulp_distance
from megatron_det.records import coverage
from megatron_det.records.compare import Difference
from megatron_det.records.metrics import DIGESTS, in_order, is_measurement
from megatron_det.records.run import FORMAT_VERSION
from megatron_det.records.steps import Span, Value, describe_steps
from megatron_det.text import printable

BITS, FLOAT32, DECIMALS, APPROXIMATE = "bit-exact", "float32", "five-decimals", "approximate"
# From the strongest to the weakest.
_PHRASES = {
    BITS: "bit for bit",
    FLOAT32: "bit for bit as float32, which is all that TensorBoard holds",
    DECIMALS: 'at five decimals, not bit for bit, because a file lacks "value_precision": "full"',
    APPROXIMATE: "approximately, not bit for bit",
}
# A count that is often 0, and the settings that Megatron logs beside its results.
_NO_EVIDENCE = ("num-zeros", "learning-rate", "batch-size", "loss-scale", "world-size")


def tolerance(metric: str) -> float:
    """The relative error that an approximate comparison allows. Megatron-LM's, for losses and zero counts."""
    return 0.05 if is_loss(metric) or metric == "params-norm" else 0.2


@dataclasses.dataclass(frozen=True)
class MetricResult:
    metric: str
    precision: str
    steps: list[int]
    """The steps that both sides have."""
    missing: list[int]
    differences: list[Difference]
    """`a` is the golden value. Both are as they were compared: narrowed or rounded."""
    outliers_allowed: int = 0
    unrecorded: Sequence[int] = ()
    """The run's steps that had to have a golden value, and have none."""

    @property
    def holds(self) -> bool:
        return not self.missing and not self.unrecorded and len(self.differences) <= self.outliers_allowed

    def to_json(self) -> dict[str, Any]:
        first = None
        if self.differences:
            first = self.differences[0].to_json()
            first |= {"golden": first.pop("a"), "actual": first.pop("b")}
            if self.precision == DECIMALS:
                first["ulps"], first["width"] = self._distance() or (None, None)
        return {
            "holds": self.holds,
            "precision": self.precision,
            "steps": len(self.steps),
            "missing_steps": self.missing,
            "unrecorded_steps": list(self.unrecorded),
            "differing_steps": len(self.differences),
            "first_difference": first,
        }

    def _distance(self) -> Any:
        """Of rounded values, whose float64 bits mean nothing."""
        first = self.differences[0]
        if isinstance(first.a, float) and isinstance(first.b, float):
            return ulp_distance(to_float32(first.a), to_float32(first.b))
        return first.distance

    def __str__(self) -> str:
        parts = []
        if self.differences:
            first = self.differences[0]
            distance = self._distance() if self.precision == DECIMALS else first.distance
            about = "about " if self.precision == DECIMALS and isinstance(first.a, float) else ""
            beyond = f" by over {tolerance(self.metric):.0%}" if self.precision == APPROXIMATE else ""
            parts.append(
                f"first differs{beyond} at step {first.step}: golden {first.a}, actual {first.b}"
                + (f" ({about}{distance} apart)" if distance else "")
                + f"; {len(self.differences)} of {len(self.steps)} steps differ"
                + (", which is allowed" if len(self.differences) <= self.outliers_allowed else "")
            )
        if self.missing:
            parts.append(f"missing at {describe_steps(self.missing)}" if self.steps else "missing")
        if self.unrecorded:
            parts.append(f"no golden values at {describe_steps(self.unrecorded)}")
        how = f"within {tolerance(self.metric):.0%}" if self.precision == APPROXIMATE else "equal"
        return f"{self.metric}: {'; '.join(parts) or f'{how} over {describe_steps(self.steps)}'}"


@dataclasses.dataclass(frozen=True)
class GoldenComparison:
    """What `golden compare` prints: `str()` for people, `to_json()` for programs."""

    golden: Metrics
    actual: Metrics
    results: list[MetricResult]
    notes: list[str]
    left_out: Sequence[coverage.LeftOut] = ()
    """Every sample that only one side has and that fails nothing, measurements aside."""

    @property
    def holds(self) -> bool:
        unfinished = self.golden.unfinished_because or self.actual.unfinished_because
        return not unfinished and all(result.holds for result in self.results)

    @property
    def precision(self) -> str:
        """The weakest at which any metric was compared."""
        return max((result.precision for result in self.results), key=list(_PHRASES).index)

    @property
    def verdict(self) -> str:
        if self.holds:
            partly = ", except for what was not compared" * bool(self.left_out)
            return f"{self.actual.source} matches {self.golden.source} {_PHRASES[self.precision]}{partly}."
        if all(len(result.differences) <= result.outliers_allowed for result in self.results):
            return f"{self.actual.source} is INCOMPLETE against {self.golden.source}: evidence is missing."
        return f"{self.actual.source} DIFFERS from {self.golden.source}, compared {_PHRASES[self.precision]}."

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "holds": self.holds,
            "precision": self.precision,
            "golden": self.golden.source,
            "actual": self.actual.source,
            "metrics": {result.metric: result.to_json() for result in self.results},
            "left_out": [each.to_json() for each in self.left_out],
            "notes": self.notes,
        }

    def __str__(self) -> str:
        lines = [self.verdict, *(f"  {result}" for result in self.results), *self.notes]
        return printable(lines)


def compare_golden(
    golden: Metrics,
    actual: Metrics,
    *,
    metrics: Sequence[str] | None = None,
    approximate: bool = False,
    whole: bool = False,
) -> GoldenComparison:
    """Hold `actual` to every sample of `golden`, or of its `metrics`. Nothing to compare is an `InputError`.

    With `whole`, those metrics' golden values must also cover all of `actual`, at their own interval.
    """
    notes = [*golden.notes, *actual.notes]
    notes += [f"{m.source} {m.unfinished_because}." for m in (golden, actual) if m.unfinished_because]
    results, skipped, left_out, not_finite = [], {}, [], {}
    for name in in_order({*golden.series, *actual.series, *(metrics or ())}):
        expected, found = (side.series.get(name, Series({})) for side in (golden, actual))
        if reason := _reason_to_skip(name, golden, actual, metrics, approximate):
            skipped[name] = reason
            if not is_measurement(name) and bool(expected.values) != bool(found.values):
                side, source = ("golden", golden.source) if expected.values else ("actual", actual.source)
                left_out.append(coverage.LeftOut(name, side, source, Span(expected.values or found.values)))
            continue
        if expected.by_position and 0 not in found.values:
            expected = _on_steps_of(found, expected)
            notes.append(f"{name} is a list from position 0, which was taken as the first sample logged.")
        result = _compare(name, expected, found, approximate)
        alone = [step for step in found.values if step not in expected.values]
        if whole:
            result = dataclasses.replace(result, unrecorded=list(filter(is_due(expected), alone)))
        if alone and not result.unrecorded:
            left_out.append(coverage.LeftOut(name, "actual", actual.source, Span(alone)))
        not_finite[name] = Span(
            step
            for step in result.steps
            if not coverage.is_finite(expected.values[step]) and not coverage.is_finite(found.values[step])
        )
        results.append(result)
    if not results:
        raise InputError(
            f"{golden.source} leaves nothing to compare ({_listed(skipped) or 'no metrics'}). "
            "Record a loss, a norm or a count."
        )
    if not metrics and all(result.metric in _NO_EVIDENCE for result in results):
        raise InputError(
            f"{golden.source} leaves only {', '.join(result.metric for result in results)} to compare, which "
            "runs with other weights can share. Record a loss too, or ask for this alone with --metric."
        )
    notes += coverage.describe_not_finite(not_finite)
    if skipped:
        notes.append(f"Not compared: {_listed(skipped)}.")
    notes += coverage.describe_left_out(each for each in left_out if each.metric not in skipped)
    notes += coverage.describe_digests([*golden.series, *actual.series])
    return GoldenComparison(golden, actual, results, notes, left_out)


def _reason_to_skip(
    name: str, golden: Metrics, actual: Metrics, metrics: Sequence[str] | None, approximate: bool
) -> str | None:
    if is_measurement(name):
        return "time or memory"
    if name in DIGESTS and approximate:
        return "a digest is never near"
    if not golden.series.get(name, Series({})).values:
        is_emptied = name in golden.series and actual.series.get(name, Series({})).values
        if name in metrics if metrics else is_emptied:
            raise InputError(
                f"{golden.source} has no samples of {name}, so there is nothing to compare it with. "
                "Record it again with that metric, or name the others with --metric."
            )
        return "no golden samples"
    if metrics and name not in metrics:
        return "not asked for"
    return cannot_have(actual, name)


def _listed(reasons: dict[str, str]) -> str:
    return "; ".join(
        f"{', '.join(name for name in reasons if reasons[name] == reason)} ({reason})"
        for reason in dict.fromkeys(reasons.values())
    )


def _on_steps_of(found: Series, expected: Series) -> Series:
    steps = list(found.values) or [1]
    values = {
        steps[position] if position < len(steps) else steps[-1] + position + 1 - len(steps): value
        for position, value in expected.values.items()
    }
    return dataclasses.replace(expected, values=values)


def _compare(name: str, expected: Series, found: Series, approximate: bool) -> MetricResult:
    sides = (expected, found)
    if approximate:
        precision = APPROXIMATE
    elif any(side.rounded for side in sides):
        precision = DECIMALS
    else:
        precision = FLOAT32 if any(side.float32 for side in sides) else BITS
    steps = [step for step in expected.values if step in found.values]
    differences = []
    for step in steps:
        if pair := _mismatch(name, precision, sides, expected.values[step], found.values[step]):
            differences.append(Difference(step, name, *pair))
    # As in Megatron-LM, a run that need not repeat may stray at one step in a hundred. Never to a NaN.
    finite = all(isinstance(d.b, int | float) and coverage.is_finite(d.b) for d in differences)
    outliers = min(max(len(steps) // 100, 1), 50, len(steps) // 2) if approximate and finite else 0
    missing = [step for step in expected.values if step not in found.values]
    return MetricResult(name, precision, steps, missing, differences, outliers)


def _mismatch(
    name: str, precision: str, sides: tuple[Series, Series], a: Value, b: Value
) -> tuple[Value, Value] | None:
    if isinstance(a, str) or isinstance(b, str):
        return None if a == b else (a, b)
    if precision == FLOAT32:
        a, b = as_sample(name, to_float32(a)), as_sample(name, to_float32(b))
    if same_bits(a, b):
        return None
    if precision == APPROXIMATE and math.isfinite(a) and abs(a - b) <= tolerance(name) * abs(a):
        return None
    if precision == DECIMALS:
        # Megatron-LM rounds what TensorBoard has already narrowed, which shows in a count above 2**24.
        left, right = (
            {round(value, 5), round(value if side.rounded else to_float32(value), 5)}
            for side, value in zip(sides, (a, b), strict=True)
        )
        return None if left & right else (round(a, 5), round(b, 5))
    return a, b
