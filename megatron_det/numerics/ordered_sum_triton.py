"""The ordered sum as one kernel: load W rows, add them in the specified order, round once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# The elements that one program loads at once: 64 registers for each of its 128 threads.
_TILE = 8192
# Rows are loaded 64 at a time. Triton 3.6 takes minutes to compile a tile of thousands.
_MOST_LEVELS = 6


@triton.jit
def _add_in_pairs(tile, BLOCK: tl.constexpr, LEVELS: tl.constexpr):  # type: ignore[no-untyped-def]
    for level in tl.static_range(LEVELS):
        left, right = tl.split(tl.reshape(tile, (BLOCK, 1 << (LEVELS - 1 - level), 2)))
        tile = left + right
    return tl.reshape(tile, (BLOCK,))


@triton.jit
def _padding(rows):  # type: ignore[no-untyped-def]
    """-0.0 pads to a power of two, and changes no number that it is added to: the odd row is carried up."""
    if rows.dtype.element_ty == tl.float64:
        padding = tl.full((1, 1), -(1 << 63), tl.int64).to(tl.float64, bitcast=True)
    else:
        padding = tl.full((1, 1), -(1 << 31), tl.int32).to(tl.float32, bitcast=True)
    return padding


@triton.jit
def _widened(tile, like):  # type: ignore[no-untyped-def]
    if tile.dtype == tl.bfloat16:
        widened = (tile.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        widened = tile.to(like.dtype)
    return widened


@triton.jit
def _rounded(total, out, COUNT: tl.constexpr, BLOCK: tl.constexpr, AVERAGE: tl.constexpr):  # type: ignore[no-untyped-def]
    """The sum, or the mean. It is rounded here if `out` is bf16, and otherwise by the cast that stores it."""
    if AVERAGE:
        divisor = tl.full((BLOCK,), COUNT, total.dtype)
        # For fp32, `/` is an approximation.
        total = total / divisor if total.dtype == tl.float64 else tl.div_rn(total, divisor)
    if out.dtype.element_ty == tl.bfloat16:
        # To nearest even, in integers: Triton's bf16 conversions differ between GPU and interpreter.
        bits = total.to(tl.uint32, bitcast=True)
        bits = tl.where(total == total, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        total = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return total


@triton.jit
def _ordered_sum_kernel(  # type: ignore[no-untyped-def]
    rows,
    out,
    columns,
    COUNT: tl.constexpr,
    INNER: tl.constexpr,
    OUTER: tl.constexpr,
    BLOCK: tl.constexpr,
    AVERAGE: tl.constexpr,
):
    """The tree is 2**OUTER subtrees of 2**INNER rows."""
    column = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = column < columns
    padding = _padding(rows)
    subtrees = tl.broadcast_to(padding, (BLOCK, 1 << OUTER))
    for subtree in range(((COUNT - 1) >> INNER) + 1):
        row = (subtree * (1 << INNER) + tl.arange(0, 1 << INNER)).to(tl.int64)[None, :]
        tile = tl.load(rows + column[:, None] + row * columns, mask=inside[:, None] & (row < COUNT))
        widened = _widened(tile, padding)
        partial = _add_in_pairs(tl.where(row < COUNT, widened, padding), BLOCK, INNER)
        subtrees = tl.where(tl.arange(0, 1 << OUTER)[None, :] == subtree, partial[:, None], subtrees)
    total = _add_in_pairs(subtrees, BLOCK, OUTER)
    total = _rounded(total, out, COUNT, BLOCK, AVERAGE)
    tl.store(out + column, total.to(out.dtype.element_ty), mask=inside)


def constants(count: int, average: bool) -> dict[str, int]:
    """The kernel's compile-time arguments for `count` rows."""
    levels = (count - 1).bit_length()
    inner = min(levels, _MOST_LEVELS)
    block = min(_TILE >> max(inner, levels - inner), 1024)
    return {"COUNT": count, "INNER": inner, "OUTER": levels - inner, "BLOCK": block, "AVERAGE": average}


def ordered_sum_with_triton(rows: Tensor, out: Tensor, *, average: bool = False) -> None:
    """Write the sum of the contiguous matrix `rows` to the contiguous vector `out`."""
    count, columns = rows.shape
    fixed = constants(count, average)
    if columns:
        with torch.cuda.device(rows.device.index if rows.is_cuda else -1):
            _ordered_sum_kernel[(triton.cdiv(columns, fixed["BLOCK"]),)](rows, out, columns, **fixed)
