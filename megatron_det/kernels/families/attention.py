from megatron_det.kernels.entry import Family
from megatron_det.kernels.families.common import ATOMICS, INFERENCE, NO_CASE, NO_KERNEL, PINNED, TE, H, T, X
from megatron_det.kernels.inputs import below, distinct, fp32, integers, normal, uniform, zeros

FAMILY = Family("attention", "Rotary embeddings, multi-latent attention and sparse attention.")

file = FAMILY.file("transformer/attention.py")
file.cpu("Attention._apply_output_gate", None, X.grad, X.grad)
file.exempt("flash_attn flash_attn_3 flashattn_hopper flash_mla", INFERENCE)
file.exempt(TE, NO_CASE)
FAMILY.file("models/common/embeddings/rope_utils.py").exempt("flash_attn", INFERENCE)
FAMILY.file("transformer/multi_latent_attention.py").exempt(f"{TE} {TE}_torch", NO_CASE)

_ANGLES, _SCALE = fp32(T, 1, 1, 64), normal(64).grad
FAMILY.file("fusions/fused_qkv_qknorm_rope.py").triton(
    "fused_qkv_qknorm_rope",
    normal(T, 1, 2, 4 * 64).grad,
    _ANGLES,
    None,
    _SCALE,
    _SCALE,
    2,
    1e-6,
    interpret=False,
)

file = FAMILY.file("fusions/fused_mla_yarn_rope_apply.py")
_HEADS, _TRIG = normal(T, 1, 4, 128), normal(T, 1, 1, 64)
file.triton(
    "fused_mla_rope_inplace ApplyMLARotaryEmbQ",
    *(_HEADS.grad, _TRIG, _TRIG, 64, 64),
    via="fused_apply_mla_rope_for_q",
    adapt=lambda rotate: lambda query, *rest: rotate(query.clone(), *rest),
)
file.triton(
    "fused_mla_rope_kv_split ApplyMLARotaryEmbKV",
    *(_HEADS.grad, _TRIG.grad, _TRIG, _TRIG, 64, 64, 64),
    via="fused_apply_mla_rope_for_kv",
)
file.triton("fused_mla_rope_kv_split_emb_grad", _HEADS, _TRIG, _TRIG, 64, 64, 64)
file.describe("fused_mla_rope_inplace fused_mla_rope_kv_split fused_mla_rope_kv_split_emb_grad", note=PINNED)

file = FAMILY.file("ops/attention/csa/output_rope.py")
file.triton("mla_rope_apply_raw_", _HEADS, _TRIG, _TRIG, 64, 64)
file.triton("mla_rope_unapply_raw", _HEADS, _TRIG, _TRIG, 64, 64, _HEADS)
file.describe("mla_rope_apply_raw_ mla_rope_unapply_raw", note=PINNED)

_VARIANTS = "transformer/experimental_attention_variant/"
file = FAMILY.file(_VARIANTS + "deepseek_v4_hybrid_attention.py")
file.cpu("_q_rms_norm", _HEADS.grad, 1e-6)
file.cpu("_q_rms_norm_deterministic_compiled", _HEADS.grad, 1e-6)
FAMILY.file(_VARIANTS + "deepseek_v4_hybrid_attention_module_specs.py").exempt(TE, NO_KERNEL)

