"""The one way in which `verify`, `compare` and `test` launch a job."""

import contextlib
import dataclasses
import importlib
import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NoReturn

from megatron_det.compat import stack
from megatron_det.cpu import startup
from megatron_det.errors import InputError
from megatron_det.guarantee import Guarantee
from megatron_det.launch import interpreter, processes
from megatron_det.launch.processes import Output, Process
from megatron_det.runtime import guard, setup
from megatron_det.runtime.flags import split_flags
from megatron_det.runtime.request_variable import Request
from megatron_det.runtime.settings import RunSettings

_SERVERS = 2  # for a first launch, and for its independent second one
_OURS = [sys.executable, "-m", "megatron_det"]


def command_for(
    script: str | None, nproc: int | None, flags: Sequence[str], *, is_module: bool = False
) -> list[str]:
    """Without a script, it runs the built-in trainer."""
    ranks = ["--nproc", str(nproc)] if nproc else []
    return [
        *_OURS,
        *(["run", *ranks, *["-m"] * is_module, script] if script else ["pretrain", *ranks]),
        *flags,
    ]


class Launcher:
    """No launch may change a file that is older than this. Close it, to end the processes that it keeps.

    On the CPU, a server imports Megatron once and forks for each launch of the built-in trainer. It never trains
    itself, so no launch sees anything that an earlier one did.
    """

    def __init__(self) -> None:
        self._began = time.time_ns()
        self._servers: dict[str, Process] = {}

    def launch(self, command: Sequence[str], request: Request, env: Mapping[str, str], output: Output) -> int:
        """Returns the exit status.

        A perturbed launch shares no process with one that is not, and so has its own hash seed and address layout.
        """
        env = {**env, "PYTHONPATH": guard.python_path(env)}
        asked = dataclasses.replace(request, began=self._began).environment()
        if list(command[:4]) != [*_OURS, "pretrain"]:
            return processes.run_command(command, env | asked, output)
        # Libraries read variables when they load, so only launches with one environment share a server.
        env.pop("PYTEST_CURRENT_TEST", None)
        ours = split_flags([*command[4:], *request.flags])[0]
        mode = min(Guarantee.of(ours), Guarantee.MODE)  # the higher guarantees set no more variables
        process_wide = RunSettings(guarantee=mode, portable_cpu=ours.portable_cpu)
        key = json.dumps([repr(process_wide), request.perturbed, env], sort_keys=True)
        with contextlib.ExitStack() as on_failure:
            if (server := self._servers.pop(key, None)) is None:
                if len(self._servers) == _SERVERS:
                    self._servers.pop(next(iter(self._servers))).close()
                server = Process(processes.FRESH, env, output)
            on_failure.callback(server.close)
            status = server.call(_launch_in_a_fork, process_wide, command, asked, os.getcwd(), output)
            on_failure.pop_all()
        self._servers[key] = server
        return status

    def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()


def _launch_in_a_fork(
    settings: RunSettings, command: Sequence[str], asked: dict[str, str], directory: str, output: Output
) -> int:
    os.chdir(directory)
    with contextlib.suppress(InputError):  # each launch meets it again, and says so in its own output
        setup.prepare_environment(settings)
        if not stack.gpu_in_use():
            startup.preload()
            importlib.import_module("megatron_det.trainer.loop")
            return processes.run_command(
                command, os.environ | asked, output, _become_without_a_new_interpreter
            )
    return processes.run_command(command, os.environ | asked, output)  # CUDA does not survive a fork


def _become_without_a_new_interpreter(command: Sequence[str]) -> NoReturn:
    sys.argv = list(command[2:])
    guard.install_if_requested()
    try:
        interpreter.run_as_main(command[2], is_module=True)
    except BaseException as error:
        interpreter.show(error)
        sys.stdout.flush()
        os._exit(interpreter.status_of(error))
    os._exit(0)
