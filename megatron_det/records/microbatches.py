"""What goes into Megatron's schedules and what comes out, for the run record. It never communicates."""

import collections
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch
import xxhash

from megatron_det.numerics.digest import MASK, Digests
from megatron_det.numerics.transfers import read_later
from megatron_det.records.metrics import DATA, FORWARD_DATA, INPUTS, OUTPUTS
from megatron_det.records.steps import Line

Numbering = Callable[[int], int]
"""The place in the global batch of the rank's n-th microbatch."""

_READS = ("__next__", "get_next")  # miles' and slime's iterators have the second


class Microbatches:
    """A digest is a sum over microbatches, each keyed by its place, so it does not matter which rank had which.

    Ranks and chunks that hold the same microbatches come to the same sum, which counts once.
    """

    def __init__(self) -> None:
        self.are_bound_for_a_device = False
        """Whether the training data gets a device's digest while it is still on the host, which takes no kernel."""
        self._clear()

    def _clear(self) -> None:
        self._sums: dict[str, list[Sum]] = {name: [] for name in INPUTS}
        self._passes: collections.Counter[str] = collections.Counter()
        self._means = {"step": _Means(), "evaluation": _Means()}

    def reading(self, iterators: Any, numbering: Numbering) -> Any:
        """What to give a training pass in place of its `data_iterator`, which may be a list of them."""
        self._passes[DATA] += 1
        new = functools.partial(Sum, self._passes[DATA], numbering, self.are_bound_for_a_device)
        return _watched(iterators, new, self._sums[DATA])

    def trained(self, reports: Sequence[Any]) -> None:
        """What the schedule returned, from one rank of each tensor-parallel group."""
        self._means["step"].add(reports)

    def inferring(
        self, run: Callable[[Any], Sequence[Any]], iterators: Any, numbering: Numbering, *, has_no_loss: bool
    ) -> Sequence[Any]:
        """Make a forward-only pass with `run(iterators)`, on one rank of each tensor-parallel group.

        One that reports nothing but losses is an evaluation. Any other feeds the next step.
        """
        read: list[Sum] = []
        turn = self._passes[OUTPUTS] + 1
        reports = run(_watched(iterators, functools.partial(Sum, turn, numbering), read))
        if reports and (has_no_loss or any(_size(leaf) > 2 for _, leaf in _leaves(reports))):
            self._passes[OUTPUTS], outputs = turn, Sum(turn, numbering)
            for report in reports:
                outputs.add(report)
            self._sums[FORWARD_DATA] += read
            self._sums[OUTPUTS].append(outputs)
        else:
            self._means["evaluation"].add(reports)
        return reports

    def take(self) -> dict[str, Any]:
        """This rank's contribution since the last call, for `of_the_step` and `of_evaluations`."""
        return self.take_later()()

    def take_later(self) -> Callable[[], dict[str, Any]]:
        """`take`, of which only the result waits for a device."""
        sums = {name: [each.start() for each in found] for name, found in self._sums.items()}
        means = self._means
        self._clear()

        def finish() -> dict[str, Any]:
            found: dict[str, Any] = {name: sorted({read() for read in each}) for name, each in sums.items()}
            found |= {name: each.as_json() for name, each in means.items()}
            return {name: value for name, value in found.items() if value}

        return finish

    @staticmethod
    def of_the_step(contributions: Sequence[Mapping[str, Any]]) -> Line:
        line: Line = dict(_Means.combine([each.get("step", {}) for each in contributions]))
        for name in INPUTS:
            if sums := {value for each in contributions for value in each.get(name, ()) if value}:
                line[name] = f"{sum(sums) & MASK:016x}"
        return line

    @staticmethod
    def of_evaluations(contributions: Sequence[Mapping[str, Any]]) -> Line:
        means = _Means.combine([each.get("evaluation", {}) for each in contributions])
        return {f"validation {name}": value for name, value in means.items()}


def _watched(iterators: Any, new: Callable[[], "Sum"], sums: list["Sum"]) -> Any:
    def watch(iterator: Any) -> Any:
        if not any(hasattr(iterator, name) for name in _READS):
            return iterator
        sums.append(new())
        return _Iterator(iterator, sums[-1].add)

    return list(map(watch, iterators)) if isinstance(iterators, list) else watch(iterators)


class _Iterator:
    """The trainer's iterator, which shows each microbatch to `see` before the forward step can change it."""

    def __init__(self, iterator: Any, see: Callable[[Any], None]) -> None:
        vars(self).update(_iterator=iterator, _see=see)

    def __iter__(self) -> "_Iterator":
        return self

    def __next__(self) -> Any:
        return self.__getattr__("__next__")()

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._iterator, name, value)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._iterator, name)

        def read(*args: Any, **kwargs: Any) -> Any:
            self._see(microbatch := found(*args, **kwargs))
            return microbatch

        return read if name in _READS else found

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._iterator)


