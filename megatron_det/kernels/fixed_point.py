"""Sums that have no order: floats are rounded to a grid of 2**-exponent, and added as int64.

Scaling by a power of two is exact, so the one error is the rounding of each term, at most half a grid step.
Every device gives the same integers. Nothing here waits for the device.
"""

import functools
import importlib.util
from collections.abc import Iterator, Sequence

import numpy as np
import torch

SQUARE_BITS = 46
"""A squared norm's terms are scaled so that the largest is below 2**46."""
LIMB_BITS = 31

_ROW = 2**16  # this many terms of 2**46 add up below 2**63
_PIECE = {"cpu": 2**16, "cuda": 2**22}  # the first stays in cache


def accumulate(total: torch.Tensor, values: torch.Tensor, exponent: int, peak: torch.Tensor) -> None:
    """Add `values`, rounded to the grid, to the flat int64 tensor `total`.

    `peak` is an int32 scalar that keeps the largest magnitude seen, as float32 bits. In that order infinity
    is above every number and NaN above infinity. The caller reads it to learn whether `total` is valid.
    """
    if _fused(values):
        from megatron_det.kernels.fixed_point_triton import accumulate_with_triton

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
    """On the host, numpy's casts and its cost for each call are well below torch's."""
    if not values.numel():
        return
    sums, top = total.numpy(), peak.numpy()
    with np.errstate(invalid="ignore", over="ignore"):  # `peak` reports those
        for start, piece, floats, integers in _host_pieces(values):
            np.abs(piece, out=floats)
            np.maximum(top, floats.view(np.int32).max(), out=top)
            np.multiply(piece, np.float32(2.0**exponent), out=floats)
            integers[:] = np.rint(floats, out=floats)
            sums[start : start + len(piece)] += integers


def to_float(out: torch.Tensor, total: torch.Tensor, exponent: int) -> None:
    """Write `total`'s values to `out`, rounded to its dtype."""
    out.copy_(total).mul_(2.0**-exponent)


def largest(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The largest magnitude in tensors that are not empty, as float32 bits in an int32 scalar."""
    ends = [end for tensor in tensors for end in torch.aminmax(tensor)]
    return torch.stack(ends).float().abs_().view(torch.int32).amax()


def add_squares(limbs: torch.Tensor, values: torch.Tensor, scale: torch.Tensor) -> None:
    """Add each `round((value * scale)**2)`, exactly, to the integer `limbs[0] * 2**31 + limbs[1]`.

    `scale` is a float32 scalar and a power of two that keeps every term below 2**46.
    """
    if _fused(values):
        from megatron_det.kernels.fixed_point_triton import add_squares_with_triton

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
    total, factor = 0, scale.numpy()
    for _, piece, floats, integers in _host_pieces(values):
        np.square(np.multiply(piece, factor, out=floats), out=floats)
        integers[:] = np.rint(floats, out=floats)
        total += int(integers.sum())
    limbs.numpy()[:] += divmod(total, 2**LIMB_BITS)


def _host_pieces(flat: torch.Tensor) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """Each piece's start, its values as float32, and float32 and int64 scratch of its length."""
    values = flat.detach().numpy() if flat.dtype == torch.float32 else None
    size = min(flat.numel(), _ROW)
    floats, integers = np.empty(size, np.float32), np.empty(size, np.int64)
    for start in range(0, flat.numel(), _ROW):
        part = slice(start, start + _ROW)
        piece = flat.detach()[part].float().numpy() if values is None else values[part]
        yield start, piece, floats[: len(piece)], integers[: len(piece)]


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
