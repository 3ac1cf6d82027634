"""Finishing a step's line while the next step runs.

A thread waits for the device, and the ranks' reports meet in the job's key-value store, where they cannot cross a
collective of the trainer's. So the line is written as soon as every device has made the step, whatever comes next.
"""

import json
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError
from megatron_det.records.mailbox import Mailbox
from megatron_det.text import name_ranks

PATIENCE_AFTER_A_FAILURE = 10.0
"""The seconds for which a rank that has failed lets the last line be finished."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.25


class Background:
    """One step at a time. `mailbox` is None for a single rank."""

    def __init__(self, mailbox: Mailbox | None, patches: Patches) -> None:
        self._mailbox, self._turn = mailbox, 0
        self._thread: threading.Thread | None = None
        self._reply: Any = None
        self._error: Exception | None = None
        self._is_given_up = threading.Event()

        @patches.around(torch.cuda.CUDAGraph, "capture_begin")
        def begin(capture_begin: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            """While one thread captures, no other may wait for an event."""
            if self._thread:
                self._thread.join()
            capture_begin(*args, **kwargs)

    def start(self, report: Callable[[], Any], conclude: Callable[[list[Any]], Any]) -> None:
        """Every rank's `report()` goes to rank 0's `conclude`, whose result `reply` gives on every rank."""
        assert self._thread is None
        device, self._turn = stack.device(), self._turn + 1

        def run() -> None:
            try:
                if device.type == "cuda":
                    torch.cuda.set_device(device)
                self._reply = self._meet(json.dumps(report()), conclude)
            except Exception as error:
                self._error = error

        thread = threading.Thread(target=run, name="megatron-det-record", daemon=True)
        thread.start()
        self._thread = thread

    def reply(self) -> Any:
        """Wait for what was started. None if nothing was."""
        if self._thread:
            self._thread.join()
        reply, error = self._reply, self._error
        self._thread = self._reply = self._error = None
        if error:
            raise error
        return reply

    def give_up(self) -> None:
        """After a failure, when a rank or a device may never answer."""
        if self._thread:
            self._thread.join(PATIENCE_AFTER_A_FAILURE)
            self._is_given_up.set()
            self._thread.join(1)

    def _meet(self, report: str, conclude: Callable[[list[Any]], Any]) -> Any:
        if self._mailbox is None:
            return None if self._is_given_up.is_set() else conclude([json.loads(report)])
        store, answer = self._mailbox.store, f"line/{self._turn}"
        keys = [f"{answer}/{rank}" for rank in range(self._mailbox.size)]
        store.set(keys[self._mailbox.rank], report)
        if self._mailbox.rank:
            self._wait(store, [answer], keys)
            reply = json.loads(store.get(answer))
        else:
            self._wait(store, keys, keys)
            reply = conclude([json.loads(each) for each in store.multi_get(keys)])
            store.set(answer, json.dumps(reply))
            store.delete_key(f"line/{self._turn - 1}")  # every rank has read it
        store.delete_key(keys[self._mailbox.rank])
        return reply

    def _wait(self, store: Any, wanted: list[str], reports: list[str]) -> None:
        """The store's own wait would hold its connection, which the trainer's thread uses too."""
        start, pause = time.monotonic(), 0.0
        while not self._is_given_up.wait(pause):
            if store.check(wanted):
                return
            if (waited := time.monotonic() - start) > store.timeout.total_seconds():
                late = [rank for rank, key in enumerate(reports) if not store.check([key])]
                raise InputError(
                    f"The run record waited {waited:.0f} s for {name_ranks(late or [0])} to report a step. "
                    "Make each step on every rank."
                )
            pause = min(max(waited / 2, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        raise TimeoutError
