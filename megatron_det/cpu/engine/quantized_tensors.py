"""Making, writing and reading Transformer Engine's own FP8 tensors, laid out as on Hopper.

Such a tensor has a row-wise copy, a column-wise copy whose last dimension comes first, or both. With one scale
for the tensor, the copies hold the same values. With a scale for each block, each copy is quantized by itself.
"""

import importlib
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_det.cpu.engine import fp8, microscaling
from megatron_det.cpu.engine.extension import TORCH_DTYPES, missing
from megatron_det.errors import InputError

DELAYED, _CURRENT, _BLOCKWISE = "Float8Quantizer", "Float8CurrentScalingQuantizer", "Float8BlockQuantizer"
_PER_TENSOR_STORAGE, _BLOCKWISE_STORAGE = "Float8TensorStorage", "Float8BlockwiseQTensorStorage"
_BLOCK_LEN = 128


def _kind(value: Any, *names: str) -> str | None:
    return next((cls.__name__ for cls in type(value).__mro__ if cls.__name__ in names), None)


def is_quantized(value: Any) -> bool:
    return _kind(value, "QuantizedTensorStorage", "QuantizedTensor") is not None


def scaling_of(quantizer: Any) -> str:
    return _kind(quantizer, DELAYED, _CURRENT, _BLOCKWISE, *microscaling.QUANTIZERS) or missing(
        type(quantizer).__name__
    )


def created(quantizer: Any, shape: Sequence[int], dtype: torch.dtype) -> Any:
    """A tensor of zeros, with the copies that `quantizer` asks for. It stands for one of `dtype`."""
    if scaling_of(quantizer) in microscaling.QUANTIZERS:
        return microscaling.created(quantizer, shape, dtype)
    fields: dict[str, Any]
    if scaling_of(quantizer) == _BLOCKWISE:
        name = "Float8BlockwiseQTensor"
        fields = dict.fromkeys(
            ("rowwise_data", "rowwise_scale_inv", "columnwise_data", "columnwise_scale_inv")
        )
        fields["is_2D_scaled"] = quantizer.block_scaling_dim == 2
    else:
        name = "Float8Tensor"
        fields = {"data": None, "fp8_scale_inv": torch.ones(1, dtype=torch.float32)}
    if quantizer.internal:
        name, fields["fake_dtype"] = f"{name}Storage", dtype
    else:
        fields.update(shape=list(shape), dtype=dtype, device=torch.device("cpu"))
    cls = getattr(importlib.import_module("transformer_engine.pytorch"), name)
    tensor = cls(**fields, fp8_dtype=quantizer.dtype, quantizer=quantizer)
    _keep_copies(tensor, quantizer, shape)
    return tensor


def _keep_copies(tensor: Any, quantizer: Any, shape: Sequence[int]) -> None:
    """Add the copies that `quantizer` asks for, and drop the others. Those that exist keep their memory."""

    def keep(name: str, is_wanted: bool, size: Sequence[int], dtype: torch.dtype = torch.uint8) -> None:
        if not is_wanted:
            setattr(tensor, name, None)
        elif getattr(tensor, name) is None:
            setattr(tensor, name, torch.zeros(tuple(size), dtype=dtype))

    rowwise, columnwise = quantizer.rowwise_usage, quantizer.columnwise_usage
    transposed = (*shape[-1:], *shape[:-1])
    if scaling_of(quantizer) == _BLOCKWISE:
        keep("_rowwise_data", rowwise, shape)
        keep("_rowwise_scale_inv", rowwise, quantizer.get_scale_shape(shape, False), torch.float32)
        keep("_columnwise_data", columnwise, transposed)
        keep("_columnwise_scale_inv", columnwise, quantizer.get_scale_shape(shape, True), torch.float32)
    else:
        keep("_data", rowwise, shape)
        keep("_transpose", columnwise, transposed)
        tensor._transpose_invalid = not columnwise
    tensor._fp8_dtype = quantizer.dtype


