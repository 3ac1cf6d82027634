"""Running a function as a job: on local ranks, or as one rank under torchrun or Slurm."""

import datetime
import os
import sys
from collections.abc import Callable
from typing import Any

from megatron_det.compat import stack
from megatron_det.cpu import startup
from megatron_det.errors import InputError, ReplicaDriftError
from megatron_det.launch import variables
from megatron_det.launch.local_ranks import start_ranks
from megatron_det.runtime import request
from megatron_det.runtime.placement import _shares_over_nccl, native_backend


def is_one_rank_of_a_job() -> bool:
    """Whether torchrun, or srun with several tasks, started this process."""
    return bool(variables.of_this_rank())


def world_size(nproc: int | None) -> int:
    """The number of ranks that `run_job` will have."""
    if nproc is not None and nproc < 1:
        raise InputError(f"--nproc is {nproc}. Give 1 or more.")
    if not is_one_rank_of_a_job():
        return nproc or 1
    if nproc is not None:
        raise InputError("--nproc starts ranks, and torchrun or Slurm has already done so. Drop --nproc.")
    return int(variables.of_this_rank()["WORLD_SIZE"])


def join(backend: str | None, timeout: datetime.timedelta | None = None, **options: Any) -> None:
    """Take this rank's GPU, and initialise the default group, with any further `options`.

    `backend` is a name for torch, "native" or "fixed-order" for one that suits this machine, or None.
    """
    import torch
    import torch.distributed as dist

    startup.preload()
    if stack.gpu_in_use():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    if _shares_over_nccl():
        # NCCL takes one rank for each GPU of a host. Ranks that are hosts of their own talk over its sockets.
        os.environ.update(NCCL_HOSTID=f"megatron-det-rank-{os.environ['RANK']}", NCCL_NET="Socket")
    if backend is None:
        return
    name = native_backend() if backend in ("native", "fixed-order") else backend
    if backend.startswith(("det_", "fixed-order")):
        from megatron_det.collectives.backends import fixed_order_backend

        name = fixed_order_backend(name.removeprefix("det_"))
    dist.init_process_group(name, timeout=timeout, **options)


def run_job(
    function: Callable[..., int | None], args: tuple[Any, ...], nproc: int | None, *, backend: str | None
) -> int:
    """Call `function(*args)` on every rank, after `join(backend)`, and return the worst exit status."""
    ranks = world_size(nproc)
    if is_one_rank_of_a_job():
        adopt_slurm_variables()
        status = _rank_main(function, args, backend)
        import torch.distributed as dist

        if dist.is_initialized():
            dist.destroy_process_group()
        return status
    if not stack.gpu_in_use():
        # Import once, then fork. CUDA does not survive a fork, so with a GPU each rank starts afresh.
        startup.preload()
    method = "spawn" if stack.gpu_in_use() else "fork"
    return max(start_ranks(_rank_main, (function, args, backend), ranks, start_method=method))


def adopt_slurm_variables() -> None:
    os.environ.update(variables.of_this_rank())
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise InputError(
            f"{' and '.join(missing)} must be set, so that the ranks can find each other. "
            "Export the first node's address and a free port, or start the job with torchrun."
        )


def _rank_main(function: Callable[..., int | None], args: tuple[Any, ...], backend: str | None) -> int:
    join(backend)
    with request.stalls():
        try:
            return function(*args) or 0
        except ReplicaDriftError as drift:  # every rank has raised it
            if os.environ.get("RANK", "0") == "0":
                print(f"megatron-det: {drift}", file=sys.stderr, flush=True)
            return 1
