"""The `megatron-det` command. Each command is a module here with `main(argv) -> exit status`."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from megatron_det.errors import InputError
from megatron_det.launch.processes import ProcessFailure
from megatron_det.version import __version__

HOLDS, DIFFERS, UNUSABLE = 0, 1, 2

_COMMANDS = {
    "pretrain": "train a GPT with the built-in trainer",
    "run": "run your own training script, with our flags added to its own",
    "check": "say what each guarantee makes of a job, without starting it",
    "verify": "launch a run twice, independently, and compare every bit",
    "compare": "say whether a change makes no difference, one of rounding, or more",
    "diff": "show the first place where two runs differ",
    "replay": "reproduce a module call that --capture saved",
    "golden": "record golden values, or compare a run with them",
    "test": "run functional cases against their golden values",
    "kernels": "list, check and repeat the kernels of the manifest",
    "doctor": "check every rule against this machine",
    "selftest": "try the guarantees on this machine's devices",
    "bench": "measure the cost of determinism",
}


def _usage() -> str:
    commands = "\n".join(f"  {name:<10}{summary}" for name, summary in _COMMANDS.items())
    return (
        "usage: megatron-det COMMAND [--help] ...\n\n"
        f"Bit-exact Megatron training, and the tools to prove it.\n\n{commands}\n\n"
        "Exit status: 0 holds, 1 differs or violates, 2 unusable input or refused configuration.\n\n"
        "Example:\n  megatron-det verify --deterministic-mode --train-iters 2"
    )


def main(argv: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if command in ("-h", "--help", "--version"):
        print(__version__ if command == "--version" else _usage())
        return HOLDS
    if command not in _COMMANDS:
        problem = f"megatron-det: unknown command {command!r}\n\n" if command else ""
        print(problem + _usage(), file=sys.stderr)
        return UNUSABLE
    try:
        return importlib.import_module(f"{__name__}.{command}").main(rest)
    except InputError as error:
        print(f"megatron-det {command}: {error}", file=sys.stderr)
        return UNUSABLE
    except ProcessFailure as failure:
        print(f"megatron-det {command}: {failure.mistake or failure}", file=sys.stderr)
        return UNUSABLE if failure.mistake else DIFFERS
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        print(f"megatron-det {command}: interrupted", file=sys.stderr)
        return 130
