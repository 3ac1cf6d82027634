"""Starting a case's training runs, with their output in a log."""

import contextlib
import importlib
import json
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from megatron_det import determinism
from megatron_det.compat import stack
from megatron_det.compat.torch import jitter
from megatron_det.cpu import startup
from megatron_det.errors import InputError
from megatron_det.launch import launcher, processes
from megatron_det.launch.pretrain import pretrain
from megatron_det.launch.processes import Process, ProcessFailure
from megatron_det.runtime import guard, outputs, setup
from megatron_det.runtime.settings import RunSettings
from megatron_det.trainer.arguments import parse_arguments

_SERVERS = 2  # a case's first launch, and its independent second one


class Launcher:
    """Runs the built-in trainer or `script`. Close it, to end the processes that it keeps.

    On the CPU, a server imports Megatron once and forks for each launch of the built-in trainer. It never trains
    itself, so no launch sees anything that an earlier one did.
    """

    def __init__(self, script: str | None) -> None:
        self._script, self._began = script, time.time_ns()
        self._servers: dict[str, Process] = {}

    def launch(self, flags: Sequence[str], env: Mapping[str, str], log: Path, *, again: bool) -> int:
        """Returns the exit status. The launch writes beside `log`, whatever paths a script has.

        One made `again` shares no process with one that is not. It so has
        its own hash seed and address layout, and its timing is perturbed.
        """
        log.write_text("")
        if self._script is not None or stack.gpu_in_use():
            command = ["pretrain"] if self._script is None else ["run", self._script]
            env = {**env, **outputs.environment(log.parent), **guard.environment(self._began, env)}
            return launcher.launch_afresh([*command, *flags], env, log, perturbed=again)
        try:
            return self._fork(flags, {**env, jitter.VARIABLE: str(int(again))}, log)
        except ProcessFailure as failure:
            with log.open("a") as output:
                print(f"megatron-det pretrain: {failure.mistake or failure}", file=output)
            return 2 if failure.mistake else 1

    def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()

    def _fork(self, flags: Sequence[str], env: dict[str, str], log: Path) -> int:
        """Libraries read variables when they load, so only launches with one environment share a server."""
        env.pop("PYTEST_CURRENT_TEST", None)
        process_wide = RunSettings(portable_cpu=parse_arguments(flags).portable_cpu)
        key = json.dumps([repr(process_wide), env], sort_keys=True)
        with contextlib.ExitStack() as on_failure:
            if (server := self._servers.pop(key, None)) is None:
                if len(self._servers) == _SERVERS:
                    self._servers.pop(next(iter(self._servers))).close()
                server = Process(processes.FRESH, env, log)
            on_failure.callback(server.close)
            server.call(_load, process_wide)
            outcome = server.call(_train_in_a_fork, flags, os.getcwd(), log)
            on_failure.pop_all()
        self._servers[key] = server
        if isinstance(outcome, ProcessFailure):
            raise outcome
        return outcome


def _load(settings: RunSettings) -> None:
    # Importing Megatron is the last moment for some of them.
    os.environ.update(determinism.check().defaults)
    with contextlib.suppress(InputError):  # each launch meets it again, and says so in its own log
        setup.prepare_environment(settings)
        startup.preload()
        importlib.import_module("megatron_det.trainer.loop")


def _train_in_a_fork(flags: Sequence[str], directory: str, log: Path) -> int | ProcessFailure:
    os.chdir(directory)
    with processes.started("fork", [os.environ], log) as (child,):
        try:
            return child.call(pretrain, parse_arguments(flags))
        except ProcessFailure as failure:
            return failure
