"""Matrix products. cuBLAS is column-major, so in torch's terms the result is op(B) @ op(A)."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from megatron_det.cpu.engine.activations import gelu_curve
from megatron_det.cpu.engine.extension import TORCH_DTYPES, missing, tex
from megatron_det.cpu.engine.operands import delivered, widened


def _product(
    a: Any, transa: bool, b: Any, transb: bool, bias: Tensor | None, grad: bool
) -> tuple[Tensor, Tensor | None]:
    """With `grad`, the bias is not added. Its gradient, the sum of B's rows, is returned instead."""
    right, left = widened(a, columnwise=not transa).flatten(0, -2), widened(b, columnwise=transb)
    rows = left.flatten(0, -2)
    product = (rows.T if transb else rows) @ (right.T if transa else right)
    if not transb:
        product = product.view(*left.shape[:-1], product.shape[-1])
    if bias is None or not bias.numel():
        return product, None
    return (product, rows.sum(0).to(bias.dtype)) if grad else (product.add_(widened(bias)), None)


@tex.provides
def generic_gemm(
    a: Any,
    transa: bool,
    b: Any,
    transb: bool,
    out: Any,
    quantizer: Any,
    out_dtype: Any,
    bias: Tensor | None,
    bias_dtype: Any,
    gelu: bool,
    gelu_in: Any,
    grad: bool,
    workspace: Tensor,
    workspace_size: int,
    accumulate: bool,
    use_split_accumulator: bool,
    *,
    alpha: float = 1.0,
    beta: float | None = None,
    **overlap: Any,
) -> tuple[Any, Tensor | None, Tensor | None, None]:
    if overlap.get("comm_overlap") is not None:
        missing("generic_gemm with communication overlap")
    product, bias_grad = _product(a, transa, b, transb, bias if grad else None, grad)
    if alpha != 1:
        product.mul_(alpha)
    if not grad and bias is not None and bias.numel():
        product.add_(widened(bias))
    dtype = a.dtype if out_dtype is None else TORCH_DTYPES[out_dtype]
    before_gelu = None
    if gelu and grad:
        product.mul_(gelu_curve(widened(gelu_in))[1].view(product.shape))
    elif gelu:
        before_gelu, product = delivered(product, dtype), gelu_curve(product)[0]
    if accumulate:
        product.add_(widened(out).view(product.shape) * (1.0 if beta is None else beta))
    return delivered(product, dtype, quantizer, out), bias_grad, before_gelu, None


@tex.provides
def te_general_grouped_gemm(
    a: Sequence[Any],
    transa: bool,
    b: Sequence[Any],
    transb: bool,
    out: Sequence[Tensor],
    out_dtype: Any,
    m_splits: Sequence[int],
    bias: Sequence[Tensor],
    bias_dtype: Any,
    single_output: bool,
    gelu_in: Sequence[Tensor],
    grad: bool,
    workspaces: Any,
    workspace_size: int,
    accumulate: bool,
    *tuning: Any,
) -> Sequence[Tensor]:
    if gelu_in[0].numel():
        missing("te_general_grouped_gemm with GELU")
    outs = out[0].data.flatten(0, -2).split(list(m_splits)) if single_output else out
    for one_a, one_b, one_out, one_bias in zip(a, b, outs, bias, strict=True):
        product, bias_grad = _product(one_a, transa, one_b, transb, one_bias, grad)
        if accumulate:
            product.add_(widened(one_out).view(product.shape))
        delivered(product, one_out.dtype, out=one_out)
        if bias_grad is not None:
            one_bias.data.copy_(bias_grad)
    return bias
