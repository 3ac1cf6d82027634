"""Naming a module at a step, for a closer look than a trace gives. Nothing here imports torch."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from megatron_det.errors import InputError


class Target(NamedTuple):
    step: int
    module: str
    """The global name. The whole model's is empty."""

    @classmethod
    def parse(cls, text: str) -> "Target":
        if not (found := re.fullmatch(r"\s*(\d{1,15})\s*:(.*)", str(text))):
            raise InputError(f"{text!r} is not a step and a module, such as 412:decoder.layers.3.mlp")
        return cls(int(found[1]), found[2].strip())

    def __str__(self) -> str:
        return f"{self.step}:{self.module}"


class Look:
    """Work on the calls of one module at one step. The tracer gives it every traced call of that module."""

    flag: str

    def __init__(self, target: str) -> None:
        self.target = Target.parse(target)
        self.is_due = True
        """Whether the step under way may be the target's."""

    def if_due(self, site: Any, calls: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.is_due and calls.microbatch is not None:
            return self.around(site, calls, call, args, kwargs)
        return call(*args, **kwargs)

    def around(self, site: Any, calls: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def end_step(self, trace_file: Path | None) -> None:
        """Write what it saw, given the rank's trace file, or forget it."""
        raise NotImplementedError


def steps_for(looks: Iterable[Look], trace: bool, steps: range | None) -> range | None:
    """The steps to trace: those that were asked for, or else those of the looks. None is all."""
    wanted = {look.target.step: look for look in looks}
    if steps is None:
        return range(min(wanted), max(wanted) + 1) if wanted and not trace else None
    for step, look in wanted.items():
        if step not in steps:
            raise InputError(
                f"{look.flag} {look.target} is outside --trace-steps. Drop or widen --trace-steps."
            )
    return steps


def check_found(looks: Iterable[Look], found: Iterable[Iterable[str]]) -> None:
    """`found` has, for each rank, the targets' modules that it traces."""
    names = {name for each in found for name in each}
    for look in looks:
        if look.target.module not in names:
            raise InputError(
                f"{look.flag} {look.target}: no traced rank has a module of that name. Give the name that diff "
                "prints, which is that in the unwrapped model, or nothing after the colon for the whole model."
            )
