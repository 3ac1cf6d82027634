"""Which ranks exchange how much, when a sum goes through levels. Pure functions.

Write a rank in mixed radix, lowest digit first. At level i it exchanges with the ranks that differ from it in
digit i alone. Every radix but the last is a power of two, so each level adds up whole subtrees of the specified
order, and no choice of radices changes a bit.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

# More blocks than this are split into further levels of up to `_RADIX`.
_MOST_BLOCKS, _RADIX = 16, 8


class Level(NamedTuple):
    """The ranks of the group that exchange with each other, and this rank's place among them."""

    ranks: range
    place: int


def radices_for(nodes: Sequence[Hashable]) -> tuple[int, ...]:
    """The levels' sizes for a group whose rank r is on `nodes[r]`. The first stays inside the nodes if any can."""
    edges = [rank for rank in range(1, len(nodes)) if nodes[rank] != nodes[rank - 1]]
    block = _twos(math.gcd(len(nodes), *edges)) if edges else 1
    radices, left = [block] * (block > 1), len(nodes) // block
    while left > _MOST_BLOCKS and left % 2 == 0:
        radices.append(min(_twos(left), _RADIX))
        left //= radices[-1]
    return (*radices, left)


def _twos(number: int) -> int:
    return number & -number


def levels_of(rank: int, radices: Sequence[int]) -> list[Level]:
    levels, stride = [], 1
    for radix in radices:
        place = rank // stride % radix
        first = rank - place * stride
        levels.append(Level(range(first, first + radix * stride, stride), place))
        stride *= radix
    return levels


class Rounds(NamedTuple):
    """How a sum of W shards of equal length fits its scratch."""

    #: For each level, how many columns of the shards one round takes.
    widths: tuple[int, ...]
    #: The scratch is one slot for what each level sends, one to receive in, one for the sum and one to widen in.
    slot_bytes: int


def rounds_for(
    radices: Sequence[int], columns: int, itemsize: int, partial_itemsize: int, limit: int
) -> Rounds:
    """A round fills its slot from several rounds of the level below, so messages do not shrink with the level."""
    room, width, slot = limit // (len(radices) + 3) // 16 * 16, columns, 0
    widths: list[int] = []
    for index in reversed(range(len(radices))):
        shards = math.prod(radices[index + 1 :])
        column = shards * max(radices[index] * (partial_itemsize if index else itemsize), partial_itemsize)
        most = min(columns, max(1, room // column))
        rounds = -(-width // most)
        width = min(width, most, -(-width // rounds // 64) * 64)
        widths.insert(0, width)
        slot = max(slot, column * most, 4 * radices[0])
    return Rounds(tuple(widths), -(-slot // 16) * 16)


def bytes_sent(
    rank: int, radices: Sequence[int], count: int, itemsize: int, partial_itemsize: int, *, gather: bool
) -> dict[int, int]:
    """What `rank` sends to each peer to reduce-scatter `count` elements, and to `gather` the result back."""
    held = count + -count % math.prod(radices)
    sent: dict[int, int] = {}
    for index, level in enumerate(levels_of(rank, radices)):
        held //= len(level.ranks)
        each = held * ((partial_itemsize if index else itemsize) + gather * itemsize)
        sent |= {peer: each for peer in level.ranks if peer != rank}
    return sent
