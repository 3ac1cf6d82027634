"""The summation order, as arithmetic on one rank's tensors.

Neighbouring rows are added in pairs, an odd last one is carried up unchanged, and so on: five rows give
`((x0+x1)+(x2+x3))+x4`. Floats narrower than fp32 accumulate in fp32 and round once.
"""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from megatron_det.errors import DeterminismWarning

FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def is_narrow(dtype: torch.dtype) -> bool:
    """Whether `dtype` accumulates in fp32."""
    return dtype.is_floating_point and dtype.itemsize < 4


def accumulator_of(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if is_narrow(dtype) else dtype


def ordered_sum(
    rows: Tensor, out: Tensor, *, average: bool = False, wide: Tensor | int | None = None
) -> None:
    """Write the sum of the contiguous matrix `rows` to the vector `out`. `rows` may be overwritten.

    `wide` is fp32 scratch for narrow dtypes, of any size from one element for each row, or how many elements to
    allocate if it is needed. If `out` is fp32 too, their sum is not rounded.
    """
    if rows.is_cuda and (fused := prepare_kernel(rows.device, rows.dtype, out.dtype, len(rows), average)):
        fused(rows, out, average=average)
    else:
        ordered_sum_with_torch(rows, out, average=average, wide=wide)


def prepare_kernel(
    device: torch.device, dtype: torch.dtype, result: torch.dtype, count: int, average: bool
) -> Callable[..., None] | None:
    """The GPU kernel for `count` rows, if there is one. The first call compiles it, and waits for the device."""
    return _checked_kernel(device, dtype, result, count, average) if dtype in FUSED_DTYPES else None


def ordered_sum_with_torch(
    rows: Tensor, out: Tensor, *, average: bool = False, wide: Tensor | int | None = None
) -> None:
    """`ordered_sum` in torch's own operations, on any device."""
    if not is_narrow(rows.dtype):
        _ordered_sum_in_place(rows, out, average)
        return
    count, columns = rows.shape
    if not isinstance(wide, Tensor):
        fitting = columns if wide is None else min(columns, wide // count)
        wide = rows.new_empty(count * max(fitting, 1), dtype=torch.float32)
    width = wide.numel() // count
    for start in range(0, columns, width):
        window = rows[:, start : start + width]
        widened = wide[: window.numel()].view(window.shape).copy_(window)
        total = widened[0]
        _ordered_sum_in_place(widened, total, average)
        out[start : start + width].copy_(total)


def ordered_sum_around(
    rows: Tensor,
    index: int,
    own: Tensor,
    out: Tensor,
    *,
    average: bool = False,
    wide: Tensor | int | None = None,
) -> None:
    """`ordered_sum`, reading row `index` from `own` to save a copy. `own` is kept, unless it is `out`."""

    def into(a: Tensor, b: Tensor) -> Tensor:
        """An operand, and `out` where it can be, since memory that was just read is the cheapest to write."""
        return out if a is out or b is out else b if a is own else a

    vectors = list(rows.unbind())
    if is_narrow(rows.dtype) or len(vectors) == 1:
        vectors[index].copy_(own)
        ordered_sum(rows, out, average=average, wide=wide)
        return
    vectors[index] = own
    while len(vectors) > 2:
        pairs = zip(vectors[0::2], vectors[1::2], strict=False)
        odd = vectors[-1:] * (len(vectors) % 2)
        vectors = [torch.add(a, b, out=into(a, b)) for a, b in pairs] + odd
    torch.add(vectors[0], vectors[1], out=out)
    if average:
        divide(out, len(rows))


def _ordered_sum_in_place(rows: Tensor, out: Tensor, average: bool) -> None:
    count = left = rows.shape[0]
    while left > 2:
        kept = rows[0::2]
        (rows[0:-1:2] if left % 2 else kept).add_(rows[1::2])
        rows, left = kept, (left + 1) // 2
    if left == 2:
        torch.add(*rows.unbind(), out=out)
    else:
        out.copy_(rows[0])
    if average:
        divide(out, count)


def divide(total: Tensor, count: int) -> None:
    # CUDA turns division by a Python number into multiplication by its rounded reciprocal.
    total.div_(torch.full((), count, dtype=total.dtype, device=total.device))


def revealing_data(shape: tuple[int, ...], dtype: torch.dtype, seed: int) -> Tensor:
    """CPU values whose sum over the first dimension changes with the order, even after rounding to 16 bits.

    Large terms cancel, so what survives of the small ones depends on when they were added.
    """
    generator = torch.Generator(device="cpu").manual_seed(seed)
    values = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
    signs = torch.randint(-1, 2, shape, generator=generator, device="cpu")
    return torch.where(signs == 0, values / 100, signs * 30000.0).to(dtype)


def same_bits(a: Tensor, b: Tensor) -> Tensor:
    """For each element, whether the bits are equal. A NaN equals any NaN."""
    return ((a == b) & (a.signbit() == b.signbit())) | (a.isnan() & b.isnan())


@functools.cache
def _checked_kernel(
    device: torch.device, dtype: torch.dtype, result: torch.dtype, count: int, average: bool
) -> Callable[..., None] | None:
    """The Triton kernel, if it builds here and agrees with torch's operations on these rows."""
    try:
        from megatron_det.numerics.ordered_sum_triton import ordered_sum_with_triton
    except ImportError:
        return None
    rows = revealing_data((count, 1024), dtype, seed=0)
    rows[:, 0], rows[:, 1], rows[0, 2] = -0.0, torch.finfo(dtype).smallest_normal / 4, torch.inf
    rows = rows.to(device)
    fused, plain = rows.new_empty((2, 1024), dtype=result)
    try:
        # Triton compiles one variant for a single column, and one for a number that 16 does not divide.
        for columns in (1, 1023, 1024):
            ordered_sum_with_triton(rows[:, :columns].contiguous(), fused[:columns], average=average)
    except Exception as error:  # Triton needs a C compiler and a writable cache, and has many error types.
        problem = f"does not run here ({error})"
    else:
        ordered_sum_with_torch(rows, plain, average=average)
        if same_bits(fused, plain).all():
            return ordered_sum_with_triton
        problem = "disagrees with torch's arithmetic"
    warnings.warn(
        f"The Triton kernel for the ordered sum of {count} rows of {dtype} {problem}. "
        "Sums use torch's operations instead, which give the same bits more slowly.",
        DeterminismWarning,
        stacklevel=2,
    )
    return None
