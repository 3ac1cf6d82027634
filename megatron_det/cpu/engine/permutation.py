"""Moving tokens to their experts and back, and padding each expert's rows.

`launchers` replaces the functions of transformer_engine.pytorch.triton.permutation, which only launch kernels.
Nothing else reads a row map. Ours holds each token's row for each expert, or -1, in its first columns.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from megatron_det.cpu.engine.extension import Extension, tex
from megatron_det.cpu.engine.operands import widened

launchers = Extension("transformer_engine.pytorch.triton.permutation")


@launchers.provides
def make_row_id_map(routing_map: Tensor, tokens: int, experts: int) -> Tensor:
    routed = routing_map.bool().T
    row_map = torch.full((tokens, 2 * experts + 1), -1, dtype=torch.int32)
    row_map[:, :experts] = routed.flatten().cumsum(0).view(experts, tokens).mul(routed).T - 1
    return row_map


def _routes(row_map: Tensor, pad_offsets: Tensor | None) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each expert, its tokens, and their rows."""
    for expert in range(row_map.shape[1] // 2):
        tokens = (row_map[:, expert] >= 0).nonzero().flatten()
        rows = row_map[tokens, expert].long()
        yield expert, tokens, rows if pad_offsets is None else rows + pad_offsets[expert]


@launchers.provides
def permute_with_mask_map(
    x: Tensor,
    row_map: Tensor,
    probs: Tensor | None,
    scale: Tensor | None,
    pad_offsets: Tensor | None,
    num_tokens: int,
    num_experts: int,
    num_rows: int,
    *widths: int | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    routes = list(_routes(row_map, pad_offsets))

    def moved(source: Tensor, *, by_expert: bool = False) -> Tensor:
        target = source.new_zeros(num_rows if by_expert else (num_rows, source.shape[1]))
        for expert, tokens, rows in routes:
            target[rows] = source.detach()[(tokens, expert) if by_expert else tokens]
        return target

    return (
        moved(x),
        None if scale is None else moved(scale),
        None if probs is None else moved(probs, by_expert=True),
    )


@launchers.provides
def unpermute_with_mask_map(
    x: Tensor,
    row_map: Tensor,
    weights: Tensor | None,
    row_probs: Tensor | None,
    pad_offsets: Tensor | None,
    num_tokens: int,
    num_experts: int,
    width: int,
) -> tuple[Tensor, Tensor | None]:
    """A token's rows are added in the order of the experts."""
    values, total = widened(x), torch.zeros(num_tokens, width, dtype=torch.float32)
    probs = None if row_probs is None else row_probs.new_zeros(num_tokens, num_experts)
    for expert, tokens, rows in _routes(row_map, pad_offsets):
        total[tokens] += values[rows] * (1 if weights is None else widened(weights)[tokens, expert, None])
        if probs is not None and row_probs is not None:
            probs[tokens, expert] = row_probs.detach()[rows]
    return total.to(x.dtype), probs


@launchers.provides
def unpermute_with_mask_map_bwd_with_merging_probs(
    dy: Tensor, row_map: Tensor, x: Tensor, weights: Tensor, pad_offsets: Tensor | None, *sizes: int
) -> tuple[Tensor, Tensor]:
    dx, dweights = dy.new_zeros(x.shape), weights.new_zeros(weights.shape)
    for expert, tokens, rows in _routes(row_map, pad_offsets):
        own = widened(dy[tokens])
        dx[rows] = (own * widened(weights[tokens, expert, None])).to(dx.dtype)
        dweights[tokens, expert] = (own * widened(x[rows])).sum(-1).to(weights.dtype)
    return dx, dweights


@launchers.provides
def make_chunk_sort_map(sizes: Tensor, order: Tensor, num_tokens: int, num_chunks: int) -> Tensor:
    """Where each row goes. Rows beyond the last chunk stay."""
    lengths = sizes.tolist()
    *chunks, rest = torch.arange(num_tokens).split([*lengths, num_tokens - sum(lengths)])
    return torch.cat([*(chunks[index] for index in order.tolist()), rest]).argsort().int()


@launchers.provides
def sort_chunks_by_map(
    x: Tensor, row_map: Tensor, probs: Tensor | None, num_tokens: int, width: int, is_forward: bool
) -> tuple[Tensor, Tensor | None]:
    sources = row_map.argsort() if is_forward else row_map.long()
    return x.detach()[sources], None if probs is None else probs.detach()[sources]


@tex.provides
@tex.provides_as("fused_multi_row_unpadding")
def fused_multi_row_padding(x: Tensor, out: Tensor, sizes: Sequence[int], out_sizes: Sequence[int]) -> None:
    """Each group of rows is cut to its new size, or filled with zeros."""
    sources, targets = x.data[: sum(sizes)].split(list(sizes)), out.data.split(list(out_sizes))
    for source, target in zip(sources, targets, strict=True):
        target[: len(source)] = source[: len(target)]
        target[len(source) :] = 0
