"""The ranks on which the checks run. One that raises, crashes or hangs costs its own check, on every node.

Each process of the command has a `Team`: with `--nproc` one for all ranks, and under a launcher one for each. A team
never uses a device itself. It starts workers, and meets the other teams in a store.
"""

import collections
import contextlib
import datetime
import json
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError
from megatron_det.launch import launcher, local_ranks, processes
from megatron_det.launch.processes import Process, ProcessFailure
from megatron_det.text import name_ranks

# After one rank's failure the others get this long to give theirs, since the first to arrive may be a consequence.
_GRACE_SECONDS = 1.0
_MEETING_SECONDS = 600.0
_served: list[Any] = []


class Failed(Exception):
    """A check did not hold. The message's first line says why, and `mistake` is set where input was refused."""

    def __init__(self, message: str, mistake: str | None = None) -> None:
        super().__init__(message)
        self.mistake = mistake


class Team:
    """Every team makes each call, and gets the same result or the same error."""

    def __init__(self, envs: Sequence[Mapping[str, str]], logs: Path, timeout: float) -> None:
        self._envs = {int(env["RANK"]): env for env in envs}
        self.size, self.leads = int(envs[0]["WORLD_SIZE"]), 0 in self._envs
        self.logs, self.timeout = logs, timeout
        self._store, self._calls = _connect(envs[0], _MEETING_SECONDS), 0
        self._workers: dict[int, Process] = {}
        self._exits = contextlib.ExitStack()

    def call(self, function: Callable[..., Any], *args: Any, ranks: int = 0, timeout: float = 0) -> list[Any]:
        """Each rank's `function(join, *args)`, a JSON value. `join(backend)` initialises the default group.

        Only the first `ranks` take part, if that is given. After a `Failed`, the next call has new processes.
        """
        timeout, self._calls = timeout or self.timeout, self._calls + 1
        if not self._workers:
            method = "spawn" if stack.gpu_in_use() else "fork"  # CUDA does not survive a fork
            for rank, env in self._envs.items():
                started = processes.started(method, [env], self._log(rank))
                (self._workers[rank],) = self._exits.enter_context(started)
        for worker in self._workers.values():
            worker.submit(_work, self._calls, ranks or self.size, timeout, function, args)
        outcomes = self._share(self._collect(timeout), timeout)
        if any("result" not in outcome for outcome in outcomes):
            self.dismiss()
            raise _failure(outcomes, timeout)
        return [outcome["result"] for outcome in outcomes[: ranks or self.size]]

    def on_each(self, function: Callable[[], Any]) -> list[Any]:
        """For each rank, what `function` returned in its team. An `InputError` in one team is raised in all."""
        try:
            outcome = {"result": function()}
        except InputError as error:
            outcome = {"mistake": str(error)}
        outcomes = self._share(dict.fromkeys(self._envs, outcome), 0)
        if mistake := next((each["mistake"] for each in outcomes if "mistake" in each), None):
            raise InputError(mistake)
        return [each["result"] for each in outcomes]

    def dismiss(self) -> None:
        """End the workers, so that the next call shares nothing with the earlier ones."""
        for worker in self._workers.values():
            worker.kill()
        self._workers.clear()
        self._exits.close()

    def leave(self) -> None:
        """A launcher ends every rank as soon as one exits with an error, and rank 0's team may hold the store."""
        self.dismiss()
        self.on_each(lambda: None)
        self._store.multi_set([f"left/{rank}" for rank in self._envs], [""] * len(self._envs))
        if self.leads:
            self._store.wait([f"left/{rank}" for rank in range(self.size)])

    def _log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    def _collect(self, timeout: float) -> dict[int, dict[str, Any]]:
        alarm, outcomes = f"{self._calls}/failed", dict[int, dict[str, Any]]()
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and len(outcomes) < len(self._workers):
            pending = {worker: rank for rank, worker in self._workers.items() if rank not in outcomes}
            for worker in processes.ready(list(pending)):
                rank = pending[worker]
                outcomes[rank] = self._outcome(rank, worker)
                if "result" not in outcomes[rank]:
                    self._store.set(alarm, "")
            if self._store.check([alarm]):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        return {rank: outcomes.get(rank, {}) for rank in self._workers}

    def _outcome(self, rank: int, worker: Process) -> dict[str, Any]:
        try:
            return worker.result()
        except ProcessFailure as failure:
            said = self._log(rank).read_text(errors="replace").splitlines()[-20:] if worker.ending else []
            first, _, rest = str(failure).partition("\n")
            return {"error": first, "more": "\n".join([rest, *said]), "mistake": None, "when": 0}

    def _share(self, mine: Mapping[int, Any], patience: float) -> list[Any]:
        self._calls += 1
        keys = [f"{self._calls}/{rank}" for rank in range(self.size)]
        try:
            self._store.multi_set([keys[rank] for rank in mine], list(map(json.dumps, mine.values())))
            self._store.wait(keys, datetime.timedelta(seconds=patience + _MEETING_SECONDS))
            return [json.loads(value) for value in self._store.multi_get(keys)]
        except dist.DistError as error:
            raise ProcessFailure(f"a node has left the job, or does not answer: {error}") from None


