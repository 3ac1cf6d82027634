"""Which ranks exchange how much, when a sum goes through levels. Pure functions.

Write a rank in mixed radix, lowest digit first. At level i it exchanges with the ranks that differ from it in
digit i alone. Every radix but the last is a power of two, so each level adds up whole subtrees of the specified
order, and no choice of radices changes a bit.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

# A level of more ranks than this is split into levels of up to `_RADIX`.
_MOST_RANKS, _RADIX = 16, 8


class Level(NamedTuple):
    """The ranks of the group that exchange with each other, and this rank's place among them."""

    ranks: range
    place: int


def radices_for(nodes: Sequence[Hashable]) -> tuple[int, ...]:
    """The levels' sizes for a group whose rank r is on `nodes[r]`. The first stays inside the nodes if any can."""
    inside, *between = shared_radices(nodes)
    return (*_split(inside), *between) if inside > 1 else _split(len(nodes))


def shared_radices(nodes: Sequence[Hashable]) -> tuple[int, ...]:
    """The same with one level, of any size, inside the nodes. That is 1 if no aligned block lies in one."""
    edges = [rank for rank in range(1, len(nodes)) if nodes[rank] != nodes[rank - 1]]
    if not edges:
        return (len(nodes),)
    block = _twos(math.gcd(len(nodes), *edges))
    return (block, *_split(len(nodes) // block, is_first=False))


def _split(ranks: int, is_first: bool = True) -> tuple[int, ...]:
    # A later level has little to add, and each peer costs the host two calls: 4 and 2 have four peers, and 8 has seven.
    if not is_first and ranks % _RADIX == 0:
        radix = _RADIX // 2
    elif ranks > _MOST_RANKS and ranks % 2 == 0:
        radix = min(_twos(ranks), _RADIX)
    else:
        return (ranks,)
    return (radix, *_split(ranks // radix, is_first=False))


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
    #: The bytes of what each level sends, and then of what any receives.
    slots: tuple[int, ...]


def rounds_for(
    radices: Sequence[int], columns: int, itemsize: int, partial_itemsize: int, limit: int, segment: int = 0
) -> Rounds:
    """A round fills its slot from several rounds of the level below, so messages do not shrink with the level.

    The first level moves the most, and has what the others leave. Or it goes through a `segment` of that many bytes.
    """
    later, width = limit // (len(radices) + (0 if segment else 5)) - 16, columns
    widths: list[int] = []
    slots: list[int] = []
    for index in reversed(range(len(radices))):
        shards = math.prod(radices[index + 1 :])
        column = shards * max(radices[index] * (partial_itemsize if index else itemsize), partial_itemsize)
        room = later if index else segment or (limit - sum(slots)) // 2 - 16
        most = min(width, max(1, room // column))
        rounds = -(-width // most)
        width = min(most, -(-width // rounds // 64) * 64)
        widths.insert(0, width)
        slots.insert(0, 0 if segment and not index else -(-column * width // 16) * 16)
    return Rounds(tuple(widths), (*slots, max(slots)))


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
