from collections.abc import Callable
from typing import Any

from megatron_det.kernels.entry import Family
from megatron_det.kernels.families.common import (
    INFERENCE,
    NEEDS_TE,
    NO_CASE,
    NO_KERNEL,
    SEVERAL_GPUS,
    TE,
    H,
    T,
    X,
    config,
)
from megatron_det.kernels.inputs import fp32, load, normal, ref, routing_map, uniform

FAMILY = Family("transformer-engine", "Megatron's wrappers of Transformer Engine, and its other uses of it.")

file = FAMILY.file("extensions/transformer_engine.py")
_LAYER = {
    "config": config(),
    "init_method": ref("torch.nn.init:normal_"),
    "bias": True,
    "skip_bias_add": False,
}
_COLUMN = {**_LAYER, "gather_output": False, "is_expert": False}
_GROUPED = {**_LAYER, "is_expert": True}
_INPUT, _SPLIT = (normal(T, 2, H).grad,), (X.grad, [T // 4, T // 4 * 3])

for name, sizes, options, forward in (
    (
        "TELinear",
        (H, H),
        {**_LAYER, "parallel_mode": "duplicated", "skip_weight_param_allocation": False},
        _INPUT,
    ),
    ("TEColumnParallelLinear", (H, H), _COLUMN, _INPUT),
    ("TELayerNormColumnParallelLinear", (H, H), _COLUMN, _INPUT),
    ("TERowParallelLinear", (H, H), {**_LAYER, "input_is_parallel": True, "is_expert": False}, _INPUT),
    ("TEGroupedLinear", (2, H, H), {**_GROUPED, "parallel_mode": "column"}, _SPLIT),
    ("TEColumnParallelGroupedLinear", (2, H, H), _GROUPED, _SPLIT),
    ("TERowParallelGroupedLinear", (2, H, H), _GROUPED, _SPLIT),
):
    file.gpu(name, *sizes, kwargs=options, forward=forward, needs=NEEDS_TE)

_HEADS, _CAUSAL = normal(T, 2, 4, H // 4).grad, ref("megatron.core.transformer.enums:AttnMaskType.causal")
_ATTENTION = file.gpu(
    "TEDotProductAttention",
    *(config(), 1, _CAUSAL, "self"),
    forward=(_HEADS, _HEADS, _HEADS, None, _CAUSAL),
    needs=NEEDS_TE,
)
for norm in ("LayerNorm", "RMSNorm"):
    case = file.gpu(
        TE, config(normalization=norm), H, forward=_INPUT, via="TENorm", needs=NEEDS_TE, label=norm
    )
    FAMILY.file("post_training/modelopt/layers.py").covered(TE, case)
file.gpu(TE, _HEADS, fp32(T, 1, 1, H // 4), via="fused_apply_rotary_pos_emb", needs=NEEDS_TE, label="rope")


def _there_and_back(permute: Callable[..., Any]) -> Callable[..., Any]:
    def run(tokens: Any, routes: Any, probs: Any) -> Any:
        rows, weights, order, *_ = permute(tokens, routes, probs, num_out_tokens=len(tokens) * 4, fused=True)
        unpermute = load("megatron.core.transformer.moe.moe_utils:unpermute")
        return unpermute(rows, order, tokens.shape, routing_map=routes, fused=True), weights

    return run


_MOE = "megatron.core.transformer.moe.moe_utils"
file.gpu(
    TE,
    *(X.grad, routing_map(T, 8, 4), uniform(T, 8).grad),
    via=f"{_MOE}:permute",
    adapt=_there_and_back,
    needs=NEEDS_TE,
    label="permute",
)
file.gpu(
    TE,
    *(fp32(T, 8).grad, 4),
    kwargs={"fused": True},
    via=f"{_MOE}:topk_routing_with_score_function",
    needs=NEEDS_TE,
    label="router",
)
file.gpu(
    "TEFusedResidualRMSNorm",
    *(config(normalization="RMSNorm", fused_residual_rmsnorm=True), H),
    kwargs={"has_residual": True},
    forward=_INPUT,
    via="TENorm",
    needs=NEEDS_TE,
)
file.exempt("TELMHeadColumnParallelLinear", NO_CASE)
file.exempt("TECudaRNGStatesTracker TEDelayedScaling", "It holds state or settings, and launches nothing.")
file.exempt(f"{TE}_torch", NO_KERNEL)


def _quantised(context: Callable[..., Any]) -> Callable[..., Any]:
    """A new layer for each run, since a quantiser keeps state."""

    def run(settings: Any, x: Any) -> Any:
        layer = load(f"{TE}.pytorch:Linear")(H, H, params_dtype=x.dtype)
        with context(settings):
            output = layer(x)
        output.backward(x)
        return output.detach(), layer.weight.grad

    return run


for recipe in ("tensorwise", "delayed"):
    FAMILY.file("fp8_utils.py").gpu(
        TE,
        *(config(fp8="hybrid", fp8_recipe=recipe), X),
        via="get_fp8_context",
        adapt=_quantised,
        needs=NEEDS_TE,
        label=recipe,
    )
FAMILY.file("fp8_utils.py").describe(TE, hardware="GPU with FP8")
FAMILY.file("fp4_utils.py").exempt(
    TE, "Its test is the module suite's NVFP4 row, which skips without FP4.", hardware="GPU with FP4"
)

FAMILY.file("models/audio/nemo_rope_transformer_encoder.py").covered(TE, _ATTENTION)
file = FAMILY.file("models/audio/nemo_transformer_encoder.py")
file.covered(TE, _ATTENTION)
file.exempt("flash_attn", "Its gradient uses atomics unless its caller asks otherwise. " + NO_CASE)

FAMILY.file("extensions/te_batched_linear.py").exempt(f"{TE} _TEBatchedLinear", NO_CASE)
FAMILY.file("tensor_parallel/inference_layers.py").exempt(TE, INFERENCE)
FAMILY.file("tensor_parallel/generalized_tensor_parallelism.py").exempt(
    f"{TE} {TE}_torch", SEVERAL_GPUS, hardware="several GPUs"
)
for path in ("datasets/data_schedule", "models/multimodal/llava_model", "utils"):
    FAMILY.file(f"{path}.py").exempt(f"{TE}_torch", "It computes integer indices.")
for path in (
    *("ops/linear/ordered", "distributed/fsdp/src/megatron_fsdp/mixed_precision", "dist_checkpointing/utils"),
    "distributed/fsdp/src/megatron_fsdp/experimental/quantized_dbuffer",
):
    FAMILY.file(f"{path}.py").exempt(TE, NO_CASE)
FAMILY.file("distributed/fsdp/src/megatron_fsdp/experimental/quantized_dbuffer.py").exempt(
    f"{TE}_torch", NO_KERNEL
)
FAMILY.file("training/initialize.py", root="megatron/").refused(
    TE, "Its user buffers add partial results in no fixed order.", "tensor-parallel communication overlap"
)
_TYPES_ONLY = """activation_policy/recompute/checkpointing datasets/data_schedule dist_checkpointing/exchange_utils
    dist_checkpointing/strategies/torch distributed/fsdp/src/megatron_fsdp/param_and_grad_buffer
    distributed/fsdp/src/megatron_fsdp/utils models/T5/t5_spec models/bert/bert_layer_specs
    models/gpt/experimental_attention_variant_module_specs models/gpt/gpt_layer_specs models/gpt/gpt_model
    models/gpt/heterogeneous/heterogeneous_layer_specs models/multimodal/llava_model models/vision/clip_vit_model
    tensor_parallel/layers tensor_parallel/random transformer/cuda_graphs transformer/mlp
    transformer/heterogeneous/linear_replacements transformer/multi_token_prediction transformer/transformer_block
    transformer/transformer_layer transformer/transformer_layer_mixins utils"""
for path in _TYPES_ONLY.split():
    FAMILY.file(f"{path}.py").exempt(TE, NO_KERNEL)
