"""Sums that have no order: floats are rounded to a grid of 2**-exponent, and added as int64.

Scaling by a power of two is exact, so the one error is the rounding of each term, at most half a grid step.
Every device gives the same integers. Nothing here waits for the device.
"""

import functools
import importlib.util
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import torch

SQUARE_BITS = 46
"""A squared norm's terms are scaled so that the largest is below 2**46."""
LIMB_BITS = 31

_ROW = 2**16  # this many terms of 2**46 add up below 2**63
_PIECE = {"cpu": 2**16, "cuda": 2**22}  # the first stays in cache
_thread = threading.local()


def accumulate(total: torch.Tensor, values: torch.Tensor, exponent: int, peak: torch.Tensor) -> None:
    """Add `values`, rounded to the grid, to the flat int64 tensor `total`.

    `peak` is an int32 scalar that keeps the largest magnitude seen, as float32 bits. In that order infinity
    is above every number and NaN above infinity. The caller reads it to learn whether `total` is valid.
    """
    if _fused(values):
        from megatron_det.numerics.fixed_point_triton import accumulate_with_triton

        accumulate_with_triton(total, values.reshape(-1), exponent, peak)
    elif values.is_cpu:
        accumulate_with_numpy(total, values.reshape(-1), exponent, peak)
    else:
        accumulate_with_torch(total, values.reshape(-1), exponent, peak)


def accumulate_with_torch(
    total: torch.Tensor, values: torch.Tensor, exponent: int, peak: torch.Tensor
) -> None:
    if not values.numel():
        return
    torch.maximum(peak, largest([values]), out=peak)
    for part, piece in zip(_pieces(total), _pieces(values), strict=True):
        floats, integers = _scratch(piece)
        torch.mul(piece.float(), 2.0**exponent, out=floats)
        part.add_(integers.copy_(floats.round_()))


def accumulate_with_numpy(
    total: torch.Tensor, values: torch.Tensor, exponent: int, peak: torch.Tensor
) -> None:
    """On the host, numpy's cost for each call is well below torch's, and it has no vector cast to int64.

    Adding 1.5 * 2**52 grid steps in float64 rounds to the grid, and leaves the integer in the low bits.
    """
    if values.dtype != torch.float32 or not values.numel():
        return accumulate_with_torch(total, values, exponent, peak)
    floats, sums, top = values.detach().numpy(), total.numpy(), peak.numpy()
    # As integers, the signed maximum is the largest positive float, and the unsigned one the most negative.
    size = max(int(floats.view(np.int32).max()), int(floats.view(np.uint32).max()) & 0x7FFFFFFF)
    limit, shift, shift_bits = _shift_for(exponent)
    if size >= limit:
        return accumulate_with_torch(total, values, exponent, peak)
    top[...] = max(int(top), size)
    for start in range(0, len(floats), _ROW):
        integers, window = _shifted(floats[start : start + _ROW], shift), sums[start : start + _ROW]
        integers -= shift_bits
        window += integers


def to_float(out: torch.Tensor, total: torch.Tensor, exponent: int) -> None:
    """Write `total`'s values to `out`, rounded to float32 and then to its dtype."""
    if out.dtype != torch.float16:
        out.copy_(total).mul_(2.0**-exponent)
        return
    for part, piece in zip(_pieces(out), _pieces(total), strict=True):  # the integers are beyond its range
        part.copy_(piece.float().mul_(2.0**-exponent))


def sum_rows(rows: torch.Tensor, out: torch.Tensor, exponent: int) -> torch.Tensor:
    """`accumulate` each row of a contiguous matrix, and write `to_float` of the sum to `out`. Returns the peak.

    The integers never reach memory as a whole. `out` may be one of the rows.
    """
    peak = torch.zeros((), dtype=torch.int32, device=out.device)
    if _fused(rows):
        from megatron_det.numerics.fixed_point_triton import sum_rows_with_triton

        sum_rows_with_triton(rows, out, exponent, peak)
        return peak
    width = _PIECE[out.device.type]
    for columns, part in zip(rows.split(width, dim=1), out.split(width), strict=True):
        total = torch.zeros_like(part, dtype=torch.int64)
        for row in columns:
            accumulate(total, row, exponent, peak)
        to_float(part, total, exponent)
    return peak


def largest(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The largest magnitude in tensors that are not empty, as float32 bits in an int32 scalar."""
    ends = [end for tensor in tensors for end in torch.aminmax(tensor)]
    return torch.stack(ends).float().abs_().view(torch.int32).amax()


def add_squares(limbs: torch.Tensor, values: torch.Tensor, scale: torch.Tensor) -> None:
    """Add each `round((value * scale)**2)`, exactly, to the integer `limbs[0] * 2**31 + limbs[1]`.

    `scale` is a float32 scalar and a power of two that keeps every term below 2**46.
    """
    if _fused(values):
        from megatron_det.numerics.fixed_point_triton import add_squares_with_triton

        add_squares_with_triton(limbs, values.reshape(-1), scale)
    elif values.is_cpu:
        add_squares_with_numpy(limbs, values.reshape(-1), scale)
    else:
        add_squares_with_torch(limbs, values.reshape(-1), scale)


def add_squares_with_torch(limbs: torch.Tensor, values: torch.Tensor, scale: torch.Tensor) -> None:
    sums = []
    for piece in _pieces(values):
        floats, integers = _scratch(piece)
        torch.mul(piece.float(), scale, out=floats)
        sums += [row.sum() for row in integers.copy_(floats.square_().round_()).split(_ROW)]
    rows = torch.stack(sums)
    limbs += torch.stack([rows >> LIMB_BITS, rows & (2**LIMB_BITS - 1)]).sum(dim=1)


def add_squares_with_numpy(limbs: torch.Tensor, values: torch.Tensor, scale: torch.Tensor) -> None:
    floats, factor, total = values.detach().float().numpy(), scale.numpy(), 0
    _, shift, shift_bits = _shift_for(0)
    for start in range(0, len(floats), _ROW):
        squares = floats[start : start + _ROW] * factor
        squares *= squares
        total += (int(_shifted(squares, shift).sum()) - len(squares) * shift_bits) % 2**64
    limbs.numpy()[:] += divmod(total, 2**LIMB_BITS)


@functools.cache
def _shift_for(exponent: int) -> tuple[int, float, int]:
    """The float32 bits of the least magnitude that is too large to shift, then the shift and its bits."""
    limit = 2.0 ** (51 - exponent)
    return int(np.float32(limit).view(np.int32)), 3 * limit, int(np.float64(3 * limit).view(np.int64))


def _shifted(floats: np.ndarray, shift: float) -> np.ndarray:
    """The bits of `floats + shift` in float64, in this thread's scratch, which stays in cache."""
    if not hasattr(_thread, "doubles"):
        _thread.doubles = np.empty(_ROW)
    doubles = _thread.doubles[: len(floats)]
    doubles[:] = floats
    doubles += shift
    return doubles.view(np.int64)


def _fused(values: torch.Tensor) -> bool:
    return values.is_cuda and _has_triton()


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _pieces(flat: torch.Tensor) -> Iterator[torch.Tensor]:
    size = _PIECE[flat.device.type]
    return iter((flat,) if flat.numel() <= size else flat.split(size))


def _scratch(like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return like.new_empty(like.shape, dtype=torch.float32), like.new_empty(like.shape, dtype=torch.int64)
