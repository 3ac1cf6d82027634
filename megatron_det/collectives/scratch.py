"""Scratch memory for sums.

Host memory is reused, because touching fresh pages costs more than the sum. Device memory comes from torch's
caching allocator, which already reuses it in stream order. A sum never waits for scratch: two groups that
each held what the other needs on another rank would deadlock.
"""

import threading

import torch
from torch import Tensor

_lock = threading.Lock()
_idle: list[Tensor] = []


def take(nbytes: int, device: torch.device) -> Tensor:
    """At least `nbytes` bytes, in a length that any dtype can view."""
    if device.type == "cpu":
        with _lock:
            if _idle and (buffer := _idle.pop()).numel() >= nbytes:
                return buffer
    return torch.empty(-(-nbytes // 16) * 16, dtype=torch.uint8, device=device)


def give_back(buffer: Tensor, limit: int) -> None:
    """Keep `buffer` for the next sum of any group, unless the process would then hold over `limit` bytes."""
    if buffer.is_cpu:
        with _lock:
            if buffer.numel() + sum(map(Tensor.numel, _idle)) <= limit:
                _idle.append(buffer)


def release() -> None:
    with _lock:
        _idle.clear()
