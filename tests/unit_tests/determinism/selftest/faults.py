"""Faults to plant before `selftest` starts its workers, which are forked on a CPU."""

import collections
import getpass
import itertools
import os
import signal
import socket
import time
import warnings

import torch

from megatron_det.collectives.transports import GlooTransport
from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismWarning
from megatron_det.numerics import fixed_point
from megatron_det.selftest import devices, training
from megatron_det.trainer import checkpoints

patches = Patches()


def _on(rank):
    return os.environ["RANK"] == str(rank)


def _flip_a_bit(tensor):
    tensor.data.view(-1).view(torch.uint8)[0] ^= 1


def transport():
    """Rank 1 receives one wrong bit in each message of floats."""
    os.environ["MEGATRON_DET_RANKS_PER_NODE"] = "1"  # or the ranks would share memory

    @patches.around(GlooTransport, "exchange")
    def exchange(real, transport, level, received, sent):
        other = received[level[1] - 1]
        works = real(transport, level, received, sent)
        if _on(1) and other.is_floating_point() and other.numel():
            transport.wait(works)
            _flip_a_bit(other[-1:])
            return []
        return works


def kernels():
    """One of Megatron's does not repeat, and on rank 2 one of ours is always wrong."""
    from megatron.core.fusions import fused_bias_swiglu

    calls = itertools.count()
    patches.around(fused_bias_swiglu, "swiglu")(lambda real, y: real(y) * (1 + next(calls) / 64))
    patches.around(fixed_point, "sum_squares")(lambda real, *args: real(*args) + _on(2))


def fallback():
    @patches.around(devices, "check_order")
    def check_order(real, *args):
        warnings.warn("The Triton kernel disagrees", DeterminismWarning, stacklevel=1)
        return real(*args)


def lost_sample():
    """A load skips a sample, which no digest of the state shows."""

    @patches.around(checkpoints, "load")
    def load(real, trainer, directory):
        step = real(trainer, directory)
        trainer.consumed_samples += 1
        return step


def error_in_a_step():
    @patches.around(training.Trainer, "step")
    def broken_step(real, trainer):
        raise RuntimeError("an illegal access")


def crash_and_hang():
    """Rank 1 dies in the sums, and rank 2 never ends its arithmetic."""
    patches.around(devices, "check_order")(
        lambda real, *args: os.kill(os.getpid(), signal.SIGSEGV) if _on(1) else real(*args)
    )
    patches.around(fixed_point, "sum_squares")(lambda real, *args: time.sleep(999) if _on(2) else real(*args))


def private_error():
    """Rank 1's error names what only rank 1 knows, and rank 0's host."""
    os.environ["NCCL_TUNER_PLUGIN"] = "/opt/secret project/tuner.so"

    @patches.around(devices, "check_order")
    def check_order(real, *args):
        if _on(1):
            raise OSError(
                f"{getpass.getuser()}@{socket.gethostname()}.lab.example cannot reach gpu-node0-ib (10.1.2.3), "
                f"or open {os.getcwd()}/notes.txt"
            )
        return real(*args)


def graphs_and_deep_ep():
    """Not a fault: both run, over their stand-ins."""
    from ..transformer_engine.captured import with_graphs

    patches.set(devices, "lacking", lambda ranks: {})

    @patches.around(training.Trainer, "__init__")
    def build(real, trainer, args):
        if isinstance(trainer, training._GraphedTrainer):
            with_graphs()
            patches.set(torch.cuda, "memory_stats", lambda: collections.defaultdict(int))
        real(trainer, args)


def no_graphs():
    """A CPU turns graphs off."""
    patches.set(devices, "lacking", lambda ranks: {})
