"""Starting a case's training runs, with their output in a log."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_det.compat import stack
from megatron_det.compat.cpu import portable_cpu
from megatron_det.launch import jitter
from megatron_det.launch.local_ranks import end_with_the_parent

_SERVERS = 2  # a case's first launch, and its independent second one


class Launcher:
    """Runs the built-in trainer or `script`. Close it, to end the processes that it keeps."""

    def __init__(self, script: str | None) -> None:
        self._script = script
        self._servers: dict[str, subprocess.Popen[str]] = {}

    def launch(self, flags: Sequence[str], env: Mapping[str, str], log: Path, *, again: bool) -> int:
        """Returns the exit status. A launch made `again` shares no process with one that is not.

        It so has its own hash seed and address layout, and its timing is perturbed.
        """
        env = {**env, jitter.VARIABLE: str(int(again))}
        log.write_text("")
        if self._script is None and not stack.gpu_in_use():
            return self._fork(flags, env, log)
        command = ["pretrain"] if self._script is None else ["run", self._script]
        with log.open("a") as output:
            process = _start(["megatron_det", *command, *flags], env, subprocess.DEVNULL, output, output)
        try:
            return process.wait()
        finally:
            _end(process)

    def close(self) -> None:
        while self._servers:
            _end(self._servers.popitem()[1])

    def _fork(self, flags: Sequence[str], env: dict[str, str], log: Path) -> int:
        """Libraries read variables when they load, so only launches with one environment share a server."""
        env.pop("PYTEST_CURRENT_TEST", None)
        profile = [flag for flag in flags if flag == portable_cpu.FLAG]
        key = json.dumps([profile, env], sort_keys=True)
        if (server := self._servers.pop(key, None)) is None:
            if len(self._servers) == _SERVERS:
                _end(self._servers.pop(next(iter(self._servers))))
            with log.open("a") as output:
                command = [f"{__package__}.fork_server", *profile]
                server = _start(command, env, subprocess.PIPE, subprocess.PIPE, output)
        assert server.stdin is not None and server.stdout is not None
        answer = ""
        try:
            with contextlib.suppress(BrokenPipeError):
                request = {"flags": list(flags), "log": str(log), "directory": os.getcwd()}
                print(json.dumps(request), file=server.stdin, flush=True)
            answer = server.stdout.readline()
        finally:
            if answer:
                self._servers[key] = server
            else:
                _end(server)
        return int(answer or 1)


def _start(module: list[str], env: Mapping[str, str], stdin: Any, stdout: Any, stderr: Any) -> Any:
    command = [sys.executable, "-m", *module]
    return subprocess.Popen(
        command, env=env, stdin=stdin, stdout=stdout, stderr=stderr, text=True, preexec_fn=end_with_the_parent
    )


def _end(process: "subprocess.Popen[str]") -> None:
    """Its launch and ranks end with it."""
    process.kill()
    with contextlib.suppress(BrokenPipeError), process:
        pass
