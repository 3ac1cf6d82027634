"""Messages between the ranks of a program whose calls we do not know, through the job's key-value store.

A collective of ours could meet one of the program's, or find a rank that makes no such step. The store has no order
to keep, and outlives `destroy_process_group`.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.compat import started
from megatron_det.compat.torch import programs
from megatron_det.errors import InputError
from megatron_det.records.exchange import Exchange
from megatron_det.text import name_ranks

STEP_PATIENCE = 120.0
"""The seconds by which a rank may be behind the others, where they must step together."""
_HANG_UP_AFTER, _SAY_AFTER = 3.0, 60.0


class Mailbox:
    """Each rank posts any number of messages and then a last one. Rank 0 reads them. Posting never waits."""

    def __init__(self) -> None:
        is_job = dist.is_initialized() and dist.get_backend() != "fake" and dist.get_world_size() > 1
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if is_job else (0, 1)
        store = started.rendezvous_store() if is_job else dist.HashStore()
        # torchrun's store outlives a restart, and a process may attach again.
        prefix = f"megatron_det/record/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        self.store: Any = dist.PrefixStore(f"{prefix}/{store.add(f'{prefix}/rank/{self.rank}', 1)}", store)
        self.last: dict[int, Any] = {}
        """On rank 0: the last message of each rank that has ended."""
        self.is_exiting = False
        """Whether the program is done with its process groups."""
        self._posted = self._deleted = self._read = 0

    def agree(self, name: str, proposal: Any) -> Any:
        """The first that any rank has proposed."""
        return json.loads(self.store.compare_set(name, "", json.dumps(proposal)))

    def post(self, message: Any, *, is_last: bool = False) -> None:
        # If rank 0 has taken the store with it, the record is lost, and the program need not be.
        with contextlib.suppress(*[dist.DistError] * bool(self.rank)):
            read = min(self.store.add("read", 0), self._posted)
            for index in range(self._deleted, read):
                self.store.delete_key(f"{self.rank}/{index}")
            self._deleted = read
            if is_last:
                self.store.set(f"ended/{self.rank}", "1")
            self.store.set(f"{self.rank}/{self._posted}", json.dumps([is_last, message]))
        self._posted += 1

    def gather(self, last: Any) -> list[Any]:
        """Post the last message. Rank 0 waits for every rank's, and returns those that came."""
        self.post(last, is_last=True)
        for _ in self.remaining_rounds() if self.rank == 0 else ():
            pass
        return [self.last[rank] for rank in sorted(self.last)]

    def rounds(self) -> Iterator[list[Any]]:
        """On rank 0: the next message of each rank, for as long as every rank has posted one or has ended."""
        while (ranks := self._running()) and self.store.check(keys := self._keys(ranks)):
            posted = dict(zip(ranks, map(json.loads, self.store.multi_get(keys)), strict=True))
            self._read = self.store.add("read", 1)
            self.last |= {rank: message for rank, (is_last, message) in posted.items() if is_last}
            if messages := [message for is_last, message in posted.values() if not is_last]:
                yield messages

    def remaining_rounds(self) -> Iterator[list[Any]]:
        """On rank 0, after its last message. It gives up on a rank that is silent for the process group's timeout."""
        since, read, has_hung_up, has_said = time.monotonic(), self._read, False, False
        while True:
            yield from self.rounds()
            if not (ranks := self._running()):
                return
            if read != self._read:
                since, read = time.monotonic(), self._read
            waited = time.monotonic() - since
            if waited > self.store.timeout.total_seconds():
                _say(
                    f"{self._late(self._keys(ranks), ranks)} did not end, so the run record is not finished."
                )
                return
            if waited > _HANG_UP_AFTER and self.is_exiting and not has_hung_up:
                has_hung_up = True
                _hang_up()
            if waited > _SAY_AFTER and not has_said:
                has_said = True
                _say(f"waiting for {self._late(self._keys(ranks), ranks)} to end, to finish the run record.")
            time.sleep(0.01)

    def _running(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.last]

    def _keys(self, ranks: Sequence[int]) -> list[str]:
        return [f"{rank}/{self._read}" for rank in ranks]

    def _late(self, keys: Sequence[str], ranks: Sequence[int]) -> str:
        return name_ranks(
            [rank for rank, key in zip(ranks, keys, strict=True) if not self.store.check([key])]
        )


class StoreExchange(Exchange):
    """For comparing replicas, where ranks must step together. One that does not is named, and nothing hangs."""

    def __init__(self, mailbox: Mailbox) -> None:
        self.rank, self.size, self.is_left = mailbox.rank, mailbox.size, False
        self._store, self._turn = mailbox.store, 0

    @property
    def is_open(self) -> bool:
        return not self.is_left

    def __call__(self, message: Any) -> list[Any]:
        store, start = self._store, time.monotonic()
        self._turn += 1
        keys = [f"all/{self._turn}/{rank}" for rank in range(self.size)]
        store.set(keys[self.rank], json.dumps(message))
        while not store.check(keys):
            time.sleep(min((waited := time.monotonic() - start) / 4, 0.5))
            late = [rank for rank, key in enumerate(keys) if waited > 1 and not store.check([key])]
            if (
                late
                and (waited > STEP_PATIENCE or store.check([f"ended/{late[0]}"]))
                and not store.check(keys)
            ):
                raise InputError(
                    f"--check-replicas compares the ranks after each optimizer step, and {name_ranks(late)} did not "
                    f"make the step that rank {self.rank} has. Drop the flag, where ranks step unevenly."
                )
        store.delete_key(f"all/{self._turn - 1}/{self.rank}")  # every rank has read it
        return [json.loads(each) for each in store.multi_get(keys)]


def _hang_up() -> None:
    """A rank that waits for this one in a collective must fail, as it does when this one has exited."""
    for group in started.process_groups():
        if dist.get_backend(group) == "det_gloo" and group.communicator.is_connected:
            programs.close_connections(group.communicator.transport.native)
        elif dist.get_backend(group) != "det_gloo" and "cpu:gloo" in dist.get_backend_config(group):
            programs.close_connections(group._get_backend(torch.device("cpu")))


def _say(text: str) -> None:
    print(f"megatron-det: {text}", file=sys.stderr, flush=True)
