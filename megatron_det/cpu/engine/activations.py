"""Activations and their gradients. A gated form multiplies the activated first half of a row by the second."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from megatron_det.cpu.engine.extension import tex
from megatron_det.cpu.engine.operands import delivered, widened

# Gives the value and the slope at each element.
Curve = Callable[[Tensor], tuple[Tensor, Tensor]]


def _sigmoid(x: Tensor) -> Tensor:
    """torch's own rounds the last elements of a tensor in another way than the rest."""
    return 1 / (1 + (-x).exp())


def _logistic(x: Tensor) -> tuple[Tensor, Tensor]:
    y = _sigmoid(x)
    return y, y * (1 - y)


def _swish(x: Tensor, alpha: float = 1.0) -> tuple[Tensor, Tensor]:
    gate, slope = _logistic(x * alpha)
    return x * gate, gate + x * alpha * slope


def gelu_curve(x: Tensor) -> tuple[Tensor, Tensor]:
    """The approximation by tanh."""
    scale, cubic = math.sqrt(2 / math.pi), 0.044715
    gate, slope = _logistic(2 * scale * x * (1 + cubic * x * x))
    return x * gate, gate + x * slope * (2 * scale * (1 + 3 * cubic * x * x))


def _provide_plain(name: str, curve: Curve) -> None:
    @tex.provides_as(name)
    def forward(x: Tensor, quantizer: Any) -> Any:
        return delivered(curve(widened(x))[0], x.dtype, quantizer)

    @tex.provides_as(f"d{name}")
    def backward(dy: Tensor, x: Tensor, quantizer: Any) -> Any:
        return backward_with_bias(dy, x, quantizer)[1]

    @tex.provides_as(f"dbias_d{name}")
    def backward_with_bias(dy: Tensor, x: Tensor, quantizer: Any) -> tuple[Tensor, Any]:
        dx = widened(dy).reshape(x.shape) * curve(widened(x))[1]
        return dx.reshape(-1, x.shape[-1]).sum(0).to(dy.dtype), delivered(dx, x.dtype, quantizer)


def _gated(x: Tensor, quantizer: Any, curve: Curve, linear: Curve | None = None) -> Any:
    first, second = widened(x).chunk(2, -1)
    return delivered(curve(first)[0] * (linear(second)[0] if linear else second), x.dtype, quantizer)


def _gated_gradient(dy: Tensor, x: Tensor, quantizer: Any, curve: Curve, linear: Curve | None = None) -> Any:
    dx = widened(x).clone()
    first, second = dx.chunk(2, -1)
    dy = widened(dy).reshape(first.shape)
    (value, slope), (factor, passes) = curve(first), linear(second) if linear else (second, 1)
    first.copy_(dy * slope * factor)
    second.copy_(dy * value * passes)
    return delivered(dx, x.dtype, quantizer)


def _provide_gated(name: str, curve: Curve) -> None:
    tex.provides_as(name)(lambda x, quantizer: _gated(x, quantizer, curve))
    tex.provides_as(f"d{name}")(lambda dy, x, quantizer: _gated_gradient(dy, x, quantizer, curve))


_CURVES: dict[tuple[str, str], Curve] = {
    ("gelu", "geglu"): gelu_curve,
    ("qgelu", "qgeglu"): lambda x: _swish(x, 1.702),
    ("relu", "reglu"): lambda x: (x.relu(), x > 0),
    ("srelu", "sreglu"): lambda x: (x.relu() * x.relu(), 2 * x.relu()),
    ("silu", "swiglu"): _swish,
}
for (_plain_name, _gated_name), _curve in _CURVES.items():
    _provide_plain(_plain_name, _curve)
    _provide_gated(_gated_name, _curve)
_provide_gated("glu", _logistic)


def _clamped(limit: float = 7.0, alpha: float = 1.702, glu_linear_offset: float = 1.0) -> tuple[Curve, Curve]:
    def curve(x: Tensor) -> tuple[Tensor, Tensor]:
        value, slope = _swish(x.clamp(max=limit), alpha)
        return value, slope * (x <= limit)

    return curve, lambda x: (x.clamp(-limit, limit) + glu_linear_offset, x.abs() <= limit)


@tex.provides
def clamped_swiglu(x: Tensor, quantizer: Any, *args: float, **kwargs: float) -> Any:
    return _gated(x, quantizer, *_clamped(*args, **kwargs))


@tex.provides
def clamped_dswiglu(dy: Tensor, x: Tensor, quantizer: Any, *args: float, **kwargs: float) -> Any:
    return _gated_gradient(dy, x, quantizer, *_clamped(*args, **kwargs))
