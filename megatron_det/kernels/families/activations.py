from megatron_det.kernels.entry import Family
from megatron_det.kernels.families.common import WIDE, H, T, X
from megatron_det.kernels.inputs import normal, uniform

FAMILY = Family(
    "activations", "Activation functions and their gradients, fused by `torch.compile` or in Triton."
)

_BIAS, _WIDE_BIAS, _WEIGHTS = normal(H), normal(2 * H), uniform(T, 1)
_GRAD, _CLAMP = X, 1.5

file = FAMILY.file("activations.py")
for name in ("squared_relu", "quick_gelu", "fast_gelu"):
    file.cpu(name, X.grad)
file.cpu("tanh_soft_clamp", X.grad, _CLAMP)
file.cpu("situ", X.grad, _CLAMP)
file.cpu("situ_glu", WIDE.grad, _CLAMP, _CLAMP)

file = FAMILY.file("transformer/utils.py")
file.cpu("gelu_impl", X.grad)
file.cpu("erf_gelu", X.grad)

file = FAMILY.file("fusions/fused_bias_gelu.py")
file.cpu("bias_gelu", _BIAS, X)
file.cpu("bias_gelu_back", _GRAD, _BIAS, X)

# From here on, NAME_back takes the output's gradient and then NAME's own arguments.
file = FAMILY.file("fusions/fused_bias_geglu.py")
file.cpu("quick_gelu", X)
file.cpu("bias_geglu", _WIDE_BIAS, WIDE)
file.cpu("bias_geglu_back", _GRAD, WIDE, _WIDE_BIAS)
for name, *args in (
    ("geglu", WIDE),
    ("quick_geglu", WIDE, 1.0),
    ("weighted_quick_geglu", WIDE, _WEIGHTS, 1.0),
    ("weighted_bias_quick_geglu", WIDE, _WIDE_BIAS, _WEIGHTS, 1.0),
):
    file.cpu(name, *args)
    file.cpu(f"{name}_back", _GRAD, *args)

file = FAMILY.file("fusions/fused_bias_swiglu.py")
file.cpu("_tanh_clamp_and_deriv", X, _CLAMP)
file.cpu("_situ_glu_grads", _GRAD, WIDE, _CLAMP, _CLAMP)
for name, *args in (
    ("swiglu", WIDE),
    ("bias_swiglu", WIDE, _WIDE_BIAS),
    ("weighted_swiglu", WIDE, _WEIGHTS),
    ("clamped_swiglu", WIDE, _CLAMP),
    ("bias_clamped_swiglu", WIDE, _WIDE_BIAS, _CLAMP),
    ("clamped_weighted_swiglu", WIDE, _WEIGHTS, _CLAMP),
    ("situ_glu", WIDE, _CLAMP, _CLAMP),
    ("bias_situ_glu", WIDE, _WIDE_BIAS, _CLAMP, _CLAMP),
    ("weighted_situ_glu", WIDE, _WEIGHTS, _CLAMP, _CLAMP),
):
    file.cpu(name, *args)
    file.cpu(f"{name}_back", _GRAD, *args)

file = FAMILY.file("fusions/fused_weighted_squared_relu.py")
file.cpu("_squared_relu_back", _GRAD, X)
file.cpu("_tanh_relu_over_scale", X, _CLAMP)
for name, *args in (
    ("weighted_squared_relu", X, _WEIGHTS),
    ("clamped_squared_relu", X, _CLAMP),
    ("weighted_clamped_squared_relu", X, _WEIGHTS, _CLAMP),
):
    file.cpu(name, *args)
    file.cpu(f"{name}_back", _GRAD, *args)

file = FAMILY.file("fusions/fused_swiglu_triton.py")
for suffix in ("", "_mr"):
    file.triton(f"swiglu_fwd{suffix}", WIDE, _WEIGHTS, _CLAMP)
    file.triton(f"swiglu_bwd{suffix}", _GRAD, WIDE)
    file.triton(f"swiglu_bwd{suffix}", _GRAD, WIDE, kwargs={"weights": _WEIGHTS}, label="weighted")
