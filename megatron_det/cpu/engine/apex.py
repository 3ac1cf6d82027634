"""Apex's compiled modules, which Megatron imports by these names. No package named `apex` is involved."""

from torch import Tensor

from megatron_det.cpu.engine import softmax
from megatron_det.cpu.engine.extension import Extension
from megatron_det.cpu.engine.operands import delivered, widened

_wgrad = Extension("fused_weight_gradient_mlp_cuda")
_plain = Extension("scaled_softmax_cuda")
_masked = Extension("scaled_masked_softmax_cuda")
_causal = Extension("scaled_upper_triang_masked_softmax_cuda")
MODULES = _wgrad, _plain, _masked, _causal


@_wgrad.provides
@_wgrad.provides_as("wgrad_gemm_accum_fp16")
def wgrad_gemm_accum_fp32(x: Tensor, dy: Tensor, main_grad: Tensor) -> None:
    product = widened(dy).flatten(0, -2).T @ widened(x).flatten(0, -2)
    delivered(product.add_(widened(main_grad)), main_grad.dtype, out=main_grad)


@_masked.provides
def get_batch_per_block(queries: int, keys: int, batch: int, heads: int) -> int:
    """The rows that a block of 128 threads takes. Megatron fuses only the shapes that it divides."""
    padded = 1 << (keys - 1).bit_length()
    return 128 // min(padded, 32) * (2 if padded <= 128 else 1)


_plain.provides_as("forward")(softmax.scaled_softmax_forward)
_masked.provides_as("forward")(softmax.scaled_masked_softmax_forward)
_causal.provides_as("forward")(softmax.scaled_aligned_causal_masked_softmax_forward)
for _module in (_plain, _masked, _causal):
    _module.provides_as("backward")(softmax.scaled_softmax_backward)
