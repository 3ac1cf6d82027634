"""From the ranks' samples to ratios, their spread and the gate's verdict. Nothing here imports torch."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any

from megatron_det.bench.leaderboard import Costs, Entry, add_up, leaderboard, least
from megatron_det.bench.plan import Plan

DEFAULT_LIMIT = 1.35
"""The limit of Megatron-LM's own gate."""
SHORTEST_STEP = 0.5
"""Seconds. Below this, fixed costs weigh more than they do in real training."""


@dataclasses.dataclass(frozen=True)
class Ratio:
    value: float
    low: float | None = None
    high: float | None = None
    confidence: float | None = None
    """The chance that the interval holds the true median, if the rounds are independent."""


@dataclasses.dataclass(frozen=True)
class Row:
    """One variant of one recipe, against default mode."""

    recipe: str
    variant: str
    seconds: float | None
    default_seconds: float | None
    ratio: Ratio | None
    holds: bool | None
    """Whether the ratio is within the limit. None where the gate does not apply."""
    leaderboard: list[Entry]
    extra_bytes_per_parameter: dict[str, float] | None = None
    """Between steps ("held") and at a step's "peak", on the rank where it is most."""
    scratch_bytes: int | None = None
    """What the fixed-order collectives keep besides, up to MEGATRON_DET_SCRATCH_MIB."""
    rounds: list[tuple[float, float]] = dataclasses.field(default_factory=list)
    """Default mode's time and this variant's, in each round."""


def paired_ratio(default: Sequence[float], other: Sequence[float]) -> Ratio:
    """The median of the rounds' ratios, in the sign test's interval, which assumes no shape of the noise.

    The interval is the narrowest with 95% confidence. Under six rounds there is none, and it is the whole range.
    """
    ratios = sorted(time / base for base, time in zip(default, other, strict=True))
    count = len(ratios)

    def confidence(dropped: int) -> float:
        return 1 - 2 * sum(math.comb(count, below) for below in range(dropped + 1)) / 2**count

    dropped = 0
    while confidence(dropped + 1) >= 0.95:
        dropped += 1
    return Ratio(statistics.median(ratios), ratios[dropped], ratios[-1 - dropped], confidence(dropped))


def summarise(
    plan: Plan, samples: dict[str, list[list[dict[str, Any]]]], limit: float, top: int
) -> list[Row]:
    rows = []
    for recipe, (default, *others) in samples.items():
        for variant, ranks in zip(plan.variants[1:], others, strict=True):
            base, times = _slowest(default), _slowest(ranks)
            ratio = paired_ratio(base, times)
            memory = {
                when: max(
                    (rank[f"{when}_bytes"] - plain[f"{when}_bytes"]) / rank["parameters"]
                    for plain, rank in zip(default, ranks, strict=True)
                )
                for when in ("held", "peak")
            }
            rows.append(
                Row(
                    recipe,
                    variant.name,
                    statistics.median(times),
                    statistics.median(base),
                    ratio,
                    None if variant.portable_cpu else ratio.value <= limit,
                    leaderboard(_profile(default), _profile(ranks), top),
                    memory,
                    max(rank["scratch_bytes"] for rank in ranks),
                    list(zip(base, times, strict=True)),
                )
            )
    return rows


def _slowest(ranks: list[dict[str, Any]]) -> list[float]:
    return [max(times) for times in zip(*(rank["seconds"] for rank in ranks), strict=True)]


def _profile(ranks: list[dict[str, Any]]) -> Costs:
    return least([add_up(rows) for rows in ranks[0]["profiles"]])
