"""How every stand-in reads its inputs and delivers its result. The arithmetic between is in float32."""

from typing import Any

import torch
from torch import Tensor

from megatron_det.cpu.engine import quantized_tensors


def widened(operand: Any, *, columnwise: bool = False) -> Tensor:
    """The values in float32. `columnwise` picks that copy of a quantized tensor. Never write to the result."""
    if quantized_tensors.is_quantized(operand):
        return quantized_tensors.read(operand, columnwise=columnwise)
    return operand.detach().float()


def delivered(values: Tensor, dtype: torch.dtype, quantizer: Any = None, out: Any = None) -> Any:
    """`values`, which must be the caller's own, rounded: to `dtype`, by `quantizer`, or into `out`."""
    if quantizer is not None:
        # Only a scale that is known beforehand lets a kernel cast its result without storing it first.
        if quantized_tensors.scaling_of(quantizer) != quantized_tensors.DELAYED:
            values = values.to(dtype)
        if out is None:
            out = quantized_tensors.created(quantizer, values.shape, dtype)
        quantized_tensors.write(out, values, quantizer)
        return out
    if out is None:
        # Not a view: Megatron's pipeline frees an output's memory, and asserts that it is the owner.
        return values.to(dtype, memory_format=torch.contiguous_format, copy=values._is_view())
    out.data.copy_(values.view(out.shape))  # as with a kernel, autograd does not see the write
    return out
