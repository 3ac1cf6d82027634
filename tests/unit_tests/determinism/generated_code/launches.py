"""A launch of each of our Triton kernels, with each type and constant that the package gives it."""

import functools

import numpy as np
import torch

from megatron_det.numerics import digest_triton, fixed_point_triton, ordered_sum_triton, peer_sum_triton
from megatron_det.numerics.digest import COLUMNS

F32, BF16, F16, F64 = torch.float32, torch.bfloat16, torch.float16, torch.float64
I8, I16, I32, I64 = torch.int8, torch.int16, torch.int32, torch.int64


def empty(offset, dtype, *shape):
    """It starts `offset` elements after an aligned address."""
    return torch.empty(int(np.prod(shape)) + offset, dtype=dtype)[offset:].view(shape)


def launch_all(count, offset):
    """With rows of `count` elements. A new kernel needs one more line here."""
    new = functools.partial(empty, offset)
    keys, peak = torch.empty(COLUMNS, dtype=I64), torch.empty((), dtype=I32)
    for dtype, result, rows, average in (
        *((dtype, dtype, 3, True) for dtype in (F32, BF16, F16, F64)),
        *((dtype, F32, 2, False) for dtype in (BF16, F16)),  # the levels of a sum between nodes
        *((F32, result, 2, False) for result in (F32, BF16, F16)),
        (F32, F32, 130, True),  # more than one tile of rows
    ):
        ordered_sum_triton.ordered_sum_with_triton(
            new(dtype, rows, count), new(result, count), average=average
        )
    for dtype, peers, average in ((F32, 8, False), (BF16, 72, True), (F16, 3, True), (F64, 2, False)):
        distances = torch.empty(peers, dtype=I64)
        peer_sum_triton.peer_sum_with_triton(
            empty(0, dtype, count), distances, new(dtype, count), average=average
        )
    for word in (I8, I16, I32):
        digest_triton.add_with_triton(new(word, count), 5, keys, keys, new(I64, 1), 0)
        digest_triton.digest_many_with_triton(new(word, 0), np.array([[0, 0, count]]), keys, keys)
    for dtype in (F32, BF16, F16):
        fixed_point_triton.accumulate_with_triton(new(I64, count), new(dtype, count), 30, peak)
        for result in (F32, I64):
            fixed_point_triton.sum_rows_with_triton(new(dtype, 3, count), new(result, count), 30, peak)
        fixed_point_triton.add_squares_with_triton(new(I64, 2), new(dtype, count), new(F32, 1))
