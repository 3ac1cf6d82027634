"""Whether one step's gradients fitted the grid."""

import math

from megatron_det.errors import DeterminismError

# Below this many bits between the grid and the largest gradient, typical ones keep fewer than float32's.
_ENOUGH_BITS = 32
_SUGGESTED_BITS = 46


def judge(peak: float, terms: int, grid: int, shift: int) -> str | None:
    """Raise if a sum of `terms` values up to `peak` can have wrapped. Returns a warning if the grid is too coarse.

    The step's gradients are about 2**shift times their final size, and its grid is that much coarser than `grid`.
    """
    if peak == 0:
        return None
    # No sum is above this, whatever the signs. A tied embedding has each term twice.
    magnitude, peak = math.frexp(2 * terms * peak)[1] - shift, math.ldexp(peak, -shift)
    bits, fix = magnitude + grid, f"--gradient-grid {_SUGGESTED_BITS - magnitude}"
    if bits > 62:
        raise DeterminismError(
            f"One term of a gradient reached {peak:.3g}, and {terms} of those could overflow the "
            f"grid of 2**-{grid}. No weight was updated. Resume with a coarser grid: {fix}."
        )
    if bits < _ENOUGH_BITS:
        return (
            f"The largest term of a gradient is {peak:.3g}, so the grid of 2**-{grid} is "
            f"coarser than float32 for most. Use a finer one: {fix}."
        )
    return None
