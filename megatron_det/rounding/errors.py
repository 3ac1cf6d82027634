"""How far apart two launches' tensors are, against the noise of a perturbed launch. Nothing here imports torch."""

import collections
import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from megatron_det.rounding.events import BACKWARD, GROUPS, WIDTH, Event, Key, Kind, Sketches, length

LIMITS = {"distance": 1.5, "rows": 2.5, "norm": 3.0}
"""How many times its noise each measure may be. `scripts/rounding_suite.py` chooses them, on half of its cases."""
FLOAT32 = 2.0**-23
_FEW = 8
_SUMS = 1e-11
"""What the order of float64 sums leaves between the sketches of equal tensors."""
_UPDATE = 1e-5
"""The share of an update that is rounding. A fused kernel takes Adam's bias correction in float32."""


@dataclasses.dataclass(frozen=True)
class Apart:
    """As shares of the first tensor's norm."""

    distance: float
    rows: float
    """The distance if every group of rows were as far apart as the worst."""
    norm: float
    scale: float = 1
    """The second norm by the first. It is negative if they point apart."""
    rest: float = 0
    """The distance that `scale` leaves."""

    @classmethod
    def of(cls, a: Event, b: Event, factor: float = 1) -> "Apart":
        """`factor` is what `b` is expected to be scaled by."""
        if not np.isfinite([a.sums, b.sums]).all():
            return cls(math.inf, math.inf, math.inf, math.nan, math.inf)
        theirs, size = b.sketch / factor, a.norm or b.norm / factor or 1
        scale = math.copysign(b.norm / factor / size, np.vdot(a.sketch, theirs))
        worst = math.sqrt(np.square(theirs - a.sketch).sum(axis=1).max() * GROUPS / WIDTH)
        distance, rest = length(theirs - a.sketch), length(theirs - scale * a.sketch)
        return cls(distance / size, worst / size, abs(b.norm / factor - a.norm) / size, scale, rest / size)


@dataclasses.dataclass(frozen=True)
class Error:
    key: Key
    source: str
    apart: Apart
    noise: Apart

    @property
    def ratios(self) -> dict[str, float]:
        return {name: getattr(self.apart, name) / getattr(self.noise, name) for name in LIMITS}

    @property
    def score(self) -> float:
        """Above 1, it is beyond rounding."""
        return max(ratio / LIMITS[name] for name, ratio in self.ratios.items())

    @property
    def smallest_seen(self) -> float:
        return LIMITS["distance"] * self.noise.distance

    @property
    def is_a_scale_error(self) -> bool:
        is_scaled = self.apart.norm > LIMITS["norm"] * self.noise.norm or self.apart.scale < 0
        return is_scaled and self.apart.rest < max(self.noise.distance, self.apart.distance / 4)


def matches(a: Event, b: Event | None) -> bool:
    return b is not None and a.shape == b.shape and math.isclose(a.count, b.count)


def are_equal(first: Sketches, second: Sketches) -> bool:
    """Whether all that both have computed is equal, as far as sketches can tell."""
    factors = loss_factors(first, second)
    return all(
        Apart.of(a, b, _factor(key, factors)).distance <= _SUMS
        for key, a in first.events.items()
        if key.kind != Kind.WEIGHTS and (b := second.events.get(key)) and matches(a, b)
    )


def loss_factors(first: Sketches, second: Sketches) -> dict[int, float]:
    """For each step, how much larger the loss's gradient is in the second launch.

    A trainer may divide by the number of ranks or tokens before the backward pass or after it. So the backward pass
    is compared up to this factor, and the parameters' gradients as they are.
    """
    factors: dict[int, float] = {}
    for key, a in first.events.items():
        b = second.events.get(key)
        if key.kind in BACKWARD and b and matches(a, b) and 0 < a.norm * b.norm < math.inf:
            factors.setdefault(key.step, b.norm / a.norm)
    return factors


def _factor(key: Key, factors: dict[int, float]) -> float:
    return factors.get(key.step, 1) if key.kind in BACKWARD else 1


def measure(first: Sketches, second: Sketches, perturbed: Sketches, size: float) -> Iterator[Error]:
    """For each tensor that all three have, in the order of execution. `size` is that of the perturbation."""
    noise = _noise(first, perturbed)
    shares, factors = _norm_shares(noise), loss_factors(first, second)
    for key, measured in noise.items():
        a, b = first.events[key], second.events.get(key)
        if b and matches(a, b) and measured.distance < math.inf:
            least = _least_noise(key, first, max(a.epsilon, b.epsilon), size)
            distance = math.hypot(measured.distance, least)
            # A norm moves far less than its tensor, so one draw says little, and the other tensors' draws help.
            share = max(shares[key.kind], 1 / math.sqrt(a.count))
            norm = math.hypot(measured.norm, share * measured.distance, least / 2)
            floor = Apart(distance, math.hypot(measured.rows, least * 2), norm)
            yield Error(key, b.source, Apart.of(a, b, _factor(key, factors)), floor)


def _noise(first: Sketches, perturbed: Sketches) -> dict[Key, Apart]:
    """One draw may be small by chance, the more so the fewer elements it has. Each step is another draw."""
    draws = collections.defaultdict[Key, list[tuple[float, ...]]](list)
    keys = [key for key, a in first.events.items() if matches(a, perturbed.events.get(key))]
    pooled = {key: key if key.kind == Kind.UPDATE else key._replace(step=0) for key in keys}
    for key in keys:
        apart = Apart.of(first.events[key], perturbed.events[key])
        draws[pooled[key]].append((apart.distance, apart.rows, apart.norm))
    margins = {key: 1 + _FEW / first.events[key].count for key in keys}
    return {
        key: Apart(*(margins[key] * max(each) for each in zip(*draws[pooled[key]], strict=True)))
        for key in keys
    }


def _norm_shares(noise: dict[Key, Apart]) -> dict[Kind, float]:
    shares = collections.defaultdict[Kind, list[float]](list)
    for key, apart in noise.items():
        shares[key.kind] += [apart.norm / apart.distance] if 0 < apart.distance < math.inf else []
    return {kind: float(np.quantile(values or [0], 0.9)) for kind, values in shares.items()}


def _least_noise(key: Key, first: Sketches, epsilon: float, size: float) -> float:
    """The rounding that a perturbed launch does not show."""
    if key.kind in (Kind.WEIGHTS, Kind.DATA):
        return max(epsilon / 2, _SUMS)
    if key.kind != Kind.UPDATE:
        return size if key.kind == Kind.LOGGED else size / 4
    now = first.events[key]
    leaf, _, role = key.item.partition(" ")
    earlier = first.events.get(Key(1, Kind.WEIGHTS, key.module, leaf))
    is_a_weight = earlier is not None and role in ("", "(master)") and now.norm > 0
    moved = length(now.sketch - earlier.sketch) / now.norm if earlier and is_a_weight else 1
    return math.hypot(epsilon / 2, _UPDATE * min(moved, 1), _SUMS)
