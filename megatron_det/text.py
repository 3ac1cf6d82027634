"""Phrases that many messages share."""

import itertools
from collections.abc import Iterable


def count_of(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-5, 8`."""
    ordered, runs = sorted(ranks), []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        runs += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else list(map(str, run))
    if len(runs) > 16:
        runs[15:-1] = ["..."]
    return f"rank{'s' * (len(ordered) != 1)} {', '.join(runs)}"


def printable(lines: Iterable[str]) -> str:
    """The lines, with control characters escaped. A file may come from anywhere, and must not drive the terminal."""
    return "\n".join(line if line.isprintable() else ascii(line)[1:-1] for line in lines)
