"""FP8 scales that outlive a cast: those of delayed scaling, and those of weights that are cast shard by shard."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_det.cpu.engine import fp8
from megatron_det.cpu.engine.extension import TORCH_DTYPES, tex
from megatron_det.cpu.engine.operands import widened
from megatron_det.errors import InputError


@tex.provides
def fused_amax_and_scale_update_after_reduction(
    reduced: Tensor,
    histories: Sequence[Tensor],
    scales: Sequence[Tensor],
    algorithm: str,
    fp8_dtype: Any,
    margin: float,
) -> None:
    """A history has a column for each scale. Row 0 gathers the next amax, and the others run from old to new."""
    if algorithm not in ("max", "most_recent"):
        raise InputError(f"The amax algorithm {algorithm!r} is unknown. Pass max or most_recent.")
    largest = torch.finfo(TORCH_DTYPES[fp8_dtype]).max * 2.0**-margin
    parts = reduced.split([len(scale) for scale in scales]) if reduced.numel() else [h[0] for h in histories]
    for part, history, scale in zip(parts, histories, scales, strict=True):
        latest = part.where(part != 0, history[0])
        was_cast = latest != 0  # otherwise the tensor keeps its history and its scale
        window = torch.cat([history[1:], latest[None]])
        amax = fp8.magnitudes(window).amax(0) if algorithm == "max" else latest
        scale.data.copy_(fp8.scale_for(amax, largest).where(was_cast & fp8.is_usable(amax), scale))
        window[0] = 0
        history.data.copy_(window.where(was_cast, history))


@tex.provides
def compute_amax(input: Tensor, amax: Tensor) -> None:
    amax.data.copy_(fp8.amax_of(widened(input)).view(amax.shape))


@tex.provides
def multi_tensor_compute_scale_and_scale_inv(
    chunk_size: int,
    overflow: Tensor,
    lists: Sequence[Sequence[Tensor]],
    largest: float,
    power_of_two: bool,
    epsilon: float,
) -> None:
    for amax, scale, scale_inv in zip(*lists, strict=True):
        found = fp8.scale_for(amax, largest, power_of_two=power_of_two, epsilon=epsilon)
        scale.data.copy_(found.view(scale.shape))
        scale_inv.data.copy_(found.reciprocal().view(scale_inv.shape))


@tex.provides
def fp8_block_scaling_compute_partial_amax(
    tensor: Tensor, amax: Tensor, h: int, w: int, start_offset: int, block_len: int
) -> None:
    """`tensor` is the run of a flattened `h` by `w` weight that begins at `start_offset`."""
    weight = torch.nn.functional.pad(
        widened(tensor).flatten(), (start_offset, h * w - start_offset - tensor.numel())
    )
    found = fp8.block_amaxes(weight.view(h, w), (block_len, block_len))
    amax.data[: len(found), : found.shape[1]] = found


@tex.provides
def fp8_block_scaling_partial_cast(
    inp: Tensor, out: Tensor, scale: Tensor, h: int, w: int, start_offset: int, block_len: int, out_dtype: Any
) -> None:
    scales = (
        fp8.per_element(scale, (block_len, block_len), (h, w)).flatten().narrow(0, start_offset, inp.numel())
    )
    data = fp8.encoded(widened(inp).flatten(), scales, TORCH_DTYPES[out_dtype])
    out.data.view(torch.uint8).copy_(data.view(out.shape))
