"""Sums that have no order: floats are rounded to a grid of 2**-exponent, and added as int64.

Scaling by a power of two is exact, so the one error is the rounding of each term, at most half a grid step.
Every device gives the same integers. Nothing here waits for the device.
"""

import functools
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from megatron_det.numerics import has_triton, host_loops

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


def move(total: torch.Tensor, values: torch.Tensor, exponent: int, peak: torch.Tensor) -> None:
    """`accumulate`, and then zero `values`. The compiled loop does both in one pass."""
    if (loops := host_loops()) and values.is_cpu and values.dtype == torch.float32 and values.is_contiguous():
        values, top, (limit, shift, _) = values.detach().view(-1), peak.numpy(), _shift_for(exponent)
        done, size = loops.move(total.numpy(), values.numpy(), shift, limit)
        top[...] = max(int(top), size)
        if size < limit:
            return
        total, values = total[done:], values[done:]
    accumulate(total, values, exponent, peak)
    values.zero_()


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
    size = _largest_bits(floats)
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


def sum_rows(rows: torch.Tensor | Sequence[torch.Tensor], out: torch.Tensor, exponent: int) -> torch.Tensor:
    """`accumulate` each row, and write `to_float` of the sum to `out`, which may be one of them. Returns the peak.

    The integers never reach memory as a whole. A matrix must be contiguous.
    """
    peak = torch.zeros((), dtype=torch.int32, device=out.device)
    if isinstance(rows, torch.Tensor) and _fused(rows):
        _sum_rows_fused(rows, out, exponent, peak)
    elif out.is_cpu and out.dtype == rows[0].dtype == torch.float32 and host_loops():
        _sum_rows_on_host(list(rows), out, exponent, peak)
    else:
        sum_rows_as_integers(list(rows), out, exponent, peak)
    return peak


def rows_to_grid(rows: torch.Tensor, total: torch.Tensor, exponent: int, peak: torch.Tensor) -> None:
    """Write to `total` what `accumulate` would add to it for the rows of a contiguous matrix."""
    if _fused(rows):
        return _sum_rows_fused(rows, total, exponent, peak)
    total.zero_()
    for row in rows:
        accumulate(total, row, exponent, peak)


def _sum_rows_fused(rows: torch.Tensor, out: torch.Tensor, exponent: int, peak: torch.Tensor) -> None:
    from megatron_det.numerics.fixed_point_triton import sum_rows_with_triton

    sum_rows_with_triton(rows, out, exponent, peak)


def sum_rows_as_integers(
    rows: Sequence[torch.Tensor], out: torch.Tensor, exponent: int, peak: torch.Tensor
) -> None:
    for part, *pieces in zip(_pieces(out), *map(_pieces, rows), strict=True):
        total = torch.zeros_like(part, dtype=torch.int64)
        for piece in pieces:
            accumulate(total, piece, exponent, peak)
        to_float(part, total, exponent)


def _sum_rows_on_host(
    rows: Sequence[torch.Tensor], out: torch.Tensor, exponent: int, peak: torch.Tensor
) -> None:
    """Whole numbers add exactly in float64 below 2**53. A stretch with larger ones takes the integers' way."""
    arrays, result, top = [row.detach().numpy() for row in rows], out.detach().numpy(), peak.numpy()
    limit = _shift_for(exponent + (len(rows) - 1).bit_length() - 2)[0]
    start = 0
    while start < len(result):
        rest = tuple(array[start:] for array in arrays)
        done, size = host_loops().sum_rows(rest, result[start:], 2.0**exponent, limit)
        top[...] = max(int(top), size)
        start += done
        if size >= limit:
            window = slice(start, start + _ROW)
            sum_rows_as_integers([row[window] for row in rows], out[window], exponent, peak)
            start += _ROW


@functools.cache
def prepare_kernels(device: torch.device, dtype: torch.dtype, count: int) -> None:
    """Compile what a sum of `count` rows needs, whole or in levels."""
    # Triton compiles one variant for a single column, and one for a number that 16 does not divide.
    for columns in (1, 15, 16):
        rows = torch.zeros(count, columns, dtype=dtype, device=device)
        peak = sum_rows(rows, torch.empty_like(rows[0]), 0)
        rows_to_grid(rows, torch.empty_like(rows[0], dtype=torch.int64), 0, peak)


