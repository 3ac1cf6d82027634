"""The events of the step under way, whose digests may still be on the device."""

import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from megatron_det.compat.stack import gpu_in_use
from megatron_det.compat.torch.module_calls import plain
from megatron_det.errors import InputError
from megatron_det.numerics.digest import Digests, host_words
from megatron_det.trace.format import EVENT, Label, Vocabulary

NO_DIGEST = -1
NO_MICROBATCH = -1


class EventLog(Vocabulary):
    """Any thread may add to it. `drain` is the step's only wait for the device."""

    def __init__(self) -> None:
        super().__init__()
        self.epoch = 0
        """Counts the calls of `drain`. A handle from an earlier epoch is invalid."""
        self.lock = threading.RLock()
        self._digests = Digests()
        self._hash = None if gpu_in_use() else _fast_hash()
        self._rows: list[tuple[int, int, int, int]] = []
        self._only_if_changed: list[tuple[int, int]] = []
        self._known = [0]

    def __len__(self) -> int:
        return len(self._rows)

    def number(self, label: Label) -> int:
        with self.lock:
            return super().number(label)

    def digest(self, tensor: Tensor, offset: int | None = None) -> int:
        """Start on the tensor's digest, and return a handle for `add`. Those with an `offset` add up over shards."""
        values = plain(tensor)
        if values is None:
            return NO_DIGEST
        if offset is None and self._hash and values.is_cpu:
            return self.known(self._hash(host_words(values)))
        with self.lock:
            return self._digests.add(values, offset or 0)

    def known(self, digest: int) -> int:
        """A handle for a digest that is already known. These count down from NO_DIGEST."""
        with self.lock:
            self._known.append(digest)
            return -len(self._known)

    def add(self, label: int, microbatch: int, handle: int, random: int = 0) -> None:
        self._rows.append((label, microbatch, handle, random))

    def add_if_changed(self, label: int, microbatch: int, handle: int, before: int) -> None:
        """Add an event that stays only if the two handles turn out to have different digests."""
        with self.lock:
            self._only_if_changed.append((len(self._rows), before))
            self.add(label, microbatch, handle)

    def drain(self) -> np.ndarray:
        with self.lock:
            self.epoch += 1
            rows, self._rows = self._rows, []
            conditions, self._only_if_changed = self._only_if_changed, []
            digests, self._known = self._digests.collect() + self._known[::-1], [0]
        events = np.array(
            [(label, batch, digests[handle], random) for label, batch, handle, random in rows], EVENT
        )
        return np.delete(
            events, [row for row, before in conditions if digests[rows[row][2]] == digests[before]]
        )


def _fast_hash() -> Callable[[Any], int]:
    """For digests that need not add up over shards. A CPU computes XXH3 about as fast as it reads memory."""
    try:
        from xxhash import xxh3_64_intdigest
    except ImportError:
        raise InputError(
            f"A trace without a GPU needs xxhash. Run `{sys.executable} -m pip install xxhash`."
        ) from None
    return xxh3_64_intdigest