@contextlib.contextmanager
def gathered(nproc: int, logs: Path, timeout: float) -> Iterator[Team]:
    """This process's team. `nproc` counts only without a launcher."""
    with contextlib.ExitStack() as exits:
        # The store has a process of its own, since its thread must not exist where workers are forked.
        def host(*args: Any) -> None:
            exits.enter_context(processes.started("fork", [os.environ]))[0].call(_serve, *args)

        if launcher.is_one_rank_of_a_job():
            launcher.adopt_slurm_variables()
            envs = [{**os.environ, "TORCHELASTIC_USE_AGENT_STORE": "True"}]
            if os.environ["RANK"] == "0" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
                host(None)
        else:
            listener, envs = local_ranks.rendezvous(nproc, {})
            with listener:
                host(listener.fileno())
        try:
            team = Team(envs, logs, timeout)
        except dist.DistError as error:
            raise InputError(f"the ranks cannot meet: {error}. Check MASTER_ADDR and MASTER_PORT.") from None
        exits.callback(team.dismiss)
        try:
            yield team
        except InputError:  # every team has raised it
            team.leave()
            raise
        team.leave()


def _serve(listener: int | None) -> None:
    if listener is not None:
        _served.append(local_ranks.serve(socket.socket(fileno=listener)))
        return
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    try:
        _served.append(dist.TCPStore(host, port, is_master=True, wait_for_workers=False))
    except dist.DistError as error:
        raise InputError(f"rank 0 cannot listen: {error}. Export a free MASTER_PORT.") from None


def _connect(env: Mapping[str, str], seconds: float) -> Any:
    timeout = datetime.timedelta(seconds=seconds)
    store = dist.TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=timeout)
    return dist.PrefixStore(f"megatron_det/selftest/{env.get('TORCHELASTIC_RESTART_COUNT')}", store)


def _work(call: int, ranks: int, timeout: float, function: Callable[..., Any], args: Any) -> dict[str, Any]:
    if dist.is_initialized():  # only now, when no rank is still at work in it
        dist.destroy_process_group()
    if (rank := int(os.environ["RANK"])) >= ranks:
        return {"result": None}

    def join(backend: str) -> None:
        store = dist.PrefixStore(f"{call}/group", _connect(os.environ, timeout))
        launcher.join(backend, datetime.timedelta(seconds=timeout), store=store, rank=rank, world_size=ranks)

    with Patches() as patches:
        if ranks < int(os.environ["WORLD_SIZE"]):
            for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
                patches.set_item(os.environ, name, str(ranks))
        try:
            return {"result": function(join, *args)}
        except Exception as error:
            traceback.print_exc(file=sys.stderr)
            is_ours = isinstance(error, Failed | InputError)
            first, _, rest = (str(error) if is_ours else f"{type(error).__name__}: {error}").partition("\n")
            return {
                "error": first,
                "more": rest if is_ours else traceback.format_exc(),
                "mistake": str(error) if isinstance(error, InputError) else None,
                "when": time.time(),
            }


def _failure(outcomes: list[dict[str, Any]], timeout: float) -> Failed:
    """Deaths come first, and then errors as they happened."""
    errors = collections.defaultdict(list)
    for rank, outcome in sorted(enumerate(outcomes), key=lambda pair: pair[1].get("when", 0)):
        if "error" in outcome:
            errors[outcome["error"]].append(rank)
    if not errors:
        silent = [rank for rank, outcome in enumerate(outcomes) if not outcome]
        return Failed(f"{name_ranks(silent)}: no result within {timeout:g} s")
    lines = [f"{name_ranks(ranks)}: {error}" for error, ranks in errors.items()]
    first = outcomes[next(iter(errors.values()))[0]]
    return Failed("\n".join([*lines[:8], first["more"]]).strip(), first["mistake"])