def write(tensor: Any, values: Tensor, quantizer: Any, *, skip: bool = False) -> None:
    """Quantize `values` into `tensor`. With `skip`, no value or scale changes, but a group's ranks still meet."""
    if scaling_of(quantizer) in microscaling.QUANTIZERS:
        return microscaling.write(tensor, values, quantizer, skip=skip)
    _keep_copies(tensor, quantizer, tensor.size())
    if not values.numel():
        return
    matrix = values.float().reshape(math.prod(values.shape[:-1]), -1)
    scaling, dtype = scaling_of(quantizer), TORCH_DTYPES[quantizer.dtype]
    if scaling == _BLOCKWISE:
        if not skip:
            _write_blocks(tensor, matrix, quantizer, torch.finfo(values.dtype).max)
        return
    amax = fp8.amax_of(matrix)
    if scaling == _CURRENT and quantizer.with_amax_reduction:
        # Through the C++ base class, as the compiled function goes, and not through torch.distributed's functions.
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(dist.ReduceOp.MAX)
        dist.ProcessGroup.allreduce(quantizer._canonicalized_amax_reduction_group(), [amax], options).wait()
    if skip:
        return
    if scaling == DELAYED:
        scale = quantizer.scale.view(1)
        if quantizer.amax.numel():  # it covers every microbatch since the last update of the scale
            quantizer.amax.data.clamp_(min=amax.view(quantizer.amax.shape))
    else:
        scale = _scale(amax, quantizer)
    data = fp8.encoded(matrix, scale, dtype)
    tensor._scale_inv.data.copy_(scale.reciprocal().view(tensor._scale_inv.shape))
    for target, source in ((tensor._data, data), (tensor._transpose, data.T)):
        if target is not None:
            target.data.copy_(source.reshape(target.shape))


def _scale(amax: Tensor, quantizer: Any, cap: float = fp8.FLOAT32_MAX) -> Tensor:
    largest = torch.finfo(TORCH_DTYPES[quantizer.dtype]).max
    return fp8.scale_for(
        amax, largest, power_of_two=quantizer.force_pow_2_scales, epsilon=quantizer.amax_epsilon, cap=cap
    )


def _blocks(tensor: Any, *, columnwise: bool) -> tuple[Tensor, Tensor, tuple[int, int]]:
    """One copy's data, its inverse scales by a block's row and column, and the shape of a block."""
    data, scale_inv = (
        (tensor._columnwise_data, tensor._columnwise_scale_inv)
        if columnwise
        else (tensor._rowwise_data, tensor._rowwise_scale_inv)
    )
    if tensor._is_2D_scaled:
        return data, scale_inv.data, (_BLOCK_LEN, _BLOCK_LEN)
    return data, scale_inv.data.T, (1, _BLOCK_LEN)


def _write_blocks(tensor: Any, matrix: Tensor, quantizer: Any, cap: float) -> None:
    for usage, source in (("rowwise", matrix), ("columnwise", matrix.T)):
        if tensor.get_usages()[usage]:
            data, scale_inv, block = _blocks(tensor, columnwise=usage == "columnwise")
            scale = _scale(fp8.block_amaxes(source, block), quantizer, cap)
            scale_inv[: len(scale), : scale.shape[1]] = scale.reciprocal()
            scales = fp8.per_element(scale, block, source.shape)
            data.data.copy_(fp8.encoded(source, scales, TORCH_DTYPES[quantizer.dtype]).reshape(data.shape))


def read(tensor: Any, *, columnwise: bool) -> Tensor:
    """The values of one copy in float32, in the tensor's own shape."""
    storage = _kind(tensor, _PER_TENSOR_STORAGE, _BLOCKWISE_STORAGE, *microscaling.STORAGES) or missing(
        type(tensor).__name__
    )
    usage = "columnwise" if columnwise else "rowwise"
    is_microscaled = storage in microscaling.STORAGES
    if getattr(tensor, f"_{usage}_data") is None if is_microscaled else not tensor.get_usages()[usage]:
        raise InputError(
            f"This {type(tensor).__name__} has no {usage} copy, which the kernel reads. "
            f"Quantize it with {usage}=True."
        )
    if is_microscaled:
        return microscaling.read(tensor, usage)
    if storage == _BLOCKWISE_STORAGE:
        data, scale_inv, block = _blocks(tensor, columnwise=columnwise)
        cut = 1 if columnwise else -1
        shape = math.prod(data.shape[:cut]), math.prod(data.shape[cut:])
        scale_inv = fp8.per_element(scale_inv, block, shape).reshape(data.shape)
    else:
        data, scale_inv = tensor._transpose if columnwise else tensor._data, tensor._scale_inv.view(())
    values = fp8.decoded(data, scale_inv, TORCH_DTYPES[tensor._fp8_dtype])
    return values.movedim(0, -1).contiguous() if columnwise else values
