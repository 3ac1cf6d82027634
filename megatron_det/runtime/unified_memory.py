"""`--unified-memory`: CUDA keeps on the host the tensors for which the GPU has no room.

Every kernel still runs on the GPU, with the same operands, so no bit changes. On a CPU all is on the host already.
"""

import torch

from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError

TOO_LATE = (
    "--unified-memory must act before the model is built, which we see only in Megatron-LM's and Megatron-Bridge's "
    "loops. Drop it, or build and train under `torch.cuda.use_mem_pool`."
)


def allocate_there(patches: Patches) -> None:
    """From now on, in every thread: shards and autograd have their own, and `use_mem_pool` serves only the caller's."""
    if not stack.gpu_in_use():
        return
    from megatron.core.inference import unified_memory

    try:
        pool = unified_memory.create_unified_mempool()
    except unified_memory.UnifiedMemoryUnsupportedError as error:
        raise InputError(
            f"--unified-memory: Megatron could not compile its allocator. {error}\n"
            "Install a C++ compiler and set CUDA_HOME, or replay on more ranks."
        ) from None
    device = torch.cuda.current_device()
    torch._C._cuda_beginAllocateToPool(device, pool.id)
    patches.on_undo(lambda: torch._C._cuda_releasePool(device, pool.id))
    patches.on_undo(lambda: torch._C._cuda_endAllocateToPool(device, pool.id))