# Two packed sequences, compressed four to one.
_BOUNDS, _COMPRESSED = integers(0, T // 4, T), integers(0, T // 16, T // 4)
FAMILY.file(_VARIANTS + "csa_utils/cp_utils.py").cpu(
    "build_cp_indexer_layout", _BOUNDS, _COMPRESSED, 0, T // 2, T // 4
)
FAMILY.file(_VARIANTS + "csa_utils/csa_indexer_loss_kernels.py").cpu(
    "_compiled_sparse_kl_loss", uniform(T, 16), uniform(T, 16).grad, below(T, T, 16), 0.1, False, None
)
file = FAMILY.file(_VARIANTS + "csa_utils/packed_layout.py")
file.cpu("_compiled_compactor", X.grad, normal(4, H).grad, _BOUNDS, 0, 4, 4, T // 4, 1)
file.cpu("_compiled_attention_indices", _BOUNDS, 0, T, 4, 8, 4, 0)
file.cpu("_compiled_sanitize_topk", below(64, T, 16, dtype="int32"), fp32(T, 64), below(64, T))
FAMILY.file(_VARIANTS + "csa_utils/csa_teacher_lse.py").triton(
    "fused_csa_teacher_lse",
    *(normal(*shape, dtype="float16") for shape in ((T, 16, 64), (T, 64), (1, T // 4, 64))),
    *(fp32(16), below(T, T, 16, dtype="int32"), 0.125, 4),
    kwargs={"batch_size": 1, "seqlen_q": T},
)
FAMILY.file(_VARIANTS + "csa_utils/fused_sparse_attention.py").exempt("cudnn flash_mla", NO_CASE)
FAMILY.file(_VARIANTS + "dsa_cudnn_kernels.py").exempt("cudnn flash_mla", NO_CASE)

file = FAMILY.file(_VARIANTS + "dsa.py")
file.gpu(
    "fast_hadamard_transform",
    X.grad,
    via="fast_hadamard_transform:hadamard_transform",
    needs=("fast_hadamard_transform",),
)
file.exempt(TE, NO_KERNEL)

# Every key is visible to every query, since the queries start at position T.
file = FAMILY.file(_VARIANTS + "dsa_min_memory_triton.py")
_QUERY, _KEY, _CHOSEN, _SCORES = (
    normal(T, 1, 2, 64),
    normal(T, 1, 1, 64),
    distinct(16, T, 1, T),
    fp32(1, T, 16),
)
file.triton("triton_sparse_attention_tile", _QUERY, _KEY, _KEY, _CHOSEN, 0.125, T)
file.triton("triton_linear_wgrad", normal(T, 64), X, zeros(64, H, dtype="float32"))
file.triton("triton_simplified_input_norm_stats", normal(T, 1, H), 1e-6, "RMSNorm")
file.triton(
    "triton_simplified_gathered_linear_wgrad",
    *(normal(1, T, 16, 32), normal(T, 1, 64), _CHOSEN, normal(64), None, uniform(T, 1), "RMSNorm", False),
    zeros(32, 64, dtype="float32"),
)
file.triton("triton_simplified_selected_index_scores", _KEY, _KEY, _CHOSEN, 0.125, T)
file.triton("triton_simplified_selected_index_scores_backward", _KEY, _CHOSEN, _SCORES, 0.125, T)
file.triton("triton_simplified_index_scores_block", _KEY, _KEY, 0.125, T, 0)
file.triton("triton_indexer_loss_grad", _SCORES, uniform(1, T, 16), uniform(1))
file.exempt("_dsa_selected_index_scores_kernel", "Nothing launches it.")
_SPARSE = "sparse attention kernels with atomics"
file.refused(
    """triton_sparse_attention_backward_accumulate triton_scatter_selected_grad_to_sequence
    triton_simplified_selected_index_scores_backward_qk _triton_selected_index_scores_backward
    triton_teacher_scores_tile""",
    ATOMICS,
    _SPARSE,
)

FAMILY.file(_VARIANTS + "ops/tilelang_indexer_bwd.py").refused("indexer_bwd_interface", ATOMICS, _SPARSE)
FAMILY.file(_VARIANTS + "ops/tilelang_sparse_mla_bwd.py").refused("sparse_mla_bwd", ATOMICS, _SPARSE)
for path, names in (
    ("tilelang_indexer_fwd", "indexer_fwd_interface"),
    ("tilelang_indexer_loss", "sparse_indexer_kl_interface sparse_indexer_target_interface"),
    ("tilelang_sparse_mla_fwd", "sparse_mla_fwd_interface"),
    ("tilelang_sparse_mla_bwd", "sparse_mla_delta"),
):
    FAMILY.file(f"{_VARIANTS}ops/{path}.py").refused(
        names, "The TileLang backend's gradients use atomics.", _SPARSE
    )
