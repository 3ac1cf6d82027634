"""One thread in each process that answers, through the rendezvous store, when another rank asks for its log.

It is what tells a late rank from a dead one. It also notices operations that stall on a GPU, where no caller
is waiting to raise an error.

One rank reads the logs of a group, and only that group's ranks are asked for theirs. So the store's traffic is
linear in the ranks.
"""

import atexit
import datetime
import itertools
import json
import logging
import os
import sys
import threading
import time
import zlib
from typing import Any, Protocol

import torch.distributed as dist

from megatron_det.collectives import diagnosis, scratch
from megatron_det.collectives.log import Entry, Log, call_site, format_site
from megatron_det.compat import started
from megatron_det.text import name_ranks

_POLL_SECONDS = 1.0
#: How long a rank may take to answer before it is called dead.
_ANSWER_SECONDS = 4.0
#: What each rank of a group adds to the reader's time, and to the pause between two looks for its verdict.
_SECONDS_FOR_A_RANK = 0.001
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
        self._asked = 0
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
                shared = started.rendezvous_store()
                shared.add(
                    _QUESTIONS, 0
                )  # Fails at once if the host has gone. Connecting would keep retrying.
                self._store = shared.clone()
            return self._store

    def _run(self) -> None:
        reachable = True
        while not self._stopping.wait(_POLL_SECONDS):
            try:
                if reachable and dist.is_initialized():
                    self._answer()
            except (RuntimeError, ValueError):
                reachable = False
            self._look_for_stalls()

    def _look_for_stalls(self) -> None:
        """The oldest goes first: the others may only be queued behind it, and NCCL's watchdog is running."""
        now = time.monotonic()
        stalled = [
            (owner, entry)
            for owner in self.groups
            if owner.enqueues and owner.failure is None
            for entry in owner.log.entries
            if entry.issued < now - owner.timeout.total_seconds() and not entry.is_finished()
        ]
        for owner, entry in sorted(stalled, key=lambda pair: pair[1].issued):
            if owner.failure is None:
                logging.getLogger("megatron_det").error("%s", owner.fail(entry))

    def _answer(self) -> None:
        if (asked := self.store().add(f"megatron_det/asked/{self.rank}", 0)) != self._asked:
            self._asked = asked
            self.publish()

    def publish(self) -> None:
        with self._lock:
            question = self.store().add(_QUESTIONS, 0)
            main = sys._current_frames().get(threading.main_thread().ident or 0)
            now, groups = f"now at {format_site(call_site(main))}", self.groups
            logs = [(owner, owner.log.collectives, owner.log.entries) for owner in groups]
            pending = [(e, owner) for owner, _, entries in logs for e in entries if not e.is_finished()]
            if pending:
                entry, owner = min(pending, key=lambda pair: pair[0].issued)
                now += f", awaiting {entry.call} at {format_site(entry.site)} with {name_ranks(owner.ranks)}"
            values: dict[str, Any] = {
                f"megatron_det/log/{owner.name}/{self.rank}": {
                    "collectives": count,
                    "entries": [entry.as_json() for entry in entries],
                }
                for owner, count, entries in logs
            }
            report = {"now": now, "failure": self.failure, "groups": [owner.name for owner in groups]}
            values[f"megatron_det/report/{self.rank}"] = report
            self.store().multi_set(
                list(values), [zlib.compress(json.dumps(v).encode()) for v in values.values()]
            )
            self.store().set(f"megatron_det/answered/{self.rank}", str(question))

    def verdict(self, owner: Watched, entry: Entry) -> str:
        """The first rank to fail in a collective reads the logs. The others read its verdict."""
        store, peer = self.store(), entry.call.peer
        if not entry.is_collective:
            return self._ask(owner, entry, owner.ranks if peer is None else (self.rank, peer))
        key = f"megatron_det/verdict/{owner.name}/{owner.token}/{entry.sequence}"
        # The reader may die too. Each further turn has one reader, not every rank that is left.
        for turn in itertools.count():
            if store.add(f"{key}/readers/{turn}", 1) == 1:
                store.set(key, self._ask(owner, entry, owner.ranks))
            deadline = time.monotonic() + 2 * _ANSWER_SECONDS + len(owner.ranks) * _SECONDS_FOR_A_RANK
            while not store.check([key]) and time.monotonic() < deadline:
                self._answer()
                time.sleep(min(_POLL_SECONDS, 0.1 + len(owner.ranks) * _SECONDS_FOR_A_RANK))
            if store.check([key]):
                break
        return store.get(key).decode()

    def _ask(self, owner: Watched, entry: Entry, ranks: tuple[int, ...]) -> str:
        store, silent, overdue = self.store(), set(ranks), False
        question = store.add(_QUESTIONS, 1)
        store.multi_set([f"megatron_det/asked/{rank}" for rank in ranks], [str(question)] * len(ranks))
        deadline = time.monotonic() + _ANSWER_SECONDS
        while silent and not overdue:
            self._answer()
            time.sleep(0.1)
            # A pass over many ranks takes a while. Only one that starts after the deadline is the last.
            overdue = time.monotonic() > deadline
            silent = {rank for rank in silent if store.add(f"megatron_det/answered/{rank}", 0) < question}
        published = [r for r in ranks if r not in silent or store.check([f"megatron_det/report/{r}"])]
        reports = self._read("megatron_det/report", published)
        members = [rank for rank in published if owner.name in reports[rank]["groups"]]
        logs = self._read(f"megatron_det/log/{owner.name}", members)
        for rank, report in reports.items():
            report["groups"] = {owner.name: logs[rank]} if rank in logs else {}
        answers = {rank: report for rank, report in reports.items() if rank not in silent}
        others = {rank: reports.get(rank) for rank in silent}
        return diagnosis.diagnose(owner.name, self.rank, entry.as_json(), answers, others)

    def _read(self, prefix: str, ranks: list[int]) -> dict[int, Any]:
        values = self.store().multi_get([f"{prefix}/{rank}" for rank in ranks]) if ranks else []
        return {rank: json.loads(zlib.decompress(value)) for rank, value in zip(ranks, values, strict=True)}
