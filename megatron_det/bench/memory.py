"""Counting host tensor memory, for which torch has no public statistics."""

from collections.abc import Callable

import torch
import torch.autograd.profiler_legacy


def host_allocations(call: Callable[[], object]) -> list[int]:
    """The bytes that this thread allocates (positive) and frees (negative) during `call`, in order."""
    autograd = torch.autograd
    # The older profiler needs no tracing library, so it starts at once and prints nothing.
    config = autograd.profiler_legacy.profile(profile_memory=True).config()
    autograd._enable_profiler_legacy(config)
    try:
        call()
    finally:
        threads = autograd._disable_profiler_legacy()
    return [
        event.cpu_memory_usage() for events in threads for event in events if event.kind() == "memory_alloc"
    ]