class Sum:
    """Of the microbatches of one pass. A device's tensors are digested there, and only `start`'s result waits."""

    def __init__(self, turn: int, numbering: Numbering, as_on_a_device: bool = False) -> None:
        self._as_on_a_device = as_on_a_device
        self._turn, self._places = turn, map(numbering, itertools.count())
        self._on_devices = Digests()
        self._microbatches: list[tuple[Any, list[int]]] = []

    def add(self, microbatch: Any) -> None:
        hashed, waiting = xxhash.xxh3_64(f"{self._turn} {next(self._places)}".encode()), []
        for path, leaf in _leaves(microbatch):
            if not isinstance(leaf, torch.Tensor | np.ndarray):
                hashed.update(f"{path} {leaf!r}".encode())
                continue
            hashed.update(f"{path} {leaf.dtype} {leaf.shape}".encode())
            if isinstance(leaf, np.ndarray):
                hashed.update(leaf.tobytes())
            elif leaf.is_cpu and not self._as_on_a_device:
                hashed.update(leaf.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
            else:
                waiting.append(self._on_devices.add(leaf.detach()))
        self._microbatches.append((hashed, waiting))

    def start(self) -> Callable[[], int]:
        read, microbatches = self._on_devices.start(), list(self._microbatches)

        def finish() -> int:
            digests = read()
            for hashed, waiting in microbatches:
                hashed.update(str([digests[index] for index in waiting]).encode())
            return sum(hashed.intdigest() for hashed, _ in microbatches) & MASK

        return finish


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Its tensors, arrays and numbers. Text is left out, since trainers put fresh identifiers there."""
    if isinstance(value, torch.Tensor) and value.is_nested:
        value = list(value.unbind())
    if isinstance(value, torch.Tensor):
        if not value.is_meta:
            yield path, value if value.layout == torch.strided else value.to_dense()
    elif isinstance(value, int | float | np.number) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    ):
        yield path, value
    elif hasattr(value, "items") or dataclasses.is_dataclass(value):
        named = value.items() if hasattr(value, "items") else getattr(value, "__dict__", {}).items()
        for name, item in sorted(named, key=lambda pair: str(pair[0])):
            yield from _leaves(item, f"{path}/{name}")
    elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        if all(type(item) is int for item in value):  # tokens, in one go
            yield path, list(value)
        else:
            for index, item in enumerate(value):
                yield from _leaves(item, f"{path}/{index}")


def _size(leaf: Any) -> int:
    """0 for a list of whole numbers."""
    return math.prod(getattr(leaf, "shape", ())) * (not isinstance(leaf, list))


class _Means:
    """Of each number in the reports. A pair is a sum and its count. The sums are exact, and so have no order."""

    def __init__(self) -> None:
        self._passes: list[tuple[list[str], Callable[[], list[list[Any]]]]] = []
        self._values: dict[str, list[Any]] = collections.defaultdict(list)

    def add(self, reports: Sequence[Any]) -> None:
        """It takes them as they are now. A trainer may go on to reduce them in place."""
        names, tensors = [], []
        for report in reports:
            if isinstance(report, Mapping) and report.keys() == {"keys", "values"}:  # miles' and slime's
                count, *sums = report["values"]
                report = {name: torch.stack([x, count]) for name, x in zip(report["keys"], sums, strict=True)}
            for path, leaf in _leaves(report):
                if _size(leaf) in (1, 2):
                    name = re.sub(r"/\d+(?=/|$)", "", path)[1:]  # verl keeps each in a list
                    if isinstance(leaf, torch.Tensor):
                        names.append(name or "loss")
                        tensors.append(leaf)
                    else:
                        self._values[name or "loss"].append(np.array(leaf).reshape(-1).tolist())
        self._passes.append((names, read_later(tensors)))

    def as_json(self) -> dict[str, Any]:
        for names, read in self._passes:
            for name, value in zip(names, read(), strict=True):
                self._values[name].append(value)
        found = {}
        for name, values in self._values.items():
            rows = [(*value, 1)[:2] for value in values]
            found[name] = [str(_exact_sum(column)) for column in zip(*rows, strict=True)]
        return found

    @staticmethod
    def combine(contributions: Sequence[Mapping[str, Sequence[str]]]) -> dict[str, float]:
        means = {}
        for name in sorted({name for each in contributions for name in each}):
            columns = zip(*(each[name] for each in contributions if name in each), strict=True)
            total, count = (_exact_sum([*map(_parse, column)]) for column in columns)
            means[name] = float(total / (count or 1))  # slime keeps the count to itself
        return means


def _exact_sum(values: Sequence[Any]) -> Fraction | float:
    others = [value for value in values if isinstance(value, float) and not math.isfinite(value)]
    return sum(others) if others else sum(map(Fraction, values), Fraction())


def _parse(text: str) -> Fraction | float:
    return float(text) if text.endswith(("nan", "inf")) else Fraction(text)
