"""What the probe writes for each tensor, and the sum of that over a launch's ranks. Nothing here imports torch.

The files last only as long as one `compare`, so they have no version.
"""

import dataclasses
import enum
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megatron_det.files import replacing

GROUPS, WIDTH = 16, 32
"""A sketch has `WIDTH` signed sums for each of `GROUPS` groups of rows."""


class Kind(enum.IntEnum):
    WEIGHTS = 0  # as the launch itself made or loaded them
    DATA = 1
    INPUT = 2
    OUTPUT = 3
    OUTPUT_GRADIENT = 4
    INPUT_GRADIENT = 5
    GRADIENT = 6  # of a parameter, as the optimizer gets it
    UPDATE = 7  # a parameter or its optimizer state after the step
    LOGGED = 8

    @property
    def phase(self) -> str:
        """As `diff` names it."""
        return _PHASES[self]


_PHASES = (
    "weights",
    "data",
    "forward",
    "forward",
    "backward",
    "backward",
    "gradient",
    "optimizer",
    "logging",
)
FORWARD, BACKWARD = (Kind.INPUT, Kind.OUTPUT), (Kind.OUTPUT_GRADIENT, Kind.INPUT_GRADIENT)


class Key(NamedTuple):
    step: int
    kind: Kind
    module: str
    item: str


@dataclasses.dataclass
class Event:
    """One tensor of the whole job in one step. All of `sums` and `count` add up over its shards."""

    sums: Any
    """The sketch, and then the sum of squares."""
    count: float
    shape: list[int]
    """Without the axes of samples and positions."""
    epsilon: float
    """Of its data type."""
    order: list[int]
    """Its pipeline stage and its turn there."""
    source: str
    """The module whose code made it: for an input, the caller."""
    numel: int | None = None
    """If ranks or calls hold copies of it, the size of one. The copies are averaged."""

    @property
    def sketch(self) -> np.ndarray:
        return self.sums[:-1].reshape(GROUPS, WIDTH)

    @property
    def norm(self) -> float:
        return math.sqrt(self.sums[-1])


def length(sketch: np.ndarray) -> float:
    """An estimate of the norm of what was sketched."""
    return math.sqrt(np.square(sketch).sum() / WIDTH)


def path_of(folder: str | Path, rank: int | str) -> Path:
    return Path(folder, f"rank-{rank}.npz")


def write(path: Path, events: dict[Key, Event], facts: dict[str, Any]) -> None:
    labels = [[key, vars(event) | {"sums": None}] for key, event in events.items()]
    with replacing(path) as file:
        header = np.array(json.dumps([labels, facts]).encode())
        np.savez(file, header=header, sums=np.array([event.sums for event in events.values()]))


def read(path: Path) -> tuple[dict[Key, Event], dict[str, Any]]:
    with np.load(path) as file:
        (labels, facts), sums = json.loads(file["header"].item()), file["sums"]
    keys = (Key(step, Kind(kind), module, item) for (step, kind, module, item), _ in labels)
    events = (Event(**fields | {"sums": row}) for (_, fields), row in zip(labels, sums, strict=True))
    return dict(zip(keys, events, strict=True)), facts


@dataclasses.dataclass
class Sketches:
    """A launch's events in the order of execution, and each rank's facts."""

    events: dict[Key, Event]
    ranks: list[dict[str, Any]]

    @classmethod
    def load(cls, folder: Path) -> "Sketches":
        files = [read(path) for path in sorted(folder.glob(path_of("", "*").name))]
        return cls(merged(events for events, _ in files), [facts for _, facts in files])

    def fact(self, name: str) -> Any:
        """One that every rank knows."""
        return self.ranks[0].get(name)

    def table(self, name: str) -> dict[str, Any]:
        """One of which each rank knows a part."""
        return {key: value for facts in self.ranks for key, value in facts[name].items()}

    @property
    def steps(self) -> int:
        return max((key.step for key in self.events if key.kind == Kind.UPDATE), default=0)

    @property
    def epsilon(self) -> float:
        """The precision in which the model computes."""
        return max(facts["epsilon"] for facts in self.ranks)


def merged(ranks: Iterable[dict[Key, Event]]) -> dict[Key, Event]:
    total: dict[Key, Event] = {}
    for events in ranks:
        for key, event in events.items():
            if (known := total.setdefault(key, event)) is not event:
                known.sums, known.count = known.sums + event.sums, known.count + event.count
                known.order = min(known.order, event.order)
    for event in total.values():
        if event.numel:
            event.sums, event.count = event.sums * (event.numel / event.count), event.numel
    return dict(sorted(total.items(), key=lambda pair: _turn(*pair)))


def _turn(key: Key, event: Event) -> tuple[int, ...]:
    stage, turn = event.order
    if key.kind in BACKWARD:
        return key.step, Kind.OUTPUT_GRADIENT, -stage, turn
    if key.kind == Kind.GRADIENT:
        return key.step, key.kind, -stage, -turn
    return key.step, Kind.INPUT if key.kind in FORWARD else key.kind, stage, turn
