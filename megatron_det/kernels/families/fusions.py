from megatron_det.kernels.entry import Family
from megatron_det.kernels.families.common import NO_CASE, SEVERAL_GPUS, TE, H, T, X
from megatron_det.kernels.inputs import Input, bare, below, fp32, normal, one_rank_group, uniform, zeros

FAMILY = Family("fusions", "Dropout, norms, embeddings, losses, and the kernels of batch-invariant mode.")

file = FAMILY.file("fusions/fused_bias_dropout.py")
file.cpu("bias_dropout_add_fused_train", (X.grad, normal(H).grad), X.grad, 0.1)
file.cpu("bias_dropout_add_fused_inference", (X, normal(H)), X, 0.1)

for path in ("transformer/torch_norm", "ops/norm/torch_norm"):
    owner = f"megatron.core.{path.replace('/', '.')}:L2Norm"
    FAMILY.file(f"{path}.py").cpu("L2Norm._norm", bare(owner, eps=1e-6), X.grad)

FAMILY.file("fusions/fused_embedding_wgrad.py").triton(
    "accumulate_embedding_wgrad",
    below(5, T * 4),
    normal(T * 4, H),
    zeros(8, H, dtype="float32"),
    interpret=False,
)
FAMILY.file("fusions/fused_row_copy.py").triton("contiguous_rows", normal(T, 2 * H).then(lambda x: x[:, :H]))

# Refused, and replayed all the same: a case shows what one machine does, and not what all may do.
_LOGITS, _EACH, _TARGETS = fp32(T, 2, H), uniform(T, 2), below(H, T, 2)
_FUSED_LOSS = "Megatron does not hold the fused cross entropy to be reproducible.", "cross-entropy fusion"
for path in ("fusions/fused_cross_entropy.py", "ops/loss/fused_cross_entropy.py"):
    file = FAMILY.file(path)
    file.cpu("calculate_logits_max", normal(T, 2, H))
    file.cpu("calculate_cross_entropy_loss", _LOGITS, uniform(T * 2, 2))
    file.refused("calculate_logits_max calculate_cross_entropy_loss", *_FUSED_LOSS)
file.cpu("_gather_predicted_logits", _LOGITS, _TARGETS, _EACH, 0, H)
file.cpu("_exp_logits_inplace", _LOGITS, _EACH)
file.cpu("_scale_gradients_inplace", _LOGITS, _EACH)
file.refused("_gather_predicted_logits _exp_logits_inplace _scale_gradients_inplace", *_FUSED_LOSS)
file = FAMILY.file("fusions/fused_cross_entropy.py")
file.cpu("calculate_predicted_logits", _LOGITS, _TARGETS, _EACH, 0, H)
file.cpu("calculate_gradients", _LOGITS, _EACH, below(2, T, 2, dtype="bool"), below(H, T * 2))
file.refused("calculate_predicted_logits calculate_gradients", *_FUSED_LOSS)
FAMILY.file("ops/loss/liger_cross_entropy.py").refused("liger_kernel", *_FUSED_LOSS)

file = FAMILY.file("ops/mtp_kl_loss.py")
_NORM = uniform(T, 1)
file.cpu("_local_sum_exp", X, _NORM, 0.5)
file.cpu("_local_kl", X, X, _NORM, _NORM, 0.5)
file.cpu("_kl_grad", X, X, _NORM, _NORM, 0.5, _NORM)

FAMILY.file("ops/loss/vocab_sum.py").triton(
    "batch_invariant_vocab_sum", fp32(T, 8 * H), Input(lambda _: one_rank_group()), 4
)
file = FAMILY.file("ops/collectives/ordered_reduce.py")
file.triton("ordered_fold", normal(5, T, H))
file.exempt("symm_ordered_reduce_scatter_shards", SEVERAL_GPUS, hardware="GPUs on NVLink")

file = FAMILY.file("transformer/custom_layers/batch_invariant_kernels.py")
file.triton("matmul_persistent", X, normal(H, H), normal(H))
file.triton("log_softmax", normal(T, 8 * H))
file.triton("mean_dim", normal(T, 8 * H), 1)
file.exempt(
    "enable_batch_invariant_mode mamba_ssm", "It fixes other kernels' configurations, and launches none."
)
file.exempt(f"{TE} {TE}_torch", NO_CASE)
