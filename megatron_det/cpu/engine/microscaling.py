"""Transformer Engine's MXFP8 and NVFP4 tensors, whose scales each cover 32 or 16 neighbouring elements.

Scales are never swizzled here. NVFP4's stochastic rounding draws from the default generator, as its kernel does.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_det.compat.classes import is_a
from megatron_det.cpu.engine import fp8
from megatron_det.cpu.engine.extension import TORCH_DTYPES, DType, missing, tex

QUANTIZERS, STORAGES = ("MXFP8Quantizer", "NVFP4Quantizer"), ("MXFP8TensorStorage", "NVFP4TensorStorage")
_MX, _NV = 32, 16
_E4M3, _E2M1 = torch.float8_e4m3fn, (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_RANGE = 448.0 * 6.0


def _fields(quantizer: Any) -> list[str]:
    parts = [f"_{usage}_{part}" for usage in ("rowwise", "columnwise") for part in ("data", "scale_inv")]
    return parts + ["_amax_rowwise", "_amax_columnwise"] * is_a(quantizer, "NVFP4Quantizer")


def created(quantizer: Any, shape: Sequence[int], dtype: torch.dtype) -> Any:
    metadata = quantizer.storage_metadata(dtype)
    fields = metadata["nontensor_kwargs"] | dict.fromkeys(name[1:] for name in _fields(quantizer))
    if not quantizer.internal:
        fields |= {"shape": list(shape), "dtype": dtype, "device": torch.device("cpu")}
    tensor = metadata["cls"](**fields | {"with_gemm_swizzled_scales": False})
    _keep_copies(tensor, quantizer, shape)
    return tensor


def _keep_copies(tensor: Any, quantizer: Any, shape: Sequence[int]) -> None:
    wanted = quantizer.inner_tensor_specs(tuple(shape))
    for name in _fields(quantizer):
        if name not in wanted:
            setattr(tensor, name, None)
        elif getattr(tensor, name) is None:
            setattr(tensor, name, torch.zeros(wanted[name][0], dtype=wanted[name][1]))


def _fill(target: Tensor, corner: Tensor) -> None:
    target.data[: len(corner), : corner.shape[1]] = corner


def write(tensor: Any, values: Tensor, quantizer: Any, *, skip: bool) -> None:
    _keep_copies(tensor, quantizer, values.shape)
    if skip or not values.numel():
        return
    matrix = values.float().reshape(math.prod(values.shape[:-1]), -1)
    for usage in ("rowwise", "columnwise"):
        if getattr(tensor, f"_{usage}_data") is not None:
            (_write_nvfp4 if is_a(quantizer, "NVFP4Quantizer") else _write_mxfp8)(
                tensor, usage, matrix, quantizer
            )


def read(tensor: Any, usage: str) -> Tensor:
    """A column-wise NVFP4 copy keeps its Hadamard transform, which cancels in the product of two."""
    data, scale_inv = getattr(tensor, f"_{usage}_data"), getattr(tensor, f"_{usage}_scale_inv")
    if is_a(tensor, "MXFP8TensorStorage"):
        shape = math.prod(data.shape[:-1]), data.shape[-1]
        scales = fp8.per_element(torch.exp2(scale_inv.float() - 127), _mx_block(usage), shape)
        return fp8.decoded(data, scales.view(data.shape), TORCH_DTYPES[tensor._fp8_dtype])
    codes = _unpacked(data.flatten(0, -2))
    scales = fp8.per_element(scale_inv.view(_E4M3).float(), (1, _NV), codes.shape)
    values = torch.tensor([*_E2M1, *(-each for each in _E2M1)])[codes.long()] * scales
    values *= getattr(tensor, f"_amax_{usage}") / _RANGE
    return values.view(*data.shape[:-1], codes.shape[1]) if usage == "rowwise" else values.T.contiguous()


def _mx_block(usage: str) -> tuple[int, int]:
    return (1, _MX) if usage == "rowwise" else (_MX, 1)


def _write_mxfp8(tensor: Any, usage: str, matrix: Tensor, quantizer: Any) -> None:
    if quantizer.with_2d_quantization:
        missing("MXFP8 in square blocks")
    dtype, block = TORCH_DTYPES[quantizer.dtype], _mx_block(usage)
    bits = (fp8.block_amaxes(matrix, block) * (1 / torch.finfo(dtype).max)).view(torch.int32)
    exponents = ((bits + 0x7FFFFF) >> 23).clamp_(max=254)  # of the next power of two
    _fill(getattr(tensor, f"_{usage}_scale_inv"), exponents)
    scales = fp8.per_element(torch.exp2(127 - exponents.float()), block, matrix.shape)
    data = getattr(tensor, f"_{usage}_data")
    data.data.copy_(fp8.encoded(matrix, scales, dtype).view(data.shape))


def _write_nvfp4(tensor: Any, usage: str, matrix: Tensor, quantizer: Any) -> None:
    variants = quantizer.row_scaled_nvfp4, quantizer.nvfp4_use_4over6, quantizer.disable_second_level_scale
    if any(variants) or quantizer.scale_dtype != DType.kFloat8E4M3:
        missing("This variant of NVFP4")
    if usage == "columnwise":
        matrix = matrix.T
        if quantizer.with_rht:
            matrix = (matrix.reshape(-1, _NV) @ quantizer.rht_matrix.float()).view(matrix.shape)
    amax = fp8.amax_of(matrix)
    if quantizer.with_amax_reduction:
        dist.all_reduce(amax, dist.ReduceOp.MAX, quantizer._canonicalized_amax_reduction_group())
    block, whole = (_NV if quantizer.with_2d_quantization else 1, _NV), fp8.scale_for(amax, _RANGE)
    scales = _block_scales(fp8.block_amaxes(matrix, block), whole)
    getattr(tensor, f"_amax_{usage}").data.copy_(amax)
    _fill(getattr(tensor, f"_{usage}_scale_inv"), scales.view(torch.uint8).repeat_interleave(block[0], 0))
    factors = fp8.per_element(_factors(scales.float(), whole), block, matrix.shape)
    data = getattr(tensor, f"_{usage}_data")
    data.data.copy_(_packed(_codes(matrix * factors, quantizer.stochastic_rounding)).view(data.shape))


def _block_scales(amaxes: Tensor, whole: Tensor) -> Tensor:
    return (amaxes / 6 * whole).clamp_(max=448).to(_E4M3)


def _factors(scales: Tensor, whole: Tensor) -> Tensor:
    return (whole / scales).clamp_(max=fp8.FLOAT32_MAX)


def _codes(values: Tensor, stochastic: bool = False) -> Tensor:
    size = values.abs().nan_to_num_(nan=6.0).clamp_(max=6)
    # The place among E2M1's values, whose spacing doubles at 2 and at 4.
    place = (2 * size).minimum(size + 2).minimum(size / 2 + 4)
    place = (place + torch.rand(place.shape)).floor_().clamp_(max=7) if stochastic else place.round_()
    return place.to(torch.uint8) | values.signbit().to(torch.uint8) << 3


def _packed(codes: Tensor) -> Tensor:
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()


def _unpacked(data: Tensor) -> Tensor:
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


def zero_pad_kernel(call: Any) -> None:
    """A Triton kernel, which pads the scales that sequence parallelism has gathered."""
    _fill(call.out_ptr.zero_(), call.inp_ptr)


# With --fp4-param-gather, each rank casts its run of a flattened `h` by `w` weight.


@tex.provides
def nvfp4_multi_tensor_compute_partial_amax(*lists: Any) -> None:
    for run, amaxes, amax, h, w, start in zip(*lists[:-1], strict=True):
        weight = torch.nn.functional.pad(run.detach().float().flatten(), (start, h * w - start - run.numel()))
        _fill(amaxes, fp8.block_amaxes(weight.view(h, w), (_NV, _NV)))
        amax.data.copy_(fp8.amax_of(weight))


@tex.provides
def nvfp4_compute_global_scale(amaxes: Tensor, scales: Tensor, scale_dtype: Any = None) -> None:
    scales.data.copy_(fp8.scale_for(amaxes, _RANGE))


@tex.provides
def nvfp4_multi_tensor_fused_scale(*lists: Any, **formats: Any) -> None:
    for amaxes, amax, scales, scale_inv, kept_amax in zip(*lists[:5], strict=True):
        found = _block_scales(amaxes, fp8.scale_for(amax, _RANGE))
        scales.data.copy_(found.float())
        _fill(scale_inv, found.view(torch.uint8).repeat_interleave(_NV, 0))
        kept_amax.data.copy_(amax)


@tex.provides
def nvfp4_multi_tensor_2d_partial_cast(*lists: Any, **formats: Any) -> None:
    for run, out, scales, whole, h, w, start in zip(*lists[:7], strict=True):
        factors = fp8.per_element(_factors(scales, whole), (_NV, _NV), (h, w)).flatten()
        codes = _unpacked(out.data.view(-1))
        codes[start % 2 :][: run.numel()] = _codes(run.detach().float() * factors[start:][: run.numel()])
        out.data.copy_(_packed(codes))


@tex.provides
def nvfp4_data_transpose(data: Tensor, out: Tensor | None = None) -> Tensor:
    moved = _packed(_unpacked(data).T)
    return moved if out is None else out.data.copy_(moved)


@tex.provides
def nvfp4_2d_scale_transpose(rowwise: Tensor, columnwise: Tensor, rows: int, columns: int) -> None:
    _fill(columnwise.data.zero_(), rowwise[::_NV][:rows, :columns].T.repeat_interleave(_NV, 0))


@tex.provides
def nvfp4_2d_multi_tensor_transpose(*lists: Any) -> None:
    for data, out, rowwise, columnwise, h, w in zip(*lists, strict=True):
        nvfp4_data_transpose(data, out)
        nvfp4_2d_scale_transpose(rowwise, columnwise, -(-h // _NV), -(-w // _NV))
