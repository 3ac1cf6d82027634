"""The digest in one pass over device memory, with no scratch."""

import numpy as np
import torch
import triton
import triton.language as tl

from megatron_det.numerics.transfers import upload

_ROWS = 16


@triton.jit(do_not_specialize=["first", "count", "slot"])
def _digest_kernel(  # type: ignore[no-untyped-def]
    words, row_keys, column_keys, out, first, count, slot, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    first = first.to(tl.int64)
    count = count.to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    top = first // COLUMNS + tl.program_id(0).to(tl.int64) * ROWS
    sums = tl.zeros([COLUMNS], dtype=tl.int64)
    for step in range(ROWS):
        start = (top + step) * COLUMNS - first
        index = start + columns
        row = tl.load(words + index, mask=(index >= 0) & (index < count), other=0)
        sums += row.to(tl.int64) * tl.load(row_keys + top + step, mask=start < count, other=0)
    # Integer addition is associative, so the order in which programs arrive cannot change the result.
    tl.atomic_add(out + slot, tl.sum(sums * tl.load(column_keys + columns), axis=0))


def add_with_triton(
    words: torch.Tensor,
    first: int,
    row_keys: torch.Tensor,
    column_keys: torch.Tensor,
    out: torch.Tensor,
    slot: int,
) -> None:
    """Add the digest of `words` to `out[slot]`."""
    count, columns = words.numel(), column_keys.numel()
    grid = (triton.cdiv(first % columns + count, _ROWS * columns),)
    with torch.cuda.device_of(words):
        _digest_kernel[grid](
            words, row_keys, column_keys, out, first, count, slot, ROWS=_ROWS, COLUMNS=columns, num_warps=8
        )


@triton.jit
def _digest_many_kernel(  # type: ignore[no-untyped-def]
    like, blocks, row_keys, column_keys, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    block = blocks + tl.program_id(0).to(tl.int64) * 5
    words = tl.load(block).to(tl.pointer_type(like.dtype.element_ty))
    first, count, top, slot = tl.load(block + 1), tl.load(block + 2), tl.load(block + 3), tl.load(block + 4)
    columns = tl.arange(0, COLUMNS)
    sums = tl.zeros([COLUMNS], dtype=tl.int64)
    for step in range(ROWS):
        start = (top + step) * COLUMNS - first
        index = start + columns
        row = tl.load(words + index, mask=(index >= 0) & (index < count), other=0)
        sums += row.to(tl.int64) * tl.load(row_keys + top + step, mask=start < count, other=0)
    tl.atomic_add(out + slot, tl.sum(sums * tl.load(column_keys + columns), axis=0))


def digest_many_with_triton(
    like: torch.Tensor, table: np.ndarray, row_keys: torch.Tensor, column_keys: torch.Tensor
) -> torch.Tensor:
    """The digests of runs of words of `like`'s type and device. A row of `table` is an address, `first` and a count."""
    columns = column_keys.numel()
    first, count = table[:, 1], table[:, 2]
    programs = np.maximum(-(-(first % columns + count) // (_ROWS * columns)), 1)
    slots = np.repeat(np.arange(len(table)), programs)
    tops = first[slots] // columns + (np.arange(len(slots)) - (programs.cumsum() - programs)[slots]) * _ROWS
    # One copy brings the programs' rows and the zeros to add to. Both start at a multiple of 16 bytes.
    rows, room = np.column_stack([table[slots], tops, slots]).ravel(), len(table) + len(table) % 2
    both = upload(np.concatenate([np.zeros(room, np.int64), rows]), like)
    out, blocks = both[: len(table)], both[room:]
    with torch.cuda.device_of(like):
        _digest_many_kernel[(len(slots),)](
            like.new_empty(1), blocks, row_keys, column_keys, out, ROWS=_ROWS, COLUMNS=columns, num_warps=8
        )
    return out
