"""Conditions under which deterministic code gives the same bits, and other code soon does not.

A stressor takes the number of the run, from 0, and returns a context manager for that run.
"""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Iterator

import torch

from megatron_det.compat import stack
from megatron_det.compat.torch import jitter
from megatron_det.kernels.replaying import poison

Stressor = Callable[[int], contextlib.AbstractContextManager[object]]

# What a lucky program finds; NaN or -1; nearly the largest fp32; a small number that looks like data.
_POISONS = (0x00, 0xFF, 0x7F, 0x3C)

# Not the global generator, which is under test, and which every rank may have seeded alike.
_chance = random.SystemRandom()


@contextlib.contextmanager
def delays(run: int = 1) -> Iterator[None]:
    """Start late and stall at random, differently on each rank. Run 0 is left alone."""
    if run == 0:
        yield
        return
    time.sleep(_chance.uniform(0, 0.01))
    with jitter.stalling(longest=0.002, period=0.01):
        yield


def poisoned_memory(run: int = 1) -> contextlib.AbstractContextManager[None]:
    """Fill uninitialised memory with another pattern in each run: zeros in run 0, and NaN in run 1."""
    return poison.filled_with(_POISONS[run % len(_POISONS)])


@contextlib.contextmanager
def shifted_allocations(run: int = 1) -> Iterator[None]:
    """Hold blocks of random sizes, so that tensors get other addresses and neighbours. Alignment is kept."""
    devices = {torch.device("cpu"), stack.device()} if run else set()
    sizes = [_chance.randrange(2**power, 2 ** (power + 1)) for power in range(4, 20) for _ in range(4)]
    blocks = [torch.empty(size, dtype=torch.uint8, device=device) for device in devices for size in sizes]
    del blocks[::2]  # leaves holes
    yield


@contextlib.contextmanager
def competing_streams(run: int = 1) -> Iterator[None]:
    """Keep the GPU busy from another stream, which reorders thread blocks. It does nothing on a CPU.

    Leave it out of a test that captures a CUDA graph.
    """
    if run == 0 or not stack.gpu_in_use():
        yield
        return
    device, done = stack.device(), threading.Event()
    stream = torch.cuda.Stream(device, priority=-1)
    with torch.cuda.stream(stream):
        load = torch.ones(2**22, device=device)

    def launch() -> None:
        with torch.cuda.stream(stream):
            for _ in range(16):
                load[: _chance.randrange(2**16, 2**22)].sin_()

    def compete() -> None:
        torch.cuda.set_device(device)
        while not done.wait(_chance.uniform(0, 0.0005)):
            launch()
            stream.synchronize()

    launch()
    thread = threading.Thread(target=compete, name="competing-stream", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        stream.synchronize()


STRESSORS: tuple[Stressor, ...] = (poisoned_memory, shifted_allocations, competing_streams, delays)
