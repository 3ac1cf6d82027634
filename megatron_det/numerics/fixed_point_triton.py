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
def _sum_rows_kernel(rows, out, scale, step, peak, row_count, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    total, largest, row = tl.zeros((BLOCK,), tl.int64), tl.zeros((BLOCK,), tl.int32), rows + index
    for _ in range(row_count):
        x = tl.load(row, mask=inside, other=0.0).to(tl.float32)
        total += _round_to_even(x * scale)
        largest = tl.maximum(largest, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        row += count
    if out.dtype.element_ty == tl.int64:
        tl.store(out + index, total, mask=inside)
    else:
        tl.store(out + index, total.to(tl.float32) * step, mask=inside)
    tl.atomic_max(peak, tl.max(largest), sem="relaxed")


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


def sum_rows_with_triton(rows: torch.Tensor, out: torch.Tensor, exponent: int, peak: torch.Tensor) -> None:
    """An int64 `out` gets the integers themselves."""
    if count := out.numel():
        is_direct = out.dtype in (torch.float32, torch.int64)
        wide = out if is_direct else torch.empty_like(out, dtype=torch.float32)
        block = _BLOCK // 4
        _sum_rows_kernel[(triton.cdiv(count, block),)](
            rows, wide, 2.0**exponent, 2.0**-exponent, peak, len(rows), count, block, enable_fp_fusion=False
        )
        if not is_direct:
            out.copy_(wide)


def add_squares_with_triton(limbs: torch.Tensor, values: torch.Tensor, scale: torch.Tensor) -> None:
    if count := values.numel():
        _squares_kernel[(triton.cdiv(count, _BLOCK),)](
            limbs, values, scale, count, _BLOCK, num_warps=8, enable_fp_fusion=False
        )
