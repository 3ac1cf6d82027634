from megatron_det.kernels.entry import Family
from megatron_det.kernels.families.common import INFERENCE, TE, WIDE, H, T, X
from megatron_det.kernels.inputs import below, distinct, fp32, integers, normal, permutation, uniform, zeros

FAMILY = Family(
    "inference", "Kernels for generation, which is outside the guarantees. The simpler ones have cases."
)

_HALF_WAY, _ALL, _ROWS, _WEIGHTS = integers(T // 2), integers(T), permutation(T, dtype="int32"), uniform(T)

file = FAMILY.file("inference/contexts/attention_context/triton/tensor_ops.py")
file.triton("tensor_get_slice_after", X, zeros(T, H), _HALF_WAY)
file.triton("tensor_merge", X, normal(T // 2, H), _HALF_WAY)
file.triton("tensor_masked_update", X, _ROWS, X)
FAMILY.file("inference/contexts/zero_padding_rows_kernel.py").triton("zero_padding_rows", X, _HALF_WAY)

file = FAMILY.file("inference/moe/activations.py")
file.triton("padded_squared_relu", X, _ROWS, _ALL, interpret=False)
file.triton("padded_swiglu", WIDE, _ROWS, _ALL, interpret=False)
file.triton("bounded_silu_mul", WIDE, _ALL, interpret=False)

file = FAMILY.file("inference/moe/batch_invariant.py")
file.triton("swiglu_with_probs", WIDE, _ROWS, _ALL, _WEIGHTS, interpret=False)
file.triton("squared_relu_with_probs", X, _ROWS, _ALL, _WEIGHTS, interpret=False)
file.triton("weighted_silu_mul_bounded", WIDE, _WEIGHTS, integers(T * H), 8, interpret=False)

FAMILY.file("inference/moe/sigmoid_topk.py").triton("sigmoid_topk_routing", fp32(T, 16), fp32(16), 4)
FAMILY.file("inference/moe/permute.py").triton(
    "compute_local_tokens_per_expert", distinct(4, 8, T), 0, 8, _ALL
)
FAMILY.file("transformer/moe/inference_routing_mask_kernel.py").triton(
    "mask_routing_padding", below(8, T, 4), _HALF_WAY
)

for path, names in {
    "communication/torch_symm_triton/collectives": """multimem_all_gather multimem_all_gather_fused
        multimem_reduce_scatter""",
    "communication/torch_symm_triton/fused_collectives": "fused_multimem_rs_add_norm_ag",
    "communication/torch_symm_triton/multimem_asm": "ld_32",
    "communication/torch_symm_triton/variable_collectives": """multimem_all_gather_v multimem_all_gatherv_3tensor
        multimem_reduce_scatter_v""",
    "config": "flashinfer",
    "contexts/dynamic_context": "flashinfer",
    "contexts/fused_kv_append_kernel": "triton_append_key_value_cache",
    "moe/activations": "squared_relu_and_quantize_mxfp8",
    "moe/batch_invariant": """ordered_reduce_scatter_v squared_relu_with_probs_quantize_mxfp8
        unpermute_tokens_in_expert_order""",
    "moe/flashinfer_mxfp8": "flashinfer",
    "moe/flashinfer_nvfp4": "flashinfer",
    "moe/metadata": "fused_metadata_update",
    "moe/permute": """compute_expert_offsets init_permutation_map permute_and_quantize_mxfp8 permute_tokens
        unpermute_tokens""",
    "moe/vllm_fused_moe": "vllm_fused_moe",
    "quantization/mxfp8_quantize": "mxfp8_quantize_into mxfp8_quantize_rows",
    "quantization/mxfp8_tensor": "flashinfer",
    "quantization/utils": f"flashinfer {TE}",
    "sampling/flashinfer_sampling": "flashinfer",
    "sampling/request_seed_noise": "fill_request_seed_noise",
    "text_generation_controllers/mtp_utils_triton": """mamba_state_selective_copy mtp_draft_step_metadata
        prepare_next_forward_pass rewind_kv_cache verify_speculative_tokens""",
    "text_generation_controllers/text_generation_controller": TE,
}.items():
    FAMILY.file(f"inference/{path}.py").exempt(names, INFERENCE)

_VARIANTS = "transformer/experimental_attention_variant/"
FAMILY.file(_VARIANTS + "dsa_gqa_inference.py").exempt("dsa_gqa_decode flashinfer", INFERENCE)
FAMILY.file(_VARIANTS + "dsa_gqa_inference_kernels.py").exempt(
    "dsa_gqa_indexer_scores dsa_gqa_sparse_attention", INFERENCE
)
