"""Transformer Engine's modules and functions beside plain float64 formulas. Import it only in a rank.

A case returns pairs of what it got and what it should have got.
"""

import functools

import fused_weight_gradient_mlp_cuda as apex_wgrad
import torch
import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from megatron.core.fusions import fused_softmax as apex_softmax
from torch.nn import functional as F
from transformer_engine.pytorch.attention import rope

CASES = {}
BF16 = torch.bfloat16


def case(*variants, dtypes=(torch.float32, BF16)):
    """Each variant is a tuple of arguments after the dtype."""

    def register(function):
        for dtype in dtypes:
            for variant in variants or [()]:
                name = "-".join([function.__name__, str(dtype)[6:], *map(str, variant)])
                CASES[name] = dtype, functools.partial(function, dtype, *variant)
        return function

    return register


def normal(dtype, *shape):
    return torch.randn(shape).to(dtype)


def beside(function, formula, *inputs, module=None):
    """The outputs and all gradients. The formula also gets the module's parameters, by name."""
    named = dict(module.named_parameters()) if module else {}
    named = {name: p for name, p in named.items() if p.numel()}
    for parameter in named.values():
        parameter.data.normal_(0, 0.5)
    leaves = [*(x.requires_grad_() for x in inputs), *named.values()]
    wide = [x.detach().double().requires_grad_() for x in leaves]
    got = function(*(x.clone() for x in inputs))
    want = formula(*wide[: len(inputs)], **dict(zip(named, wide[len(inputs) :], strict=True)))
    got, want = ((y,) if torch.is_tensor(y) else y for y in (got, want))
    dys = [torch.randn_like(y) for y in got]
    pairs = [(y.detach().clone(), z) for y, z in zip(got, want, strict=True)]
    torch.autograd.backward(want, [dy.double() for dy in dys])
    torch.autograd.backward(got, dys)
    return pairs + [(getattr(x, "main_grad", x.grad), y.grad) for x, y in zip(leaves, wide, strict=True)]


@case((False,), (True,))
def linear(dtype, fused):
    layer = te.Linear(8, 12, params_dtype=dtype, fuse_wgrad_accumulation=fused)
    if fused:
        layer.weight.main_grad = torch.ones(12, 8)
    pairs = beside(layer, F.linear, normal(dtype, 5, 3, 8), module=layer)
    pairs[2] = pairs[2][0], pairs[2][1] + fused
    return pairs


@case((False,), (True,))
def grouped_linear_with_an_empty_group(dtype, fused):
    layer, sizes = te.GroupedLinear(3, 8, 12, params_dtype=dtype, fuse_wgrad_accumulation=fused), [4, 0, 3]
    for index in range(3 * fused):
        getattr(layer, f"weight{index}").main_grad = torch.ones(12, 8)

    def formula(x, **p):
        return torch.cat(
            [F.linear(rows, p[f"weight{i}"], p[f"bias{i}"]) for i, rows in enumerate(x.split(sizes))]
        )

    pairs = beside(lambda x: layer(x, sizes), formula, normal(dtype, 7, 8), module=layer)
    return [(got, want + (fused and want.shape == (12, 8))) for got, want in pairs]


@case()
def apex_accumulation(dtype):
    x, dy, main_grad = normal(BF16, 5, 3, 8), normal(BF16, 5, 3, 4), normal(dtype, 4, 8)
    want = main_grad + torch.einsum("sbo,sbi->oi", dy.double(), x.double())
    (apex_wgrad.wgrad_gemm_accum_fp16 if dtype == BF16 else apex_wgrad.wgrad_gemm_accum_fp32)(
        x, dy, main_grad
    )
    return [(main_grad, want)]


@case(*((kind, centered) for kind in ("LayerNorm", "RMSNorm") for centered in (False, True)))
def norm(dtype, kind, centered):
    layer = getattr(te, kind)(8, eps=0.01, dtype=dtype, zero_centered_gamma=centered)
    plain = F.layer_norm if kind == "LayerNorm" else F.rms_norm

    def formula(x, weight, **bias):
        return plain(x, [8], weight + centered, eps=0.01, **bias)

    return beside(layer, formula, normal(dtype, 5, 3, 8), module=layer)


