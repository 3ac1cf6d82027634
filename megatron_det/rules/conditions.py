"""How a row of the feature table recognises its feature in Megatron's arguments and configs."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Match(NamedTuple):
    """An attribute that switches a feature on, and the class of the object that has it."""

    name: str
    value: Any
    owner: str

    @property
    def source(self) -> str:
        return "arguments" if self.owner.endswith("Namespace") else self.owner


@dataclass(frozen=True)
class Condition:
    """`a | b` gives the first match. `a & b` gives a's, if b matches too. `names` are those it reports."""

    names: tuple[str, ...]
    find: Callable[[Sequence[object]], Match | None]
    reads: frozenset[str] = frozenset()

    def __or__(self, other: "Condition") -> "Condition":
        return Condition(
            tuple(dict.fromkeys(self.names + other.names)),
            lambda configs: self.find(configs) or other.find(configs),
            self.reads | other.reads,
        )

    def __and__(self, other: "Condition") -> "Condition":
        return Condition(
            self.names,
            lambda configs: match if (match := self.find(configs)) and other.find(configs) else None,
            self.reads | other.reads,
        )

    def __invert__(self) -> "Condition":
        return Condition((), lambda configs: None if self.find(configs) else _HOLDS, self.reads)


_HOLDS = Match("", None, "")


def where(test: Callable[[Any], object], *names: str) -> Condition:
    """Any of the attributes, on any config, is not None and passes `test`."""

    def find(configs: Sequence[object]) -> Match | None:
        for name in names:
            for config in configs:
                value = getattr(config, name, None)
                value = value.name if isinstance(value, enum.Enum) else value
                if value is not None and test(value):
                    return Match(name, value, type(config).__name__)
        return None

    return Condition(names, find, frozenset(names))


def on(*names: str) -> Condition:
    return where(bool, *names)


def off(name: str) -> Condition:
    """Present and false, which an absent attribute is not."""
    return where(lambda value: not value, name)


def above_one(*names: str) -> Condition:
    return where(lambda value: value > 1, *names)


def one_of(name: str, *values: str) -> Condition:
    """The attribute is one of `values`, or is a list that has one."""
    return where(
        lambda found: any(item in values for item in (found if isinstance(found, list | tuple) else [found])),
        name,
    )


def other_than(name: str, *values: str) -> Condition:
    return where(lambda found: found not in values, name)


def differs(name: str, *others: str) -> Condition:
    """The attribute is not the first of `others` that is set, or not 1 if none is."""

    def find(configs: Sequence[object]) -> Match | None:
        reference = on(*others).find(configs)
        return where(lambda value: value != (reference.value if reference else 1), name).find(configs)

    return Condition((name,), find, frozenset((name, *others)))


def machine_has(probe: Callable[[], object]) -> Condition:
    return Condition((), lambda configs: _HOLDS if probe() else None)
