"""The arithmetic of FP8, on plain tensors. Transformer Engine keeps FP8 values as uint8."""

import math

import torch
from torch import Tensor

FLOAT32_MAX = torch.finfo(torch.float32).max
_EXPONENT_BITS = 0x7F800000


def magnitudes(values: Tensor) -> Tensor:
    """What an amax is the maximum of. A NaN does not count, and an infinity does."""
    return values.abs().nan_to_num_(nan=0.0, posinf=math.inf)


def amax_of(values: Tensor) -> Tensor:
    return magnitudes(values).max().view(1) if values.numel() else values.new_zeros(1)


def scale_for(
    amax: Tensor,
    largest: float,
    *,
    power_of_two: bool = False,
    epsilon: float = 0.0,
    cap: float = FLOAT32_MAX,
) -> Tensor:
    """The factor that takes `amax` to `largest`: 1 where there is none, and `cap` where it would overflow."""
    amax = amax.clamp(min=epsilon)
    # Not `largest / amax`, which torch computes from a reciprocal, rounding twice.
    scale = (torch.full_like(amax, largest) / amax).nan_to_num_(posinf=cap)
    if power_of_two:
        scale = (scale.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    return scale.where(is_usable(amax), 1.0)


def is_usable(amax: Tensor) -> Tensor:
    return amax.isfinite() & (amax > 0)


def encoded(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded to the nearest, ties to even. Too large a value saturates, as does an infinity."""
    largest = torch.finfo(dtype).max
    return (values * scale).clamp_(-largest, largest).to(dtype).view(torch.uint8)


def decoded(data: Tensor, scale_inv: Tensor, dtype: torch.dtype) -> Tensor:
    return data.view(dtype).float().mul_(scale_inv)


def block_amaxes(matrix: Tensor, block: tuple[int, int]) -> Tensor:
    """One for each block. The last blocks of a row or a column may be short."""
    (rows, columns), (height, width) = matrix.shape, block
    padded = torch.nn.functional.pad(magnitudes(matrix), (0, -columns % width, 0, -rows % height))
    return padded.view(len(padded) // height, height, padded.shape[1] // width, width).amax((1, 3))


def per_element(per_block: Tensor, block: tuple[int, int], shape: tuple[int, ...]) -> Tensor:
    """A matrix of `shape` in which each element has the value of its block. Blocks beyond it are padding."""
    rows, columns = (torch.arange(size) // side for size, side in zip(shape, block, strict=True))
    return per_block[rows][:, columns]
