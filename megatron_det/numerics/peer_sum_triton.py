"""The ordered sum of rows that lie in other GPUs' memory, as one kernel that reads them over NVLink."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_det.numerics.ordered_sum_triton import _add_in_pairs, _padding, _rounded, _widened, constants


# With one variant for every length and address, the kernel that was checked is the kernel that runs.
@triton.jit(do_not_specialize=["columns"], do_not_specialize_on_alignment=["out"])
def _peer_sum_kernel(  # type: ignore[no-untyped-def]
    row,
    distances,
    out,
    columns,
    COUNT: tl.constexpr,
    LEVELS: tl.constexpr,
    BLOCK: tl.constexpr,
    AVERAGE: tl.constexpr,
    UNIT: tl.constexpr,
):
    peer = tl.arange(0, 1 << LEVELS)[None, :]
    rows = row + tl.load(distances + peer, mask=peer < COUNT, other=0) * UNIT
    padding = _padding(row)
    for block in range(tl.program_id(0), tl.cdiv(columns, BLOCK), tl.num_programs(0)):
        column = block * BLOCK + tl.arange(0, BLOCK)
        tile = tl.load(rows + column[:, None], mask=peer < COUNT)
        total = _add_in_pairs(tl.where(peer < COUNT, _widened(tile, padding), padding), BLOCK, LEVELS)
        total = _rounded(total, out, COUNT, BLOCK, AVERAGE)
        tl.store(out + column, total.to(out.dtype.element_ty), mask=column < columns)


def peer_sum_with_triton(
    row: Tensor, distances: Tensor, out: Tensor, *, average: bool = False, programs: int | None = None
) -> None:
    """Write to the vector `out` the sum of the rows that start `distances` times 256 bytes from `row`.

    Each row is read to the next multiple of 1,024 elements, so that loads are wide. `programs` bounds the CTAs.
    """
    count, columns = len(distances), len(out)
    levels = (count - 1).bit_length()
    block = constants(count, average)["BLOCK"]
    if blocks := triton.cdiv(columns, block):
        with torch.cuda.device(row.device.index if row.is_cuda else -1):
            _peer_sum_kernel[(min(blocks, programs or blocks),)](
                row, distances, out, columns, count, levels, block, average, 256 // row.itemsize
            )
