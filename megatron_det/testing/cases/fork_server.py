"""A process that imports Megatron once, and forks for each launch of the built-in trainer on the CPU.

It reads one JSON request a line, and answers each with the launch's exit status. It never trains itself, so
no launch sees anything that an earlier one did.
"""

import importlib
import json
import os
import sys
import traceback
from typing import Any

from megatron_det import determinism
from megatron_det.compat import stack
from megatron_det.compat.cpu import portable_cpu
from megatron_det.errors import InputError
from megatron_det.launch.local_ranks import end_with_the_parent
from megatron_det.trainer.arguments import parse_arguments
from megatron_det.trainer.pretrain import pretrain


def serve(portable: bool) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Importing Megatron is the last moment for some of them.
    os.environ.update(determinism.check().defaults)
    try:
        if portable:
            portable_cpu.enable()
        stack.preload()
        importlib.import_module("megatron_det.trainer.loop")
    except InputError:
        pass  # each launch meets it again, and says so in its own log
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            status = 1
            try:
                end_with_the_parent()
                status = _launch(json.loads(line))
            finally:
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(status)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers, flush=True)


def _launch(request: dict[str, Any]) -> int:
    log = os.open(request["log"], os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(request["directory"])
    try:
        return pretrain(parse_arguments(request["flags"]))
    except InputError as error:
        print(f"megatron-det pretrain: {error}", file=sys.stderr)
        return 2
    except Exception:
        traceback.print_exc()
        return 1


if __name__ == "__main__":
    serve(portable_cpu.FLAG in sys.argv)
    os._exit(0)  # without the second that torch takes to unload