def largest(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The largest magnitude in tensors that are not empty, as float32 bits in an int32 scalar."""
    ends = [end for tensor in tensors for end in torch.aminmax(tensor)]
    return torch.stack(ends).float().abs_().view(torch.int32).amax()


def sum_squares(tensors: Sequence[torch.Tensor], exponent: int, device: torch.device) -> torch.Tensor:
    """The exact sum of each `round((value * 2**exponent)**2)`, as the integer `limbs[0] * 2**31 + limbs[1]`.

    `exponent` keeps every term below 2**46.
    """
    if device.type == "cpu" and (loops := host_loops()):
        total = sum(
            loops.sum_squares(piece, 2.0**exponent) for each in tensors for piece in _host_pieces(each)
        )
        return torch.tensor(divmod(total, 2**LIMB_BITS), device=device)
    add = add_squares_with_torch
    if device.type == "cuda" and has_triton():
        from megatron_det.numerics.fixed_point_triton import add_squares_with_triton as add
    limbs = torch.zeros(2, dtype=torch.int64, device=device)
    scale = torch.full((), 2.0**exponent, dtype=torch.float32, device=device)
    for tensor in tensors:
        add(limbs, tensor.reshape(-1), scale)
    return limbs


def count_nonzero(tensor: torch.Tensor) -> torch.Tensor | int:
    """On the host, numpy counts booleans several times faster than torch counts floats."""
    if not tensor.is_cpu:
        return tensor.count_nonzero()
    return sum(int(np.count_nonzero(piece != 0)) for piece in _host_pieces(tensor))


def add_squares_with_torch(limbs: torch.Tensor, values: torch.Tensor, scale: torch.Tensor) -> None:
    sums = []
    for piece in _pieces(values):
        floats, integers = _scratch(piece)
        torch.mul(piece.float(), scale, out=floats)
        sums += [row.sum() for row in integers.copy_(floats.square_().round_()).split(_ROW)]
    rows = torch.stack(sums)
    limbs += torch.stack([rows >> LIMB_BITS, rows & (2**LIMB_BITS - 1)]).sum(dim=1)


def _host_pieces(tensor: torch.Tensor) -> Iterator[np.ndarray]:
    """The elements as float32, in pieces of at most `_ROW`."""
    floats = tensor.float().numpy(force=True).ravel()
    return (floats[start : start + _ROW] for start in range(0, len(floats), _ROW))


def _largest_bits(floats: np.ndarray) -> int:
    # As integers, the signed maximum is the largest positive float, and the unsigned one the most negative.
    return max(int(floats.view(np.int32).max()), int(floats.view(np.uint32).max()) & 0x7FFFFFFF)


@functools.cache
def _shift_for(exponent: int) -> tuple[int, float, int]:
    """The float32 bits of the least magnitude that is too large to shift, then the shift and its bits."""
    limit = 2.0 ** (51 - exponent)
    return (
        int(np.float32(min(limit, 2.0**120)).view(np.int32)),
        3 * limit,
        int(np.float64(3 * limit).view(np.int64)),
    )


def _shifted(floats: np.ndarray, shift: float) -> np.ndarray:
    """The bits of `floats + shift` in float64, in this thread's scratch."""
    doubles = _host_scratch(len(floats))
    doubles[:] = floats
    doubles += shift
    return doubles.view(np.int64)


def _host_scratch(count: int) -> np.ndarray:
    """This thread's float64 array, which stays in cache."""
    if not hasattr(_thread, "scratch"):
        # numpy aligns to 16 bytes, so each 64-byte store would cross two cache lines.
        array = np.empty(_ROW + 8)
        _thread.scratch = array[-array.ctypes.data % 64 // array.itemsize :]
    return _thread.scratch[:count]


def _fused(values: torch.Tensor) -> bool:
    return values.is_cuda and has_triton()


def _pieces(flat: torch.Tensor) -> Iterator[torch.Tensor]:
    size = _PIECE[flat.device.type]
    return iter((flat,) if flat.numel() <= size else flat.split(size))


def _scratch(like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return like.new_empty(like.shape, dtype=torch.float32), like.new_empty(like.shape, dtype=torch.int64)
