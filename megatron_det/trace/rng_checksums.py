"""A short checksum of each RNG's state, cheap enough to take at every module. It never waits for a device."""

import ctypes
import random
import zlib
from typing import Any

import numpy
import torch

from megatron_det.compat.megatron import random_state

# The seed, the position and the first words of a Mersenne Twister; all of a GPU's Philox state.
_HEAD = 64
_TWISTER_WORDS = 624


class RngChecksums:
    """Call it for 16 bits each of: torch's CPU generator, the GPU's, Megatron's tracker, and Python's with NumPy's."""

    def __init__(self) -> None:
        self._tracked: dict[str, tuple[Any, int]] = {}

    def __call__(self) -> int:
        device = 0
        if torch.cuda.is_available() and torch.cuda.is_initialized():
            device = _checksum(torch.cuda.default_generators[torch.cuda.current_device()])
        words: Any = random.getstate()[1]
        host = hash((words[1], words[-1], *_of_numpy())) & 0xFFFF
        return _checksum(torch.default_generator) | device << 16 | self._tracker() << 32 | host << 48

    def _tracker(self) -> int:
        tracker, total = random_state.tracker_in_use(), 0
        for name, state in ((tracker and tracker.get_states()) or {}).items():
            # A tensor is replaced when its generator advances. A Generator advances in place.
            known = self._tracked.get(name)
            if known is None or known[0] is not state or isinstance(state, torch.Generator):
                known = self._tracked[name] = state, _checksum(state)
            total += known[1]
        return total & 0xFFFF


def _of_numpy() -> tuple[int, int]:
    """The position and the second word of the global generator. `get_state` copies a twister's words one by one."""
    generator = numpy.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is numpy.random.MT19937:  # its words, and then its position
        words = (ctypes.c_uint32 * (_TWISTER_WORDS + 1)).from_address(generator.ctypes.state_address)
        return words[_TWISTER_WORDS], words[1]
    state: Any = generator.state["state"]
    return state.get("pos", 0), int(state.get("key", (0, 0))[1])


def _checksum(state: Any) -> int:
    if isinstance(state, torch.Generator):
        state = state.get_state()
    return zlib.crc32(state.numpy()[:_HEAD]) & 0xFFFF
