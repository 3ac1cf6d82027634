"""Doing what the request asks of the record and of this process's timing. Nothing here imports torch."""

import argparse
import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

from megatron_det.compat.torch import jitter
from megatron_det.runtime.flags import split_flags
from megatron_det.runtime.request_variable import Request
from megatron_det.runtime.settings import RunSettings

_P = ParamSpec("_P")


def flags() -> list[str]:
    asked = Request.current()
    return [*asked.flags, *([f"--run-dir={asked.run_dir}"] if asked.run_dir else [])]


def with_ours(argv: Sequence[str]) -> argparse.Namespace:
    """Our flags among `argv`, and those that the command asks for."""
    own = argv[: argv.index("--")] if "--" in argv else argv
    return split_flags([*own, *flags()])[0]


def stalls() -> contextlib.AbstractContextManager[None]:
    """Nothing, unless this launch is to be perturbed and does not stall yet."""
    is_due = Request.current().perturbed and not jitter.is_stalling()
    return jitter.stalling() if is_due else contextlib.nullcontext()


def say_if_moved(own: Any, asked: str | None) -> None:
    """`own` is the folder that the program names, and `asked` the one that it gets."""
    if (
        own
        and asked
        and os.path.abspath(own) != os.path.abspath(asked)
        and os.environ.get("RANK", "0") == "0"
    ):
        print(f"This launch keeps its record in {asked}, and not in {own}.", file=sys.stderr, flush=True)


def override(given: dict[str, Any], settings: RunSettings) -> None:
    """Put what `settings` ask for in place of the arguments that a program gives to a `Recorder`."""
    defaults = RunSettings().recorder_options
    given.update(
        {name: value for name, value in settings.recorder_options.items() if value != defaults[name]}
    )
    if settings.run_dir:
        say_if_moved(given.get("run_dir"), settings.run_dir)
        given["run_dir"] = settings.run_dir


def honoured(construct: Callable[_P, None]) -> Callable[_P, None]:
    """For `Recorder.__init__`: what the command asks for takes the place of what the program passes."""
    signature = inspect.signature(construct)

    @functools.wraps(construct)
    def with_the_request(*args: _P.args, **kwargs: _P.kwargs) -> None:
        call = signature.bind(*args, **kwargs)
        override(call.arguments, RunSettings.of(with_ours([])))
        construct(*call.args, **call.kwargs)

    return with_the_request
