"""Running a user's program as a job. As under torchrun, each rank is an interpreter that ends by itself."""

import atexit
import contextlib
import functools
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.compat.torch import gloo_threads
from megatron_det.errors import InputError, ReplicaDriftError
from megatron_det.launch import interpreter, launcher, local_ranks, processes
from megatron_det.runtime import placement, request
from megatron_det.runtime.endings import REFUSED, tell_the_launcher

_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_GRACE_SECONDS = 10


def run_program(main: Callable[[], None], command: Sequence[str], nproc: int | None) -> int:
    """Call `main` on every rank, and return the status of the first that fails. The process must then end.

    `command` does the same in a new process. CUDA does not survive a fork, so with a GPU each rank runs that.
    """
    count = launcher.world_size(nproc)
    if launcher.is_one_rank_of_a_job():
        launcher.adopt_slurm_variables()
        return _as_a_rank(main)

    def rank() -> int:
        if stack.gpu_in_use():
            processes.become(command)
        _seed_afresh()
        return _as_a_rank(main)

    handle, name = tempfile.mkstemp(prefix="megatron-det-")
    os.close(handle)
    try:
        listener, envs = local_ranks.rendezvous(count, {placement.FAILURES: name})
        running: dict[int, int] = {}
        with Patches() as handlers:
            _forward_signals(running, handlers)
            for number, env in enumerate(envs):
                running[_fork(rank, env, [handlers.undo, listener.close])] = number
            store = local_ranks.serve(listener)
            ending = _wait(running)
        del store
        failures = _failures(name)
    finally:
        os.unlink(name)
    if ending is None:
        return 0
    number, status = ending
    if any(each["rank"] == number for each in failures):  # its failure may only follow from another's
        number, status = failures[0]["rank"], failures[0]["status"]
        if failures[0]["mistake"]:
            raise InputError(failures[0]["mistake"])
    if status < 0 or count > 1:
        how = f"died ({signal.Signals(-status).name})" if status < 0 else f"ended with exit status {status}"
        print(f"megatron-det run: rank {number} {how}, so every rank was stopped", file=sys.stderr)
    return 128 - status if status < 0 else status


def _as_a_rank(main: Callable[[], None]) -> int:
    pid, lasting = os.getpid(), Patches()
    atexit.register(gloo_threads.wait_until_idle)  # first, so that it runs last
    atexit.register(lasting.undo)  # a thread may train on after `main`
    try:
        launcher.join(None)
        lasting.enter(request.stalls())
        main()
    except BaseException as error:
        is_the_rank = os.getpid() == pid  # and not a fork of the program's
        mistake = str(error) if isinstance(error, InputError) else None
        status = REFUSED if mistake else interpreter.status_of(error)
        is_told = is_the_rank and status and tell_the_launcher(status, mistake)
        if is_told and any(each["mistake"] for each in _failures(os.environ[placement.FAILURES])):
            pass  # the launcher says it, once
        elif mistake:
            print(f"megatron-det run: {mistake}", file=sys.stderr)
        elif not isinstance(error, ReplicaDriftError):
            interpreter.show(error)
        elif os.environ.get("RANK", "0") == "0":  # every rank has raised it
            print(f"megatron-det: {error}", file=sys.stderr, flush=True)
        return status
    return 0


def _failures(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(name).read_text().split("\n")[:-1]]


def _fork(rank: Callable[[], int], env: Mapping[str, str], first: Sequence[Callable[[], None]]) -> int:
    """Not by multiprocessing, which takes its child's input, exit handlers and choice of start method."""
    sys.stdout.flush()
    sys.stderr.flush()
    if pid := os.fork():
        return pid
    status = 1
    try:
        for action in first:
            action()
        os.setsid()  # a signal from the terminal reaches it once, through the launcher
        processes.end_with_the_parent()
        os.environ.update(env)
        status = rank()
    except BaseException:
        traceback.print_exc()
    interpreter.leave(status)


def _seed_afresh() -> None:
    """A new process has seeds of its own. After a fork, only `random` takes one by itself."""
    import numpy as np
    import torch

    torch.default_generator.seed()
    np.random.seed()


def _wait(running: dict[int, int]) -> tuple[int, int] | None:
    """The first rank that fails, with its status or minus its signal. The others then get SIGTERM."""
    first, deadline = None, None
    while running:
        time.sleep(0.01)
        for pid in list(running):
            ended, status = os.waitpid(pid, os.WNOHANG)
            number = running.pop(pid) if ended else None
            if number is not None and status and first is None:
                first, deadline = (number, os.waitstatus_to_exitcode(status)), time.monotonic()
                _send(running, signal.SIGTERM)
        if deadline and time.monotonic() > deadline + _GRACE_SECONDS:
            _send(running, signal.SIGKILL)
    return first


def _send(running: dict[int, int], number: int) -> None:
    for pid in list(running):
        try:
            os.killpg(pid, number)
        except ProcessLookupError:  # it has no group of its own yet
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


def _forward_signals(running: dict[int, int], patches: Patches) -> None:
    """A rank that waits in a collective does not notice Ctrl-C, so the third one kills it."""
    received: list[int] = []

    def forward(number: int, _: object) -> None:
        received.append(number)
        _send(running, signal.SIGKILL if received.count(signal.SIGINT) > 2 else number)

    for number in _FORWARDED:
        if (previous := signal.getsignal(number)) not in (signal.SIG_IGN, None):  # as under nohup
            signal.signal(number, forward)
            patches.on_undo(functools.partial(signal.signal, number, previous))
