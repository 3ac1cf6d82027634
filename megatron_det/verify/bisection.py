"""Finding the first commit at which a comparison fails."""

import dataclasses
from collections.abc import Callable, Sequence

from megatron_det.rounding.verdict import Verdict


@dataclasses.dataclass(frozen=True)
class Found:
    index: int
    verdict: Verdict
    skipped: dict[int, str]
    """With the reason for each."""

    @property
    def also_possible(self) -> Sequence[int]:
        """The skipped commits just before it."""
        first = self.index
        while first - 1 in self.skipped:
            first -= 1
        return range(first, self.index)


def search(last: int, its: Verdict, judge: Callable[[int], Verdict], *, allow_rounding: bool) -> Found:
    """The commits are numbered from 0, and `last` is known to fail. One of which `judge` cannot tell is skipped."""
    good, bad, skipped = -1, last, dict[int, str]()
    while open_ones := [each for each in range(good + 1, bad) if each not in skipped]:
        verdict = judge(middle := open_ones[len(open_ones) // 2])
        if verdict.verdict is None:
            skipped[middle] = verdict.summary
        elif verdict.holds(allow_rounding=allow_rounding):
            good = middle
        else:
            bad, its = middle, verdict
    return Found(bad, its, skipped)
