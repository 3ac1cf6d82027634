"""LayerNorm and RMSNorm over the last dimension. RMSNorm is LayerNorm with no mean and no bias."""

from typing import Any

from torch import Tensor

from megatron_det.cpu.engine.extension import TORCH_DTYPES, tex
from megatron_det.cpu.engine.operands import delivered, widened


def _normalised(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rsigma = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return x * rsigma, rsigma.flatten()


@tex.provides
def layernorm_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    out: Any,
    quantizer: Any,
    dtype: Any,
    sm_margin: int,
    zero_centered_gamma: bool,
) -> tuple[Any, Tensor, Tensor]:
    mean = widened(x).mean(-1, keepdim=True)
    unit, rsigma = _normalised(widened(x) - mean, eps)
    y = unit * (widened(weight) + zero_centered_gamma) + (0 if bias is None else widened(bias))
    return delivered(y, TORCH_DTYPES.get(dtype, x.dtype), quantizer, out), mean.flatten(), rsigma


@tex.provides
def rmsnorm_fwd(
    x: Tensor,
    weight: Tensor,
    eps: float,
    out: Any,
    quantizer: Any,
    dtype: Any,
    sm_margin: int,
    zero_centered_gamma: bool,
) -> tuple[Any, None, Tensor]:
    unit, rsigma = _normalised(widened(x), eps)
    y = unit * (widened(weight) + zero_centered_gamma)
    return delivered(y, TORCH_DTYPES.get(dtype, x.dtype), quantizer, out), None, rsigma


def _gradients(
    dy: Tensor, x: Tensor, mean: Tensor | None, rsigma: Tensor, gamma: Tensor
) -> tuple[Tensor, ...]:
    """Of the input, the weight and the bias."""
    rows, dy, rsigma = (
        widened(x).reshape(-1, len(gamma)),
        widened(dy).reshape(-1, len(gamma)),
        rsigma.view(-1, 1),
    )
    unit = (rows if mean is None else rows - mean.view(-1, 1)) * rsigma
    scaled = dy * gamma
    dx = scaled - unit * (scaled * unit).mean(-1, keepdim=True)
    if mean is not None:
        dx -= scaled.mean(-1, keepdim=True)
    return (dx * rsigma).view(x.shape), (dy * unit).sum(0), dy.sum(0)


@tex.provides
def layernorm_bwd(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    rsigma: Tensor,
    weight: Tensor,
    sm_margin: int,
    zero_centered_gamma: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    dx, dweight, dbias = _gradients(dy, x, mean, rsigma, widened(weight) + zero_centered_gamma)
    return delivered(dx, x.dtype), dweight.to(weight.dtype), dbias.to(weight.dtype)


@tex.provides
def rmsnorm_bwd(
    dy: Tensor, x: Tensor, rsigma: Tensor, weight: Tensor, sm_margin: int, zero_centered_gamma: bool
) -> tuple[Tensor, Tensor]:
    return rmsnorm_bwd_add(dy, x, None, rsigma, weight, sm_margin, zero_centered_gamma)


@tex.provides
def rmsnorm_bwd_add(
    dy: Tensor,
    x: Tensor,
    add: Tensor | None,
    rsigma: Tensor,
    weight: Tensor,
    sm_margin: int,
    zero_centered_gamma: bool,
) -> tuple[Tensor, Tensor]:
    dx, dweight, _ = _gradients(dy, x, None, rsigma, widened(weight) + zero_centered_gamma)
    return delivered(dx if add is None else dx + widened(add).view(x.shape), x.dtype), dweight.to(
        weight.dtype
    )
