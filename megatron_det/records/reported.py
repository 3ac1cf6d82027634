"""From the values that each rank reports to the metrics of a step's line."""

import itertools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from megatron_det.errors import InputError
from megatron_det.numerics.transfers import read_later
from megatron_det.records.metrics import DIGESTS
from megatron_det.records.run import Line

_RESERVED = ("step", *DIGESTS)


def as_numbers(metrics: Mapping[str, Any] | None) -> Line:
    return numbers_later(metrics)()


def numbers_later(metrics: Mapping[str, Any] | None) -> Callable[[], Line]:
    """The metrics as they are now. Only the result waits for a device."""
    given = {name: value for name, value in (metrics or {}).items() if value is not None}
    tensors = {name: value for name, value in given.items() if type(value) is Tensor and value.numel() == 1}
    line: Line = {name: _number(name, 0 if name in tensors else value) for name, value in given.items()}
    names, read = list(tensors), read_later(list(tensors.values()))
    return lambda: {**line, **{name: _number(name, x) for name, (x,) in zip(names, read(), strict=True)}}


def merged(reports: Sequence[Line]) -> Line:
    """Each metric, from the lowest rank that has it."""
    # The fullest report orders the names, so that a line does not depend on which stage has the loss.
    line = max(reports, key=len).copy()
    for known in reversed(reports):
        line.update(known)
    return line


def unused_name(name: str, line: Line) -> str:
    numbered = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
    return next(each for each in numbered if each not in line)


def _number(name: str, value: Any) -> int | float:
    if not isinstance(name, str) or name in _RESERVED:
        raise InputError(f"a metric is named {name!r}. Use a string other than {', '.join(_RESERVED)}.")
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    found = f"has shape {tuple(value.shape)}" if hasattr(value, "shape") else f"is a {type(value).__name__}"
    raise InputError(f"the metric {name!r} {found}. Pass a number or a tensor of one element.")
