"""Running a test on several local ranks."""

import datetime
import faulthandler
import multiprocessing
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from megatron_det.compat import stack
from megatron_det.launch import launcher
from megatron_det.launch.local_ranks import start_ranks
from megatron_det.launch.processes import ProcessFailure

T = TypeVar("T")

_PRELOADED = ("megatron_det.launch._preload", "megatron_det.trainer.loop", "megatron_det.runtime.recorder")


class RankError(AssertionError):
    """A rank raised, died or did not finish in time."""


def run_on_ranks(
    function: Callable[..., T],
    world_size: int,
    *args: Any,
    backend: str | None = "gloo",
    env: Mapping[str, str] | None = None,
    timeout: float = 300.0,
) -> list[T]:
    """Call `function(*args)` in `world_size` new processes, and return the results in rank order.

    The function must be importable, and its arguments and result must pickle. Each process has the default
    process group on `backend`. "native" and "fixed-order" choose one that suits this machine. With `backend=None`
    it has torchrun's variables instead, and initialises the group itself.
    Megatron is ready to import, on the CPU if there is no GPU.

    The first failure ends every rank and raises `RankError` with that rank's traceback.
    """
    # CUDA does not survive a fork. On the CPU, forking from a loaded server saves seconds for each rank.
    tools = [name for name in ("pytest", "hypothesis") if name in sys.modules]
    multiprocessing.set_forkserver_preload([*_PRELOADED, *tools])
    method = "spawn" if stack.gpu_in_use() else "forkserver"
    call = (function, args, backend, timeout)
    try:
        return start_ranks(_rank_main, call, world_size, start_method=method, env=env, timeout=timeout)
    except ProcessFailure as failure:
        raise RankError(str(failure)) from None


def _rank_main(function: Callable[..., T], args: tuple[Any, ...], backend: str | None, timeout: float) -> T:
    import torch

    faulthandler.dump_traceback_later(0.9 * timeout, file=2)  # where a rank that hangs is stuck
    launcher.join(backend, datetime.timedelta(seconds=timeout))
    torch.set_num_threads(1)
    return function(*args)
