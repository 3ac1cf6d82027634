"""`fixed_point`'s arithmetic in one pass over memory. Its atomics are on integers, which have no order."""

import torch
import triton
import triton.language as tl

_BLOCK = 4096


@triton.jit
def _round_to_even(x):  # type: ignore[no-untyped-def]
    # From 2**23 on, every float32 is an integer. Below, adding 2**23 rounds to one.
    size = tl.abs(x)
    whole = tl.where(size < 8388608.0, (size + 8388608.0) - 8388608.0, size).to(tl.int64)
    return tl.where(x < 0, -whole, whole)


@triton.jit
def _accumulate_kernel(total, values, scale, peak, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    x = tl.load(values + index, mask=inside, other=0.0).to(tl.float32)
    tl.store(total + index, tl.load(total + index, mask=inside) + _round_to_even(x * scale), mask=inside)
    tl.atomic_max(peak, tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF), sem="relaxed")


@triton.jit
def _squares_kernel(limbs, values, scale, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(values + index, mask=index < count, other=0.0).to(tl.float32) * tl.load(scale)
    block_sum = tl.sum(_round_to_even(x * x))
    tl.atomic_add(limbs, block_sum >> 31, sem="relaxed")
    tl.atomic_add(limbs + 1, block_sum & 0x7FFFFFFF, sem="relaxed")


def accumulate_with_triton(
    total: torch.Tensor, values: torch.Tensor, exponent: int, peak: torch.Tensor
) -> None:
    if count := values.numel():
        _accumulate_kernel[(triton.cdiv(count, _BLOCK),)](
            total, values, 2.0**exponent, peak, count, _BLOCK, num_warps=8, enable_fp_fusion=False
        )


def add_squares_with_triton(limbs: torch.Tensor, values: torch.Tensor, scale: torch.Tensor) -> None:
    if count := values.numel():
        _squares_kernel[(triton.cdiv(count, _BLOCK),)](
            limbs, values, scale, count, _BLOCK, num_warps=8, enable_fp_fusion=False
        )
