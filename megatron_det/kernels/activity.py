"""Watching what runs, without changing how it runs.

A dispatch mode would make compiled functions run eagerly, and a wrapper would break Megatron's comparisons of
functions by identity. Either changes bits. Profilers do not, so this uses Python's and torch's.
"""

import contextlib
import cProfile
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

import torch

from megatron_det.compat.torch import compiled
from megatron_det.errors import InputError
from megatron_det.kernels import triton_hooks


@dataclass
class Activity:
    """`callees` has what each file's code called: a file's path, or the description of a built-in."""

    calls: Counter[tuple[str, CodeType]] = field(default_factory=Counter)
    callees: dict[str, set[str]] = field(default_factory=dict)
    compiled: set[tuple[str, CodeType]] = field(default_factory=set)
    launches: Counter[tuple[str, CodeType]] = field(default_factory=Counter)
    operators: Counter[str] = field(default_factory=Counter)


def _placed(code: CodeType) -> tuple[str, CodeType]:
    return code.co_filename, code  # code objects from two files can be equal


@contextlib.contextmanager
def watching() -> Iterator[Activity]:
    """The result is filled in when the block ends.

    Python 3.11 profiles one thread, so there, of a GPU's backward pass, only operators, Triton launches and
    first compilations are seen.
    """
    if torch.autograd._profiler_enabled():
        raise InputError("Another profiler is running, and torch allows one. Start it after the first step.")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    seen, before, python = Activity(), set(map(_placed, compiled.code_objects())), cProfile.Profile()
    with (
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
        triton_hooks.launches(lambda kernel: seen.launches.update([_placed(kernel.__code__)])),
        python,
    ):
        yield seen
    for entry in python.getstats():
        if isinstance(entry.code, CodeType):
            seen.calls[_placed(entry.code)] += entry.callcount
            called = seen.callees.setdefault(entry.code.co_filename, set())
            called.update(getattr(call.code, "co_filename", str(call.code)) for call in entry.calls or ())
    seen.compiled = set(map(_placed, compiled.code_objects())) - before
    known = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    events = profile.profiler.kineto_results.events()  # type: ignore[union-attr]
    seen.operators.update(name for event in events if (name := event.name()) in known)
