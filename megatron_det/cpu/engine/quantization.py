"""Casts to and from FP8, and the moves of data that FP8 matrix products need."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_det.cpu.engine import quantized_tensors
from megatron_det.cpu.engine.extension import TORCH_DTYPES, tex
from megatron_det.cpu.engine.operands import delivered, widened


@tex.provides
def create_empty_quantized_tensor(
    quantizer: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device, pin_memory: bool
) -> Any:
    return quantized_tensors.created(quantizer, shape, dtype)


@tex.provides
def quantize(tensor: Tensor, quantizer: Any, output: Any = None, noop: Tensor | None = None) -> Any:
    if output is None:
        output = quantized_tensors.created(quantizer, tensor.shape, tensor.dtype)
    quantized_tensors.write(output, tensor.detach(), quantizer, skip=noop is not None and noop.item() == 1)
    return output


@tex.provides
def dequantize(input: Any, otype: Any) -> Tensor:
    return delivered(widened(input), TORCH_DTYPES[otype])


@tex.provides
def multi_tensor_quantize(tensor_list: Sequence[Tensor], quantizer_list: Sequence[Any]) -> list[Any]:
    return [quantize(*pair) for pair in zip(tensor_list, quantizer_list, strict=True)]


@tex.provides
def split_quantize(
    tensor: Tensor,
    split_sections: Sequence[int],
    quantizer_list: Sequence[Any],
    disable_bulk_allocation: bool = False,
) -> list[Any]:
    return multi_tensor_quantize(tensor.split(list(split_sections)), quantizer_list)


@tex.provides
def bgrad_quantize(grad_output: Tensor, quantizer: Any) -> tuple[Tensor, Any]:
    """The bias's gradient comes from the values before they are quantized."""
    bias_grad = widened(grad_output).flatten(0, -2).sum(0).to(grad_output.dtype)
    return bias_grad, grad_output.contiguous() if quantizer is None else quantize(grad_output, quantizer)


def _moved(view: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return view.clone(memory_format=torch.contiguous_format)
    out.data.copy_(view.reshape(out.shape))
    return out


@tex.provides
def fp8_transpose(input: Tensor, dtype: Any, *, out: Tensor | None) -> Tensor:
    return _moved(input.movedim(-1, 0), out)


@tex.provides
def swap_first_dims(tensor: Tensor, *, out: Tensor | None) -> Tensor:
    return _moved(tensor.transpose(0, 1), out)
