from megatron_det.kernels.entry import Family
from megatron_det.kernels.families.common import INFERENCE, NO_CASE, NO_KERNEL, PINNED, SEVERAL_GPUS, TE, T
from megatron_det.kernels.inputs import bare, fp32, integers, module, normal, ref, stub, uniform, zeros

FAMILY = Family("ssm", "Mamba, gated-delta-net and the other state-space layers.")

_HEADS, _DIM = 4, 64
_WIDTH = _HEADS * _DIM
_PER_HEAD, _GATE, _VALUES = fp32(_HEADS).grad, normal(1, T, _HEADS).grad, normal(1, T, _HEADS, _DIM).grad
_DECAY = uniform(_HEADS) * -1
_FUSED = "It is not bit-reproducible.", "fused gated-delta-net kernels"

_LAYER = {
    "out_norm": module("torch.nn:RMSNorm", _DIM),
    "act_fn": ref("torch.nn.functional:silu"),
    "config": stub(deterministic_mode=True),
    "cp_size": 1,
    "use_qk_l2norm": True,
    "two_stage_gates": False,
    **dict.fromkeys(("qk_dim_local_tp", "v_dim_local_tp"), _WIDTH),
    **dict.fromkeys(("key_head_dim", "value_head_dim"), _DIM),
    **dict.fromkeys(("num_key_heads", "num_value_heads"), _HEADS),
}
_PACKAGE = "megatron.core.ssm.gated_delta_net"
_GDN, _GDN2 = bare(f"{_PACKAGE}:GatedDeltaNet", **_LAYER), bare(f"{_PACKAGE}.gdn2:GatedDeltaNet2", **_LAYER)
_KDA, _CHANNELS = bare(f"{_PACKAGE}.kda:KimiDeltaAttention", **_LAYER), normal(1, T, _WIDTH).grad

file = FAMILY.file("ssm/gated_delta_net.py")
file.cpu("GatedDeltaNet._apply_gated_norm", _GDN, _VALUES, _VALUES)
file.refused("causal_conv1d", *_FUSED)
file.gpu("fla", _VALUES, via="fla.modules.l2norm:l2norm", needs=("fla",))
file.describe("fla", note="In deterministic mode, the layer takes only its `l2norm`.")

file = FAMILY.file("ssm/gated_delta_net/common.py")
file.cpu("_GDNBase._apply_gated_norm", _GDN, _VALUES, _VALUES)
file.cpu(
    "_GDNBase._prepare_input_for_gated_delta_rule",
    *(_GDN, normal(1, T, 3 * _WIDTH).grad, _VALUES, _PER_HEAD, _PER_HEAD, 1, T, _GATE, _GATE),
)
file.refused("fla", *_FUSED)

file = FAMILY.file("ssm/gated_delta_net/gdn.py")
file.cpu("GatedDeltaNet._apply_gated_norm_unfused", _GDN, _VALUES, _VALUES)
file.cpu("GatedDeltaNet._compute_gates", _GDN, _PER_HEAD, _PER_HEAD, 1, T, _GATE, _GATE)

file = FAMILY.file("ssm/gated_delta_net/gdn2.py")
file.cpu("GatedDeltaNet2._compute_gates", _GDN2, _PER_HEAD, fp32(_WIDTH).grad, 1, T, *[_CHANNELS] * 3)
file.refused("fla", *_FUSED)

file = FAMILY.file("ssm/gated_delta_net/kda.py")
file.cpu("KimiDeltaAttention._apply_gated_norm", _KDA, _VALUES, _VALUES)
file.cpu("KimiDeltaAttention._compute_gates", _KDA, _PER_HEAD, _PER_HEAD, 1, T, _CHANNELS, _GATE)
file.gpu(
    "fla",
    *(
        _VALUES,
        _VALUES,
        _VALUES,
        (uniform(1, T, _HEADS, _DIM) * -1).grad,
        uniform(1, T, _HEADS, dtype=None).grad,
    ),
    kwargs={"use_qk_l2norm_in_kernel": True},
    via="fla.ops.kda:chunk_kda",
    needs=("fla",),
)

