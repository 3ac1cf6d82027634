"""CUDA's unified memory, in which a tensor keeps its address wherever its pages are. On a CPU nothing moves.

A kernel reads the right values from either place, so a tensor in the wrong one costs time and never a bit.
"""

import torch

from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError

_HOST = -1


def allocate_there(patches: Patches) -> None:
    """From now on, in every thread: shards and autograd have their own, and `use_mem_pool` serves only the caller's."""
    if not stack.gpu_in_use():
        return
    from megatron.core.inference import unified_memory

    try:
        pool = unified_memory.create_unified_mempool()
    except unified_memory.UnifiedMemoryUnsupportedError as error:
        raise InputError(
            f"--offload-to-host: Megatron could not make its pool of unified memory. {error}\n"
            "It needs a C++ compiler and CUDA_HOME. Provide them, or replay on more ranks."
        ) from None
    device = torch.cuda.current_device()
    torch._C._cuda_beginAllocateToPool(device, pool.id)
    patches.on_undo(lambda: torch._C._cuda_releasePool(device, pool.id))
    patches.on_undo(lambda: torch._C._cuda_endAllocateToPool(device, pool.id))


def keep_on_host(tensor: torch.Tensor) -> None:
    """Kernels then reach it over the bus, and only `move` brings it to the device."""
    if stack.gpu_in_use():
        from megatron.core.inference import unified_memory

        unified_memory.advise_managed_tensor_preferred_location(tensor, device=_HOST)
    move(tensor, to_device=False)


def move(tensor: torch.Tensor, *, to_device: bool) -> None:
    """In the order of the current stream."""
    if stack.gpu_in_use():
        from megatron.core.inference import unified_memory

        unified_memory.prefetch_managed_tensor(
            tensor, device=torch.cuda.current_device() if to_device else _HOST
        )


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
