"""Comparing two numbers bit for bit."""

import math
import struct
from typing import NamedTuple


class Distance(NamedTuple):
    ulps: int
    width: str
    """The format whose values were counted: "float32", "float64" or "integer"."""

    def __str__(self) -> str:
        if self.width == "integer":
            return f"{self.ulps:,}"
        return f"{self.ulps:,} {self.width} ULP{'' if self.ulps == 1 else 's'}"


def same_bits(a: float, b: float) -> bool:
    """Like `==`, but 0.0 differs from -0.0 and a NaN equals any NaN. 1 equals 1.0."""
    if a == b:
        return a != 0 or math.copysign(1, a) == math.copysign(1, b)
    return a != a and b != b


def to_float32(value: float) -> float:
    try:
        return struct.unpack("<f", struct.pack("<f", float(value)))[0]
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def ulp_distance(a: float, b: float) -> Distance | None:
    """The steps from `a` to `b`: through float32's values if both are among them, else float64's.

    Two integers are counts, and are subtracted. There is no distance to a NaN.
    """
    if a != a or b != b:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return Distance(abs(a - b), "integer")
    code, width = ("<f", "float32") if (to_float32(a), to_float32(b)) == (a, b) else ("<d", "float64")
    return Distance(abs(_rank(a, code) - _rank(b, code)), width)


def _rank(value: float, code: str) -> int:
    """The value's place among all those of its format. -0.0 is just below 0.0."""
    data = struct.pack(code, value)
    bits = int.from_bytes(data, "little", signed=True)
    return bits if bits >= 0 else -1 - (bits + (1 << 8 * len(data) - 1))
