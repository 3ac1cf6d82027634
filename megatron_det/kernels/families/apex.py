from megatron_det.kernels.entry import Family
from megatron_det.kernels.families.common import NO_KERNEL, H, T, X, config
from megatron_det.kernels.inputs import below, normal, zeros

FAMILY = Family("apex", "NVIDIA Apex's extensions: softmax, layer norm and weight-gradient accumulation.")

file = FAMILY.file("fusions/fused_softmax.py")
_SCORES = normal(2, 4, T, T).grad
for extension, function, *args in (
    ("scaled_softmax_cuda", "ScaledSoftmax", _SCORES),
    ("scaled_masked_softmax_cuda", "ScaledMaskedSoftmax", _SCORES, below(2, 2, 1, T, T, dtype="bool")),
    ("scaled_upper_triang_masked_softmax_cuda", "ScaledUpperTriangMaskedSoftmax", normal(8, T, T).grad),
):
    file.gpu(extension, *args, 0.5, via=f"{function}.apply", needs=(extension,))

for path in ("fusions/fused_layer_norm.py", "ops/norm/fused_layer_norm.py"):
    for label, persistent, hidden in (("", False, H), ("persistent", True, 1024)):
        FAMILY.file(path).gpu(
            "apex",
            *(config(persist_layer_norm=persistent), hidden),
            forward=(normal(T, 2, hidden).grad,),
            via="FusedLayerNorm",
            needs=("apex",),
            label=label,
        )

_WGRAD = "fused_weight_gradient_mlp_cuda"
for precision, dtype in (("fp32", "float32"), ("fp16", None)):
    case = FAMILY.file("tensor_parallel/layers.py").gpu(
        _WGRAD,
        *(X, X, zeros(H, H, dtype=dtype)),
        via=f"{_WGRAD}:wgrad_gemm_accum_{precision}",
        needs=(_WGRAD,),
        label=precision,
    )
    FAMILY.file("ops/linear/ordered.py").covered(_WGRAD, case)
    FAMILY.file("utils.py").covered(_WGRAD, case)

for path in (
    *("models/T5/t5_spec", "models/backends", "models/bert/bert_layer_specs", "models/gpt/gpt_layer_specs"),
    *("models/gpt/heterogeneous/heterogeneous_layer_specs", "models/multimodal/llava_spec"),
    *("models/vision/vit_layer_specs", "transformer/transformer_block"),
):
    FAMILY.file(f"{path}.py").exempt("apex", NO_KERNEL)
