"""Choosing what uninitialised memory holds, for tests. It applies to every version.

torch's own `fill_uninitialized_memory` works only together with its deterministic algorithms, so it would
change the kernels under test. A dispatch mode would make compiled functions run eagerly.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from megatron_det.compat.patches import Patches

_FACTORIES = (
    *((torch, name) for name in ("empty", "empty_like", "empty_strided", "empty_permuted")),
    *((torch.Tensor, name) for name in ("new_empty", "new_empty_strided")),
)
_M_PERTURB = -6  # from glibc's malloc.h
_LARGEST_SMALL_REQUEST = 1 << 20  # CUDA's caching allocator serves larger ones from another pool

_in_force: list[int] = []


@contextlib.contextmanager
def filled_with(byte: int) -> Iterator[None]:
    """In this block, memory that is allocated and not written holds `byte`.

    That is certain for the `empty` functions called from Python. What C++ allocates is covered as far as the
    allocator allows: on the host under glibc, and on a device for the blocks that are cached on entry.
    """
    # torch builds these tables of its factories on first use, by identity: let it see the real ones.
    import torch._dynamo.trace_rules
    from torch.utils._device import _device_constructors

    _device_constructors()
    torch._dynamo.trace_rules.get_torch_obj_rule_map()
    with Patches() as patches:
        if not _in_force:
            for owner, name in _FACTORIES:
                patches.set(owner, name, _filling(getattr(owner, name)))
        _in_force.append(byte)
        try:
            _perturb_malloc()
            if torch.cuda.is_initialized():
                _fill_cached_blocks(byte)
            yield
        finally:
            _in_force.pop()
            _perturb_malloc()


@functools.cache  # the same function each time, or compiled callers would be compiled again
def _filling(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        tensor = factory(*args, **kwargs)
        if torch.compiler.is_compiling() or not _in_force or kwargs.get("out") is not None:
            return tensor
        if type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_meta:
            tensor.untyped_storage().fill_(_in_force[-1])  # type: ignore[attr-defined]
        return tensor

    return make


def _perturb_malloc() -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        # glibc fills with the complement of the low byte, and takes zero for "off".
        mallopt(_M_PERTURB, 0x100 | (_in_force[-1] ^ 0xFF) if _in_force else 0)


def _fill_cached_blocks(byte: int) -> None:
    if torch.cuda.get_allocator_backend() != "native":
        return
    device, stream = torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream
    sizes: list[int] = []
    for segment in torch.cuda.memory_snapshot():
        if (segment["device"], segment["stream"]) == (device, stream):
            for size in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
                piece = _LARGEST_SMALL_REQUEST if segment["segment_type"] == "small" else size
                sizes += [min(piece, size - start) for start in range(0, size, piece)]
    sizes.sort(reverse=True)
    # Held together, so that each request is served by another free block.
    held = [torch.full((size,), byte, dtype=torch.uint8, device=device) for size in sizes]
    del held
