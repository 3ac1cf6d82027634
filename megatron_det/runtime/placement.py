"""Where this rank is, and on which backend it can reach the others."""

import multiprocessing
import os

from megatron_det.compat import stack

#: With 1, ranks that outnumber the GPUs share them over NCCL, and not over gloo.
SHARE_VARIABLE = "MEGATRON_DET_SHARE_GPU_OVER_NCCL"


#: The file in which the ranks of `run` tell it of a failure.
FAILURES = "MEGATRON_DET_FAILURES"


def started_by_us() -> bool:
    return FAILURES in os.environ or multiprocessing.parent_process() is not None


def native_backend() -> str:
    """NCCL where each rank has a GPU of its own, or may share one over it, and gloo otherwise."""
    return "nccl" if _shares_over_nccl() or not ranks_outnumber_gpus() else "gloo"


def ranks_outnumber_gpus() -> bool:
    import torch

    return int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > torch.cuda.device_count()


def _shares_over_nccl() -> bool:
    return os.environ.get(SHARE_VARIABLE) == "1" and stack.gpu_in_use() and ranks_outnumber_gpus()
