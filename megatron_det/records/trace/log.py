"""The events of the step under way, whose digests may still be on the device."""

import hashlib
import threading

import numpy as np
from torch import Tensor

from megatron_det.compat.module_calls import plain
from megatron_det.kernels.digest import Digests, as_words
from megatron_det.records.trace.format import EVENT, Label

NO_DIGEST = -1
NO_MICROBATCH = -1

_CONDENSED_FROM = 2**15  # bytes
_WIDTH = 1021  # a prime, so that the rows of no usual shape line up with these


class EventLog:
    """Any thread may add to it. `drain` is the step's only wait for the device."""

    def __init__(self) -> None:
        self.labels: list[Label] = []
        self.epoch = 0
        """Counts the calls of `drain`. A ticket from an earlier epoch is void."""
        self.lock = threading.RLock()
        self._numbers: dict[Label, int] = {}
        self._digests = Digests()
        self._rows: list[tuple[int, int, int, int]] = []
        self._only_if_changed: list[tuple[int, int]] = []
        self._known = [0]

    def number(self, label: Label) -> int:
        with self.lock:
            if label not in self._numbers:
                self._numbers[label] = len(self.labels)
                self.labels.append(label)
            return self._numbers[label]

    def digest(self, tensor: Tensor, offset: int | None = None) -> int:
        """Start on the tensor's digest, and return a ticket for `add`. Those with an `offset` add up over shards."""
        values = plain(tensor)
        if values is None:
            return NO_DIGEST
        if offset is None and values.is_cpu:
            return self.known(_on_a_cpu(values))
        with self.lock:
            return self._digests.add(values, offset or 0)

    def known(self, digest: int) -> int:
        """A ticket for a digest that is at hand. These count down from NO_DIGEST."""
        with self.lock:
            self._known.append(digest)
            return -len(self._known)

    def add(self, label: int, microbatch: int, ticket: int, random: int = 0) -> None:
        self._rows.append((label, microbatch, ticket, random))

    def add_if_changed(self, label: int, microbatch: int, ticket: int, before: int) -> None:
        """Add an event that stays only if the two tickets turn out to have different digests."""
        with self.lock:
            self._only_if_changed.append((len(self._rows), before))
            self.add(label, microbatch, ticket)

    def drain(self) -> np.ndarray:
        with self.lock:
            self.epoch += 1
            rows, self._rows = self._rows, []
            conditions, self._only_if_changed = self._only_if_changed, []
            digests, self._known = self._digests.collect() + self._known[::-1], [0]
        events = np.array(
            [(label, batch, digests[ticket], random) for label, batch, ticket, random in rows], EVENT
        )
        return np.delete(
            events, [row for row, before in conditions if digests[rows[row][2]] == digests[before]]
        )


def _on_a_cpu(tensor: Tensor) -> int:
    """A digest that need not add up over shards, for a CPU, which adds much faster than it multiplies or hashes.

    A large tensor's 64-bit words are laid in rows, and only the sums of the rows and columns are hashed. To go
    unseen, changes must cancel in every row and every column, which takes at least four of them.
    """
    data, hashed = as_words(tensor)[0].numpy().view(np.uint8), hashlib.sha256()
    if len(data) >= _CONDENSED_FROM:
        whole = len(data) - len(data) % (8 * _WIDTH)
        table, data = data[:whole].view(np.int64).reshape(-1, _WIDTH), data[whole:]
        hashed.update(np.add.reduce(table, 0))
        hashed.update(np.add.reduce(table, 1))
    hashed.update(data.data)
    return int.from_bytes(hashed.digest()[:8], "little")
