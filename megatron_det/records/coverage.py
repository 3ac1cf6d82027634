"""What a comparison left out, and what weakens what it did compare."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from megatron_det.records.metrics import (
    AUX_STATE,
    DIGESTS,
    FINAL_STATE,
    OTHER_MODULES,
    STATE,
    in_order,
    is_measurement,
)
from megatron_det.records.steps import Line, Span, Value

CAUSES = {
    FINAL_STATE: "Every step agrees, so the program changed the model or the optimizer after its last step.",
    OTHER_MODULES: "A module that no optimizer updates, such as an average of the weights, ends with other values.",
}
"""What a difference means that shows only when training has ended."""


@dataclasses.dataclass(frozen=True)
class LeftOut:
    """A metric's samples that only one side has."""

    metric: str
    only_in: str
    """The side's key in a JSON report."""
    source: str
    steps: Span

    def to_json(self) -> dict[str, Any]:
        return {"metric": self.metric, "only_in": self.only_in, "steps": self.steps.to_json()}


def describe_left_out(left_out: Iterable[LeftOut]) -> list[str]:
    """A line for each metric. Those that share their steps share a line."""
    names = collections.defaultdict(list)
    for each in left_out:
        names[f"at {each.steps}, which only {each.source} has"].append(each.metric)
    return [f"Not compared: {', '.join(metrics)} {where}." for where, metrics in names.items()]


def is_finite(value: Value) -> bool:
    return type(value) is not float or value - value == 0


def describe_not_finite(steps: Mapping[str, Span]) -> list[str]:
    """`steps` has those at which each metric is NaN or infinite on every side."""
    names = collections.defaultdict(list)
    for metric in in_order(steps):
        if steps[metric]:
            names[str(steps[metric])].append(metric)
    return [
        f"NaN or infinite: {', '.join(metrics)} at {where}. Such values match whatever led to them."
        for where, metrics in names.items()
    ]


def describe_digests(recorded: Iterable[str]) -> list[str]:
    """What a verdict cannot cover, because no side has its digest."""
    absent = set(DIGESTS).difference(recorded)
    if STATE in absent:
        return ["Not compared: the weights and the optimizer's state, since neither side has their digest."]
    if AUX_STATE in absent:
        return [
            f"Not compared: buffers, step counters and the loss scale, since neither side has {AUX_STATE}."
        ]
    return []


class Coverage:
    """Counts, over the pairs of lines that it is given, what is on both sides and what is on one."""

    def __init__(self, a: str, b: str) -> None:
        self._sources = {"a": a, "b": b}
        self._alone: dict[tuple[str, str], Span] = collections.defaultdict(Span)
        self.compared: dict[str, int] = collections.defaultdict(int)
        """For each metric, the number of steps."""
        self.measured: set[str] = set()
        self.not_finite: dict[str, Span] = collections.defaultdict(Span)

    def add(self, step: int, a: Line, b: Line) -> bool:
        """Whether the lines have anything to compare."""
        any_shared = False
        for metric, value in a.items():
            if is_measurement(metric):
                self.measured.add(metric)
            elif metric not in b:
                self._alone[metric, "a"].add(step)
            else:
                any_shared = True
                self.compared[metric] += 1
                if not is_finite(value) and not is_finite(b[metric]):
                    self.not_finite[metric].add(step)
        for metric in b.keys() - a.keys():
            if is_measurement(metric):
                self.measured.add(metric)
            else:
                self._alone[metric, "b"].add(step)
        return any_shared

    def left_out(self) -> list[LeftOut]:
        return [
            LeftOut(metric, side, source, self._alone[metric, side])
            for side, source in self._sources.items()
            for metric in in_order(metric for metric, its_side in self._alone if its_side == side)
        ]
