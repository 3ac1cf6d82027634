"""Each rank's log of its latest operations. Text is made only when something has gone wrong."""

import collections
import contextlib
import functools
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
import typing_extensions

from megatron_det import compat
from megatron_det.collectives import captures

LENGTH = 64

_PLUMBING = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(__file__) + os.sep,
    os.path.dirname(compat.__file__) + os.sep,
    contextlib.__file__,
    threading.__file__,
    warnings.__file__,
    typing_extensions.__file__,  # torch's deprecated names pass through it.
)


class Call(NamedTuple):
    """What every rank of the group must pass alike."""

    name: str
    #: The dtype and the shape of each tensor. The shape is None where ranks may differ.
    tensors: tuple[tuple[torch.dtype, torch.Size | None], ...] = ()
    reduction: str | None = None
    #: The global rank of the root, destination or source.
    peer: int | None = None

    def __str__(self) -> str:
        details = [
            str(dtype).removeprefix("torch.") + ("" if shape is None else str(list(shape)))
            for dtype, shape in self.tensors
        ]
        if len(details) > 4:
            details[3:-1] = [f"{len(details) - 4} more of {self.elements()} elements in all"]
        if self.reduction:
            details.append(self.reduction)
        if self.peer is not None:
            details.append(f"{_PEER.get(self.name, 'to')} rank {self.peer}")
        return f"{self.name}({', '.join(details)})"

    def elements(self) -> int:
        return sum(shape.numel() for _, shape in self.tensors if shape is not None)

    def on_the_wire(self) -> object:
        """Like native backends, the transport accepts ranks that view the same elements in other shapes."""
        sizes = [(dtype, None if shape is None else shape.numel()) for dtype, shape in self.tensors]
        return self.name, sizes, self.reduction, self.peer


_PEER = {"recv": "from", "broadcast": "from", "scatter": "from"}


class Entry:
    __slots__ = ("call", "finished", "issued", "probe", "sequence", "site", "tag")

    def __init__(self, call: Call, sequence: int, tag: int = 0) -> None:
        self.call, self.sequence, self.tag = call, sequence, tag
        self.site = call_site(sys._getframe(1))
        self.issued = time.monotonic()
        self.finished = False
        #: For work that runs on a device: asks whether it has ended.
        self.probe: Callable[[], bool] | None = None

    @property
    def is_collective(self) -> bool:
        return self.call.name not in ("send", "recv")

    def is_finished(self) -> bool:
        # The probe is kept. Dropping it would destroy a CUDA event on the monitor's thread, and that waits for
        # a copy that the main thread has queued behind the very operation that stalls.
        if not self.finished and self.probe is not None:
            with captures.held_off() as may_query:
                if not may_query:  # A capture begins with the device idle.
                    return True
                self.finished |= self.probe()
        return self.finished

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.call.name,
            "text": str(self.call),
            "sequence": self.sequence,
            "peer": self.call.peer,
            "tag": self.tag,
            "collective": self.is_collective,
            "site": format_site(self.site),
            "finished": self.is_finished(),
        }


class Log:
    """The latest operations of one group on this rank, and every older one that has not finished."""

    def __init__(self) -> None:
        self._latest, self._older = collections.deque[Entry](), collections.deque[Entry]()
        self._lock = threading.Lock()
        self.collectives = 0
        self._messages: collections.Counter[tuple[str, int | None, int]] = collections.Counter()

    @property
    def entries(self) -> list[Entry]:
        """Oldest first. It takes no lock, so that the monitor never waits for the thread that it reports on."""
        latest = self._latest.copy()
        return sorted({*latest, *self._older.copy()}, key=lambda entry: (entry.issued, entry.sequence))

    def collective(self, call: Call) -> Entry:
        self.collectives += 1
        return self._append(Entry(call, self.collectives))

    def message(self, call: Call, tag: int) -> Entry:
        return self._append(Entry(call, self.count_message(call.name, call.peer, tag), tag))

    def count_message(self, name: str, peer: int | None, tag: int) -> int:
        self._messages[name, peer, tag] += 1
        return self._messages[name, peer, tag]

    def retract(self, entry: Entry) -> None:
        """Forget the latest operation, which was refused before it started."""
        self._latest.remove(entry)
        if entry.is_collective:
            self.collectives -= 1
        else:
            self._messages[entry.call.name, entry.call.peer, entry.tag] -= 1

    def _append(self, entry: Entry) -> Entry:
        self._latest.append(entry)
        if len(self._latest) > LENGTH:
            with self._lock:
                self._trim()
        return entry

    def _trim(self) -> None:
        while len(self._latest) > LENGTH:
            if not self._latest[0].finished:
                self._older.append(self._latest[0])
            self._latest.popleft()
        # No event may be queried during a capture. Asking about two for each new one empties the backlog.
        if self._older and not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            for _ in range(min(2, len(self._older))):
                self._older.popleft() if self._older[0].is_finished() else self._older.rotate(-1)


@functools.cache
def _is_plumbing(file: str) -> bool:
    return file.startswith(_PLUMBING)


def call_site(frame: FrameType | None) -> tuple[str, int] | None:
    """The nearest caller outside torch and this package."""
    while frame is not None:
        file = frame.f_code.co_filename
        if not _is_plumbing(file):
            return file, frame.f_lineno
        frame = frame.f_back
    return None


def format_site(site: tuple[str, int] | None) -> str:
    return "torch's own code" if site is None else f"{site[0]}:{site[1]}"
