"""Where the extra time goes: two profiles side by side."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

STEP = "step"
"""The range around a whole step."""


class Cost(NamedTuple):
    seconds: float
    calls: int


Costs = dict[tuple[str, str], Cost]
"""By kind ("range", "op" or "kernel") and name."""


@dataclasses.dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    extra_seconds: float
    seconds: float
    calls: int
    default_seconds: float
    default_calls: int


def add_up(rows: Iterable[tuple[str, str, float, int]]) -> Costs:
    costs: Costs = {}
    for kind, name, seconds, calls in rows:
        before = costs.get((kind, name), Cost(0.0, 0))
        costs[kind, name] = Cost(before.seconds + seconds, before.calls + calls)
    return costs


def least(profiles: Sequence[Costs]) -> Costs:
    """Each name's cheapest showing, since other work on the machine only ever adds time."""
    names = dict.fromkeys(name for profile in profiles for name in profile)
    return {name: min(profile.get(name, Cost(0.0, 0)) for profile in profiles) for name in names}


def leaderboard(default: Costs, other: Costs, top: int) -> list[Entry]:
    """Of each kind, the `top` names that take the most time beyond default mode's."""
    entries = []
    for (kind, name), cost in other.items():
        base = default.get((kind, name), Cost(0.0, 0))
        if cost.seconds > base.seconds:
            entries.append(Entry(kind, name, cost.seconds - base.seconds, *cost, *base))
    entries.sort(key=lambda entry: (-entry.extra_seconds, entry.name))
    return [
        entry
        for kind in ("range", "op", "kernel")
        for entry in [entry for entry in entries if entry.kind == kind][:top]
    ]
