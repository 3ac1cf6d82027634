"""What `compare` answers, as text and as JSON. Nothing here imports torch."""

import dataclasses
import math
from typing import Any

from megatron_det.rounding.errors import Error
from megatron_det.text import printable
from megatron_det.trace.origin import Origin

IDENTICAL, ROUNDING, DIFFERS = "identical", "rounding", "differs"


def share(value: float) -> str:
    """As a percentage, where that is easy to read."""
    return f"{value:.1%}" if 1e-3 <= value < 10 else f"{value:.1e}" if value else "0"


@dataclasses.dataclass(frozen=True)
class Verdict:
    verdict: str | None
    """None if the comparison cannot tell."""
    summary: str
    steps: int = 0
    origin: Origin | None = None
    error: Error | None = None
    """That of the origin, or else the largest."""
    smallest_seen: float | None = None
    """The smallest relative error that would have been seen in nine tensors of ten."""
    notes: list[str] = dataclasses.field(default_factory=list)
    left_out: list[str] = dataclasses.field(default_factory=list)
    errors: list[Error] = dataclasses.field(default_factory=list)
    coarse: "Verdict | None" = None
    """If this is from launches in fp32, the verdict in the job's own precision."""

    def noting(self, *notes: str) -> "Verdict":
        return dataclasses.replace(self, notes=[*self.notes, *notes])

    def holds(self, *, allow_rounding: bool) -> bool:
        return self.verdict == IDENTICAL or (allow_rounding and self.verdict == ROUNDING)

    @property
    def headline(self) -> str:
        return f"{self.verdict or 'cannot tell'}: {self.summary}"

    def to_json(self) -> dict[str, Any]:
        error = self.error
        return {
            "verdict": self.verdict,
            "summary": self.summary,
            "steps": self.steps,
            "origin": self.origin and self.origin.to_json() | {"rank": None},
            "error": error and _finite(error.apart.distance),
            "noise": error and error.noise.distance,
            "scale": error.apart.scale if error and self.origin and error.is_a_scale_error else None,
            "smallest_seen": self.smallest_seen,
            "left_out": self.left_out,
            "notes": self.notes,
        }

    def __str__(self) -> str:
        evidence = [f"  {line}" for line in self.origin.evidence] if self.origin else []
        return printable([self.headline, *evidence, *self.notes])


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
