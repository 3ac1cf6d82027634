"""Packed sequences (the `thd` format): tokens come first, and `cu_seqlens` has the bounds of the sequences.

Context parallelism cuts each sequence into two chunks for each rank, and gives a rank one from either end. These
are the two halves of its part. Its softmax statistics (`lse`) are [heads, tokens], as on Hopper.
"""

from itertools import pairwise

import torch
from torch import Tensor

from megatron_det.cpu.engine.extension import tex


def spans(cu_seqlens: Tensor, padded: Tensor | None = None) -> list[slice]:
    """The tokens of each sequence. `padded` has their starts, where there is padding between them."""
    starts = (cu_seqlens if padded is None else padded)[:-1].tolist()
    return [slice(start, start + n) for start, n in zip(starts, cu_seqlens.diff().tolist(), strict=True)]


def _chunks(cu_seqlens: Tensor, count: int, *chosen: int) -> Tensor:
    """The tokens in the chosen chunks of every sequence, when each is cut into `count`."""
    return torch.cat(
        [
            torch.arange(start, end).view(count, (end - start) // count)[chunk]
            for start, end in pairwise(cu_seqlens.tolist())
            for chunk in chosen
        ]
    )


def _filled(x: Tensor, tokens: int) -> Tensor:
    """With zeros for the tokens after the last sequence."""
    return torch.cat([x, x.new_zeros(tokens - len(x), *x.shape[1:])])


@tex.provides
def convert_thd_to_bshd(x: Tensor, cu_seqlens: Tensor, batch_size: int, max_seqlen: int) -> Tensor:
    return _filled(torch.stack([_filled(x.detach()[at], max_seqlen) for at in spans(cu_seqlens)]), batch_size)


@tex.provides
def convert_bshd_to_thd(x: Tensor, cu_seqlens: Tensor, tokens: int) -> Tensor:
    return _filled(torch.cat([x.detach()[i, :n] for i, n in enumerate(cu_seqlens.diff().tolist())]), tokens)


@tex.provides
def thd_get_partitioned_indices(cu_seqlens: Tensor, tokens: int, cp_size: int, rank: int) -> Tensor:
    return _chunks(cu_seqlens, 2 * cp_size, rank, 2 * cp_size - 1 - rank).int()


def _rank_order(cu_seqlens: Tensor, cp_size: int, tokens: int) -> Tensor:
    return torch.cat([thd_get_partitioned_indices(cu_seqlens, tokens, cp_size, r) for r in range(cp_size)])


@tex.provides
def thd_sequence_order_to_cp_rank_order(x: Tensor, cu_seqlens: Tensor, cp_size: int, tokens: int) -> Tensor:
    return x.detach()[_rank_order(cu_seqlens, cp_size, tokens)]


@tex.provides
def thd_cp_rank_order_to_sequence_order(x: Tensor, cu_seqlens: Tensor, cp_size: int, tokens: int) -> Tensor:
    return x.detach()[_rank_order(cu_seqlens, cp_size, tokens).argsort()]


@tex.provides
def thd_copy_valid_tokens_from_per_split_to_rank_local(
    out: Tensor, x: Tensor, padded: Tensor, cu_seqlens: Tensor
) -> None:
    for at in spans(cu_seqlens, padded):
        out.data[at] = x.detach()[at]


@tex.provides
def thd_read_half_tensor(x: Tensor, cu_seqlens: Tensor, half: int) -> Tensor:
    return _filled(x.detach()[_chunks(cu_seqlens, 2, half)], len(x) // 2)


@tex.provides
def thd_read_second_half_lse(lse: Tensor, cu_seqlens: Tensor, packed: bool, tokens: int) -> Tensor:
    return _filled(lse.T[_chunks(cu_seqlens, 2, 1)], tokens).T.contiguous()


@tex.provides
def thd_second_half_lse_correction(lse: Tensor, step: Tensor, cu_seqlens: Tensor, packed: bool) -> None:
    at = _chunks(cu_seqlens, 2, 1)
    lse.data[:, at] = lse[:, at].logaddexp(step[:, : len(at)])


@tex.provides
def thd_out_correction(
    out: Tensor,
    step: Tensor,
    old_lse: Tensor,
    lse: Tensor,
    step_lse: Tensor,
    cu_seqlens: Tensor,
    only_second_half: bool,
    packed: bool,
) -> None:
    """Merge the output for one more block of keys into `out`. `lse` already counts that block."""
    at = _chunks(cu_seqlens, 2, 1) if only_second_half else _chunks(cu_seqlens, 1, 0)
    old, new = ((part - lse[:, at]).exp().T[..., None] for part in (old_lse[:, at], step_lse[:, : len(at)]))
    out.data[at] = (out[at] * old + step[: len(at)] * new).to(out.dtype)


@tex.provides
def thd_grad_correction(grad: Tensor, step: Tensor, cu_seqlens: Tensor, first: str, second: str) -> None:
    """Apply "add", "copy", "zero" or "none" to each half. `step` holds only the halves that are read."""
    whole = {first, second} <= {"add", "copy"}
    for half, action in enumerate((first, second)):
        at = _chunks(cu_seqlens, 2, half)
        values = step[at] if whole else step[: len(at)]
        if action == "add":
            grad.data[at] += values
        elif action != "none":
            grad.data[at] = values if action == "copy" else 0