file = FAMILY.file("fusions/fused_gated_norm.py")
file.triton("forward_impl backward_impl", _VALUES, _VALUES, normal(_DIM).grad, 1e-6, via="fused_gated_norm")
file.refused("forward_impl backward_impl", "Megatron's deterministic mode excludes it.", _FUSED[1])
FAMILY.file("fusions/fused_pre_gated_delta_rule.py").refused(
    "FusedPreGatedDeltaRuleFunction causal_conv1d", *_FUSED
)

file = FAMILY.file("ssm/mamba_mixer.py")
_STATE = normal(1, T, 1, _DIM).grad
_CONVOLUTION = file.gpu(
    "causal_conv1d",
    *(
        normal(2, T, _WIDTH).then(lambda x: x.transpose(1, 2)).grad,
        normal(_WIDTH, 4).grad,
        normal(_WIDTH).grad,
    ),
    kwargs={"activation": "silu"},
    via="causal_conv1d:causal_conv1d_fn",
    needs=("causal_conv1d",),
)
file.gpu(
    "mamba_ssm",
    *(_VALUES, _GATE, _DECAY.grad, _STATE, _STATE, 64),
    kwargs={"D": _PER_HEAD, "dt_bias": _PER_HEAD, "dt_softplus": True},
    via="mamba_ssm.ops.triton.ssd_combined:mamba_chunk_scan_combined",
    needs=("mamba_ssm",),
)
file.gpu(
    "mamba_ssm",
    normal(1, T, 2 * _WIDTH + 2 * _DIM + _HEADS).grad,
    *(
        normal(_WIDTH + 2 * _DIM, 4).grad,
        normal(_WIDTH + 2 * _DIM).grad,
        _PER_HEAD,
        _DECAY.grad,
        _PER_HEAD,
        64,
    ),
    kwargs={"headdim": _DIM},
    via="mamba_ssm.ops.triton.ssd_combined:mamba_split_conv1d_scan_combined",
    needs=("mamba_ssm", "causal_conv1d"),
    label="split",
)
_NORM = file.gpu(
    "ExtendedRMSNorm",
    _WIDTH,
    kwargs={"group_size": _DIM},
    forward=(_CHANNELS, _CHANNELS),
    needs=("mamba_ssm",),
)
FAMILY.file("ssm/causal_conv1d.py").covered("causal_conv1d", _CONVOLUTION)
file = FAMILY.file("ssm/gated_delta_product.py")
file.covered("causal_conv1d", _CONVOLUTION)
file.covered("mamba_ssm", _NORM)
file.gpu("ExtendedRMSNorm", _WIDTH, forward=(_CHANNELS, _CHANNELS), needs=("mamba_ssm",))
_TWICE = normal(1, T * 2, _HEADS, _DIM).grad
file.gpu(
    "fla",
    *(_VALUES, _TWICE, _TWICE, (uniform(1, T, _HEADS) * -1).grad, uniform(1, T * 2, _HEADS, dtype=None).grad),
    kwargs={"num_householder": 2, "use_qk_l2norm_in_kernel": True},
    via="fla.ops.gated_delta_product:chunk_gated_delta_product",
    needs=("fla",),
)
file.exempt("gdp_attn", NO_CASE)
FAMILY.file("ssm/ops/mamba2/cudnn_ssd.py").exempt("causal_conv1d cudnn", NO_CASE)
FAMILY.file("ssm/context_parallel/gdp.py").exempt("fla", SEVERAL_GPUS, hardware="several GPUs")
FAMILY.file("ssm/context_parallel/gdp_cutedsl.py").exempt("gdp_attn", SEVERAL_GPUS, hardware="several GPUs")
file = FAMILY.file("ssm/mamba_context_parallel.py")
file.exempt(TE, NO_KERNEL)
file.exempt(f"{TE}_torch", "It computes integer indices.")

