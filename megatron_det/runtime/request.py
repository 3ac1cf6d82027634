"""What the command that started this process asks of its record. Nothing here imports torch.

`verify -- COMMAND` cannot add flags to a command, so it passes them in variables.
"""

import argparse
import functools
import inspect
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ParamSpec

from megatron_det.runtime.flags import split_flags
from megatron_det.runtime.settings import RunSettings

RUN_DIR, FLAGS, LAST_STEP = "MEGATRON_DET_RUN_DIR", "MEGATRON_DET_FLAGS", "MEGATRON_DET_LAST_STEP"

_P = ParamSpec("_P")


def environment(run_dir: Path, more: Sequence[str] = (), last_step: str | None = None) -> dict[str, str]:
    """The variables for a launch. `more` are flags of ours, and it may end after `last_step`."""
    return {RUN_DIR: os.path.abspath(run_dir), FLAGS: shlex.join(more), LAST_STEP: last_step or ""}


def flags() -> list[str]:
    """They go after the command's own, and so take their place."""
    run_dir = os.environ.get(RUN_DIR)
    return [*shlex.split(os.environ.get(FLAGS, "")), *([f"--run-dir={run_dir}"] if run_dir else [])]


def with_ours(argv: Sequence[str]) -> argparse.Namespace:
    """Our flags among `argv`, and those that the command asks for."""
    own = argv[: argv.index("--")] if "--" in argv else argv
    return split_flags([*own, *flags()])[0]


def last_step() -> int | None:
    return int(text) if (text := os.environ.get(LAST_STEP)) else None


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
