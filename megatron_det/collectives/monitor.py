"""One thread in each process that answers, through the rendezvous store, when another rank asks for its log.

It is what tells a late rank from a dead one. It also notices operations that stall on a GPU, where no caller
is waiting to raise an error.
"""

import atexit
import datetime
import json
import logging
import os
import sys
import threading
import time
from typing import Any, Protocol

import torch.distributed as dist

from megatron_det.collectives import diagnosis, scratch
from megatron_det.collectives.log import Entry, Log, call_site, format_site
from megatron_det.compat.torch import c10d
from megatron_det.text import name_ranks

_POLL_SECONDS = 1.0
#: How long a rank may take to answer before it is called dead.
_ANSWER_SECONDS = 4.0
_QUESTIONS = "megatron_det/questions"

_lock = threading.Lock()
_monitor: "_Monitor | None" = None


class Watched(Protocol):
    """What the monitor needs of one rank's end of a group."""

    name: str
    token: str
    ranks: tuple[int, ...]
    rank: int
    timeout: datetime.timedelta
    log: Log
    enqueues: bool
    failure: str | None

    def fail(self, entry: Entry) -> object: ...


def _reset_in_child() -> None:
    global _lock, _monitor
    _lock, _monitor = threading.Lock(), None


os.register_at_fork(after_in_child=_reset_in_child)


def watch(owner: Watched) -> None:
    global _monitor
    with _lock:
        if _monitor is None:
            _monitor = _Monitor(owner.ranks[owner.rank])
        _monitor.groups = [*_monitor.groups, owner]


def forget(owner: Watched) -> None:
    global _monitor
    with _lock:
        if _monitor is not None and owner in _monitor.groups:
            _monitor.groups = [group for group in _monitor.groups if group is not owner]
            if not _monitor.groups:
                _monitor.stop()
                _monitor = None
                scratch.release()


def investigate(owner: Watched, entry: Entry) -> str:
    """Find out why `entry` did not complete. Takes a few seconds at most."""
    monitor = _monitor
    try:
        if monitor is None:
            return "The group was destroyed."
        verdict = monitor.verdict(owner, entry)
        monitor.failure = monitor.failure or verdict
        monitor.publish()
        return verdict
    except (RuntimeError, ValueError):
        return (
            "Died: the rendezvous store does not answer, so its host has probably ended. That is rank 0, or "
            "the launcher on rank 0's node."
        )


class _Monitor:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.groups: list[Watched] = []
        self.failure: str | None = None
        self._answered = 0
        self._store: Any = None
        self._lock, self._stopping = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="megatron_det monitor", daemon=True)
        self._thread.start()
        atexit.register(self.stop)

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._stopping.set()
        self._thread.join(_POLL_SECONDS)

    def store(self) -> Any:
        """A connection of our own: the main thread may be blocked in a call on the shared one."""
        with self._lock:
            if self._store is None:
                shared: Any = c10d.default_store()
                shared.add(
                    _QUESTIONS, 0
                )  # Fails at once if the host has gone. Connecting would keep retrying.
                self._store = shared.clone()
            return self._store

    def _run(self) -> None:
        reachable = True
        while not self._stopping.wait(_POLL_SECONDS):
            try:
                if reachable and dist.is_initialized() and self.store().add(_QUESTIONS, 0) > self._answered:
                    self.publish()
            except (RuntimeError, ValueError):
                reachable = False
            for owner in self.groups:
                if owner.enqueues and owner.failure is None:
                    self._look_for_stall(owner)

    def _look_for_stall(self, owner: Watched) -> None:
        overdue = time.monotonic() - owner.timeout.total_seconds()
        for entry in owner.log.entries.copy():
            if entry.issued < overdue and not entry.is_finished():
                logging.getLogger("megatron_det").error("%s", owner.fail(entry))
                return

    def publish(self) -> None:
        with self._lock:
            self._answered = self.store().add(_QUESTIONS, 0)
            main = sys._current_frames().get(threading.main_thread().ident or 0)
            groups = {
                owner.name: {
                    "ranks": name_ranks(owner.ranks),
                    "collectives": owner.log.collectives,
                    "entries": [entry.as_json() for entry in owner.log.entries.copy()],
                }
                for owner in self.groups
            }
            report = {"now": format_site(call_site(main)), "failure": self.failure, "groups": groups}
            self.store().set(f"megatron_det/report/{self.rank}", json.dumps(report))
            self.store().set(f"megatron_det/answered/{self.rank}", str(self._answered))

    def verdict(self, owner: Watched, entry: Entry) -> str:
        """The first rank to fail in a collective reads the logs. The others read its verdict."""
        store = self.store()
        if not entry.is_collective:
            peer = entry.call.peer
            return self._ask(owner, entry, owner.ranks if peer is None else (self.rank, peer))
        key = f"megatron_det/verdict/{owner.name}/{owner.token}/{entry.sequence}"
        if store.add(f"{key}/claims", 1) > 1:
            deadline = time.monotonic() + 2 * _ANSWER_SECONDS
            while not store.check([key]) and time.monotonic() < deadline:
                self._answer_meanwhile()
            if store.check([key]):
                return store.get(key).decode()
        verdict = self._ask(owner, entry, owner.ranks)
        store.set(key, verdict)
        return verdict

    def _answer_meanwhile(self) -> None:
        if self.store().add(_QUESTIONS, 0) > self._answered:
            self.publish()
        time.sleep(0.1)

    def _ask(self, owner: Watched, entry: Entry, ranks: tuple[int, ...]) -> str:
        store, silent = self.store(), set(ranks)
        question, deadline = store.add(_QUESTIONS, 1), time.monotonic() + _ANSWER_SECONDS
        while silent and time.monotonic() < deadline:
            self._answer_meanwhile()
            silent = {rank for rank in silent if store.add(f"megatron_det/answered/{rank}", 0) < question}
        reports = {}
        for rank in ranks:
            key = f"megatron_det/report/{rank}"
            reports[rank] = json.loads(store.get(key)) if store.check([key]) else None
        answers = {rank: report for rank, report in reports.items() if report and rank not in silent}
        others = {rank: reports[rank] for rank in silent}
        return diagnosis.diagnose(owner.name, self.rank, entry.as_json(), answers, others)