# Megatron's own forward kernels, for generation. One sequence, in four chunks.
_X, _B, _BOUNDS = (
    normal(T * 2, _HEADS, _DIM),
    normal(T * 2, 1, _DIM),
    integers(0, T // 2, T, T // 2 * 3, T * 2),
)
_SCAN = FAMILY.file("ssm/ops/mamba2/ssd_chunk_scan.py").triton(
    "_chunk_scan_fwd",
    *(_X, uniform(T * 2, _HEADS), _DECAY, _B, _B, T // 2, _BOUNDS, integers(3, dtype="int64")),
    *(integers(0, 0, 0, 0), zeros(T * 2, _HEADS, _DIM)),
    via="megatron.core.ssm.ops.mamba2.ssd_combined:mamba_chunk_scan_combined_varlen",
)
for path, names in (
    ("ssd_bmm", "_bmm_chunk_fwd"),
    ("ssd_chunk_state", "_chunk_cumsum_fwd _chunk_state_fwd"),
    ("ssd_state_passing", "_state_passing_fwd"),
):
    FAMILY.file(f"ssm/ops/mamba2/{path}.py").covered(names, _SCAN)


_KEYS = normal(1, T * 2, _HEADS, _DIM, dtype="float16")
_PRODUCT = FAMILY.file("ssm/ops/gdp/chunk_h.py").triton(
    "chunk_gated_delta_product_fwd_h",
    *(normal(1, T, _HEADS, _DIM, dtype="float16"), _KEYS, _KEYS),
    *(
        uniform(1, T, _HEADS) * -1,
        uniform(1, T * 2, _HEADS, dtype="float16"),
        2,
        integers(0, T, dtype="int64"),
    ),
    kwargs={"use_qk_l2norm_in_kernel": True},
    via="megatron.core.ssm.ops.gdp.chunk:chunk_gated_delta_product_varlen",
)
for path, names in (
    ("chunk_o", "chunk_gated_delta_product_fwd_o"),
    ("common", "l2norm_fwd"),
    ("cumsum", "chunk_local_cumsum"),
    ("scaled_dot_kkt", "chunk_scaled_dot_kkt_fwd"),
    ("solve_tril", "solve_tril"),
    ("wy_fast", "recompute_w_u_fwd"),
):
    FAMILY.file(f"ssm/ops/gdp/{path}.py").covered(names, _PRODUCT)

_TAPS = normal(_WIDTH, 4), normal(_WIDTH)
file = FAMILY.file("ssm/ops/common/causal_conv1d_varlen.py")
file.triton("causal_conv1d_varlen_fn", normal(T, _WIDTH), *_TAPS, integers(0, T // 4, T))
file.describe("causal_conv1d_varlen_fn", note=PINNED)
FAMILY.file("ssm/ops/common/causal_conv1d_triton.py").triton(
    "causal_conv1d_update", normal(T, _WIDTH), normal(T, _WIDTH, 4), *_TAPS, True, None
)
_STEP = normal(8, _HEADS, _DIM)
FAMILY.file("ssm/ops/mamba2/mamba_ssm.py").triton(
    "selective_state_update",
    *(
        fp32(8, _HEADS, _DIM, 16),
        _STEP,
        _STEP,
        uniform(_HEADS, _DIM, 16) * -1,
        normal(8, 1, 16),
        normal(8, 1, 16),
    ),
    kwargs={"D": fp32(_HEADS, _DIM), "dt_bias": fp32(_HEADS, _DIM), "dt_softplus": True},
)
for path, names in (
    ("common/causal_conv1d_varlen", "causal_conv1d_varlen_carry_states"),
    ("common/intermediate_extraction", "scatter_intermediate_conv scatter_intermediate_ssm"),
    ("gdp/fused_recurrent", "fused_recurrent_gated_delta_rule_update"),
    ("gdp/prepare", "gdp_decode_prepare gdp_prefill_prepare"),
    ("mamba2/batch_invariant_decode", "BatchInvariantDecodeBuffers batch_invariant_decode_buffered_scan"),
    (
        "mamba2/batch_invariant_decode_rows",
        "bmm_rows chunk_scan_rows chunk_state_passing_rows row_kernel_configs",
    ),
    ("mamba2/mamba_ssm_replay", "commit_replayssm_spec selective_state_update_replayssm_spec"),
    ("mamba2/ssd_chunk_state", "chunk_state_varlen"),
):
    FAMILY.file(f"ssm/ops/{path}.py").exempt(names, INFERENCE)