@case()
def rms_norm_linear(dtype):
    layer = te.LayerNormLinear(8, 12, eps=0.01, params_dtype=dtype, normalization="RMSNorm")

    def formula(x, layer_norm_weight, weight, bias):
        return F.linear(F.rms_norm(x, [8], layer_norm_weight, eps=0.01), weight, bias)

    return beside(layer, formula, normal(dtype, 5, 3, 8), module=layer)


@case()
def rms_norm_with_a_residual(dtype):
    layer = te.ops.Sequential(te.ops.MakeExtraOutput(), te.ops.RMSNorm(8, dtype=dtype, eps=0.01))

    def formula(x, **p):
        return F.rms_norm(x, [8], *p.values(), eps=0.01), x * 1

    return beside(layer, formula, normal(dtype, 5, 8), module=layer)


def _gated(curve):
    return lambda x: curve(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def _clamped_swiglu(x):
    first, second = x.chunk(2, -1)
    return _PLAIN["qgelu"](first.clamp(max=0.7)) * (second.clamp(-0.7, 0.7) + 1)


_PLAIN = {
    "gelu": functools.partial(F.gelu, approximate="tanh"),
    "qgelu": lambda x: x * (1.702 * x).sigmoid(),
    "relu": F.relu,
    "srelu": lambda x: x.relu() ** 2,
    "silu": F.silu,
}
_GATED = zip(("geglu", "qgeglu", "reglu", "sreglu", "swiglu"), map(_gated, _PLAIN.values()), strict=True)
_ACTIVATIONS = {**_PLAIN, **dict(_GATED), "glu": _gated(torch.sigmoid), "clampedswiglu": _clamped_swiglu}


@case(*zip(_ACTIVATIONS))
def activation(dtype, name):
    make = next(getattr(te.ops, each) for each in dir(te.ops) if each.lower() == name and each[0].isupper())
    layer = make(limit=0.7) if name == "clampedswiglu" else make()
    return beside(layer, _ACTIVATIONS[name], normal(dtype, 5, 3, 8))


@case(*zip(_PLAIN))
def activation_with_bias_gradient(dtype, name):
    x, dy = normal(dtype, 5, 8), normal(dtype, 5, 8)
    want = torch.autograd.functional.vjp(_PLAIN[name], x.double(), dy.double())[1]
    return zip(getattr(tex, f"dbias_d{name}")(dy, x, None), (want.sum(0), want), strict=True)


@case(("gelu", True), ("gelu", False), ("swiglu", False))
def layer_norm_mlp(dtype, name, in_gemm):
    layer = te.LayerNormMLP(8, 16, params_dtype=dtype, activation=name)
    layer.bias_gelu_nvfusion, layer.gemm_gelu_fusion = False, in_gemm

    def formula(x, layer_norm_weight, layer_norm_bias, fc1_weight, fc1_bias, fc2_weight, fc2_bias):
        hidden = F.linear(F.layer_norm(x, [8], layer_norm_weight, layer_norm_bias), fc1_weight, fc1_bias)
        return F.linear(_ACTIVATIONS[name](hidden), fc2_weight, fc2_bias)

    return beside(layer, formula, normal(dtype, 5, 3, 8), module=layer)


@case(*zip(("plain", "masked", "upper_triang", "aligned_causal", "apex_plain", "apex_masked", "apex_causal")))
def softmax(dtype, kind):
    ops, queries = torch.ops.te_softmax, 4 if kind == "aligned_causal" else 8
    mask = torch.rand(2, 1, queries, 8) < 0.4
    mask[0, 0, 1] = True
    future = torch.arange(8) > torch.arange(8 - queries, 8)[:, None]
    nothing = torch.zeros_like(future)
    function, hidden = {
        "plain": (ops.scaled_softmax_fwd, nothing),
        "masked": (lambda x, scale: ops.scaled_masked_softmax_fwd(x, mask, scale), mask),
        "upper_triang": (ops.scaled_upper_triang_masked_softmax_fwd, future),
        "aligned_causal": (ops.scaled_aligned_causal_masked_softmax_fwd, future),
        "apex_plain": (apex_softmax.ScaledSoftmax.apply, nothing),
        "apex_masked": (lambda x, scale: apex_softmax.ScaledMaskedSoftmax.apply(x, mask, scale), mask),
        "apex_causal": (apex_softmax.ScaledUpperTriangMaskedSoftmax.apply, future),
    }[kind]

    def formula(x):
        return F.normalize((0.7 * x).exp() * ~hidden, p=1, dim=-1)

    return beside(lambda x: function(x, 0.7), formula, normal(dtype, 2, 3, queries, 8))


def rotated(x, angles, interleaved):
    """By complex multiplication. `angles` has one entry for each pair of channels."""
    part, rest = x[..., : 2 * angles.shape[-1]], x[..., 2 * angles.shape[-1] :]
    pairs = (part[..., ::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    z = torch.complex(*pairs) * torch.exp(1j * angles.double())
    return torch.cat([*([torch.view_as_real(z).flatten(-2)] if interleaved else [z.real, z.imag]), rest], -1)


def _angles(interleaved):
    angles = torch.randn(16, 1, 1, 3)
    return angles, angles.repeat_interleave(2, -1) if interleaved else angles.repeat(1, 1, 1, 2)


@case(
    *((layout, interleaved, cp) for layout in ("sbhd", "bshd", "thd") for interleaved, cp in ((0, 1), (1, 3)))
)
def rotary(dtype, layout, interleaved, cp):
    (angles, freqs), starts = _angles(interleaved), torch.tensor([2, 1])
    options = {"fused": True, "interleaved": bool(interleaved), "cp_size": cp, "cp_rank": cp // 2}
    own = torch.tensor([0, 1, 2, 3] if cp == 1 else [2, 3, 8, 9])
    if layout == "thd":
        options["cu_seqlens"], shape = torch.tensor([0, 4, 6]) * cp, (6,)
        at = torch.cat([own + 2, torch.tensor([0, 1] if cp == 1 else [1, 4]) + 1])
    else:
        at, shape = (own[:, None] + starts, (4, 2)) if layout == "sbhd" else (own + starts[:, None], (2, 4))
    return beside(
        lambda x: rope.apply_rotary_pos_emb(x, freqs, layout, starts, **options),
        lambda x: rotated(x, angles[:, 0][at], interleaved),
        normal(dtype, *shape, 3, 8),
    )


@case((False,), (True,))
def rotary_of_joined_qkv(dtype, interleaved):
    (q_angles, q_freqs), (k_angles, k_freqs) = _angles(interleaved), _angles(interleaved)

    def formula(x):
        q, k, v = x.split([16, 8, 8], -1)
        return (
            rotated(q.reshape(4, 2, 6, 8), q_angles[:4], interleaved),
            rotated(k, k_angles[:4], interleaved),
            v,
        )

    def function(x):
        return rope.apply_fused_qkv_rotary_pos_emb(x, q_freqs, k_freqs, [16, 8, 8], interleaved=interleaved)

    return beside(function, formula, normal(dtype, 4, 2, 3, 32))


@case((False,), (True,))
def rotary_of_latent_attention(dtype, packed):
    from megatron.core.fusions import fused_mla_yarn_rope_apply as mla

    angles = torch.randn(8, 1, 1, 2)
    tables = angles.cos().repeat(1, 1, 1, 2), angles.sin().repeat(1, 1, 1, 2)
    shape, split = ((6,), (torch.tensor([0, 8, 12]), 1, 2)) if packed else ((4, 2), ())
    own = angles[[2, 3, 4, 5, 1, 2], 0] if packed else angles[:4]

    def turned(x):
        return rotated(torch.cat([x[..., ::2], x[..., 1::2]], -1), own, False)

    def formula(q, kv, shared):
        key = torch.cat([kv[..., :6], turned(shared).expand(*shape, 3, 4)], -1)
        return torch.cat([q[..., :6], turned(q[..., 6:])], -1), key, kv[..., 6:]

    def function(q, kv, shared):
        query = mla.fused_apply_mla_rope_for_q(q, *tables, 6, 4, *split)
        return query, *mla.fused_apply_mla_rope_for_kv(kv, shared, *tables, 4, 6, 2, *split)

    return beside(function, formula, *(normal(dtype, *shape, *rest) for rest in ((3, 10), (3, 8), (1, 4))))
