"""The table of Megatron's features by guarantees. It drives the check and docs/tables.md."""

import enum
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_det.compat import probes
from megatron_det.guarantee import Guarantee
from megatron_det.rules.conditions import (
    Condition,
    above_one,
    differs,
    machine_has,
    off,
    on,
    one_of,
    other_than,
    where,
)
from megatron_det.rules.report import Finding, Verdict


class Status(enum.StrEnum):
    """What is known of a feature under one guarantee, from the most to the least."""

    GPU = "ran on a GPU"
    CPU = "repeats on a CPU"
    STAND_INS = "repeats with stand-in kernels"
    UNVERIFIED = "not yet verified"
    REFUSED = "refused"


@dataclass(frozen=True)
class Feature:
    """`statuses` are for mode, collectives and layout. `reason` and `fix` explain the first refusal."""

    name: str
    when: Condition
    statuses: tuple[Status, Status, Status]
    reason: str = ""
    fix: str = ""

    def status(self, guarantee: Guarantee) -> Status:
        return self.statuses[guarantee - Guarantee.MODE]


def check_features(configs: Sequence[object], guarantee: Guarantee, *, gpu: bool = False) -> list[Finding]:
    """One finding for each feature that any of `configs` switches on, for a job with or without a GPU."""
    findings = []
    for feature in FEATURES:
        if not (match := feature.when.find(configs)):
            continue
        verdict, text = Verdict.OK, ""
        if feature.status(guarantee) is Status.REFUSED:
            verdict = Verdict.REFUSED
            text = f"{guarantee.flag} refuses {feature.name}. {feature.reason} {feature.fix}"
        elif feature.status(guarantee) is Status.UNVERIFIED:
            verdict = Verdict.WARNING
            text = f"{guarantee.flag} is not yet verified with {feature.name}. Run `megatron-det verify`."
        elif feature.status(guarantee) is Status.STAND_INS and gpu:
            verdict = Verdict.WARNING
            text = (
                f"{guarantee.flag} has repeated with {feature.name} only on a CPU, with stand-in kernels. "
                "The real kernels are not yet verified. Run `megatron-det verify`."
            )
        findings.append(Finding(match.name, str(match.value), match.source, verdict, text))
    return findings


def not_verified_on_a_gpu(settings: Mapping[str, Any], guarantee: Guarantee) -> list[str]:
    """The names of the features that these settings switch on, and that have never run on one under `guarantee`."""
    configs = [types.SimpleNamespace(**settings)]
    rows = [each for each in FEATURES if guarantee and each.status(guarantee) is not Status.GPU]
    try:
        return [each.name for each in rows if each.when.find(configs)]
    except TypeError:  # a plain program's arguments, which give these names other meanings
        return []


_G, _C, _K, _U, _R = Status.GPU, Status.CPU, Status.STAND_INS, Status.UNVERIFIED, Status.REFUSED


def _layers(symbols: str) -> Condition:
    return where(lambda found: set(symbols) & set(found), "hybrid_layer_pattern", "hybrid_override_pattern")


MOE = on("num_experts", "num_moe_experts")
DELAYED_SCALING = on("fp8") & ~other_than("fp8_recipe", "delayed")
_GDN = one_of("experimental_attention_variant", "gdn", "gdn2", "gated_delta_net") | _layers("G")
_PACKED = on("sequence_packing_scheduler", "sft", "use_varlen_dataset", "dataloader_inter_document_masking")
_FUSED_AUX_LOSS = on("moe_router_aux_loss_fusion") | (
    on("moe_router_fusion") & ~off("moe_router_aux_loss_fusion")
)
_ENGINE = machine_has(lambda: probes.transformer_engine_version())
_ORDERED_AUX_LOSS = machine_has(lambda: probes.fused_aux_loss_is_deterministic())
GRAPHS = other_than("cuda_graph_impl", "none") | on("enable_cuda_graph", "external_cuda_graph")
WHOLE_GRAPH = (
    one_of("cuda_graph_impl", "full_iteration")
    | where(lambda found: "full_iteration" in str(found), "cuda_graph_scope", "cuda_graph_modules")
) & GRAPHS
_FLEX = one_of("moe_token_dispatcher_type", "flex") | on("moe_enable_deepep")
_OVERLAPPED_EXPERTS = on("overlap_moe_expert_parallel_comm")
DEFERRED = _OVERLAPPED_EXPERTS | on("delay_wgrad_compute", "overlap_dispatch_backward_with_experts_wgrad")
_ENGINE_TRACKER = on("te_rng_tracker", "use_te_rng_tracker")
_RANDOM_ROUTING = on("moe_router_force_load_balancing", "moe_input_jitter_eps") & MOE
_RECOMPUTES_A_DRAW = (
    one_of("recompute_granularity", "full")
    & on("mtp_num_layers")
    & (on("hidden_dropout", "attention_dropout") | _RANDOM_ROUTING)
) | (
    one_of("recompute_granularity", "selective")
    & (
        (on("attention_dropout") & (one_of("recompute_modules", "core_attn") | ~on("recompute_modules")))
        | (_RANDOM_ROUTING & one_of("recompute_modules", "moe"))
    )
)
_DOCUMENT_MASKS = on("reset_attention_mask") & ~off("create_attention_mask_in_dataloader")
_OWN_BUFFERS = "It reduces floating-point gradients in buffers of its own."

# fmt: off
FEATURES = (
    Feature("tensor parallelism", above_one("tensor_model_parallel_size"), (_C, _G, _C)),
    Feature("pipeline parallelism, virtual too", above_one("pipeline_model_parallel_size"), (_C, _G, _C)),
    Feature("the distributed optimizer", on("use_distributed_optimizer"), (_C, _G, _C)),
    Feature("overlapped gradient and parameter sync", on("overlap_grad_reduce", "overlap_param_gather"),
            (_C, _G, _C)),
    Feature("bf16", on("bf16"), (_G, _G, _C)),
    Feature("dropout", on("hidden_dropout", "attention_dropout"), (_C, _C, _C)),
    Feature("activation recompute", on("recompute_granularity"), (_C, _C, _C)),
    Feature("mixture of experts", MOE, (_C, _G, _C)),
    Feature("sequence parallelism", on("sequence_parallel"), (_C, _C, _C)),
    Feature("Transformer Engine's layers", one_of("transformer_impl", "transformer_engine") & _ENGINE,
            (_K, _K, _K)),
    Feature("off-by-one and learnable softmax", other_than("softmax_type", "vanilla"), (_U, _U, _U)),
    Feature("experts' parameters in one grouped tensor",
            on("moe_single_grouped_weight", "moe_single_grouped_bias", "moe_use_grouped_tensor"), (_U, _U, _U)),
    Feature("Transformer Engine's operation fuser", on("use_transformer_engine_op_fuser"), (_U, _U, _U)),
    Feature("a precision for each module",
            on("te_precision_config_file", "quant_recipe", "kitchen_config_file", "kitchen_recipe_number"),
            (_U, _U, _U)),
    Feature("activation offloading",
            on("cpu_offloading", "cpu_offloading_num_layers", "fine_grained_activation_offloading",
               "moe_paged_stash"), (_U, _U, _U)),
    Feature("hyper-connections, wide residuals and shortcut MoE",
            on("enable_mhc_connections", "wide_residual", "moe_shortcut_connection")
            | above_one("wide_residual_num_streams"), (_U, _U, _U)),
    Feature("a pipeline transport of its own",
            on("pipeline_model_parallel_comm_backend", "use_ring_exchange_p2p"), (_U, _U, _U)),
    Feature("reinforcement learning", on("perform_rl_step"), (_U, _U, _U)),
    Feature("distillation from saved logits", on("logits_load_dir", "logits_load_directory"), (_U, _U, _U)),
    Feature("in-process restart and injected errors", on("inprocess_restart", "error_injection_rate"),
            (_U, _U, _U)),

    # No deterministic path.
    Feature("off-by-one and learnable softmax before Transformer Engine 2.12",
            other_than("softmax_type", "vanilla") & one_of("transformer_impl", "transformer_engine")
            & ~one_of("attention_backend", "unfused", "local")
            & machine_has(lambda: probes.engine_is_older_than(2, 12)), (_R, _R, _R),
            "cuDNN's kernel for it is not deterministic, and only later versions avoid it.",
            "Pass --attention-backend unfused, or upgrade Transformer Engine."),
    Feature("cross-entropy fusion", on("cross_entropy_loss_fusion"), (_R, _R, _R),
            "The fused kernels are not bit-reproducible.", "Remove --cross-entropy-loss-fusion."),
    Feature("tensor-parallel communication overlap", on("tp_comm_overlap"), (_R, _R, _R),
            "Transformer Engine's user buffers add partial results in no fixed order.",
            "Remove --tp-comm-overlap."),
    Feature("the fused MoE auxiliary loss with atomics", _FUSED_AUX_LOSS & ~_ORDERED_AUX_LOSS, (_R, _R, _R),
            "A fixed order needs a Transformer Engine whose `fused_moe_aux_loss` takes `deterministic`, "
            "and a Megatron that passes it.",
            "Pass --no-moe-router-aux-loss-fusion where Megatron has it, or remove --moe-router-fusion."),
    Feature("the fused MoE auxiliary loss in fixed order", _FUSED_AUX_LOSS & _ORDERED_AUX_LOSS, (_U, _U, _U)),
    Feature("packed sequences in gated-delta-net", _PACKED & (_GDN | _layers("K")), (_R, _R, _R),
            "Its deterministic convolution cannot stop at the boundary between two sequences.",
            "Train on unpacked sequences."),
    Feature("fused gated-delta-net kernels",
            (one_of("gdn_kernel_backend", "fla")
             | on("gdn_pre_gated_delta_rule_fusion", "gdn_gated_output_norm_fusion")) & _GDN,
            (_R, _R, _R), "They are not bit-reproducible.",
            "Pass --gdn-kernel-backend torch, without its two fusion flags."),
    Feature("sparse attention kernels with atomics",
            one_of("dsa_kernel_backend", "min-memory-triton", "tilelang"), (_R, _R, _R),
            "They add gradients with floating-point atomics.", "Pass --dsa-kernel-backend none."),
    Feature("dynamic context parallelism", on("dynamic_context_parallel", "hybrid_context_parallel"),
            (_R, _R, _R), "Megatron has no deterministic path for it.",
            "Use a fixed --context-parallel-size."),
    Feature("Triton autotuning by timing", one_of("triton_autotune_mode", "auto", "record"), (_R, _R, _R),
            "The fastest kernel, and with it the summation order, varies between runs.",
            "Remove --triton-autotune-mode."),
    Feature("fill-in-the-middle data", on("fim_data"), (_R, _R, _R),
            "Each process draws from a stream that no checkpoint holds, so a resume gets other samples.",
            "Remove --fim-data, and rearrange the documents when you preprocess them."),
    Feature("rollouts that overlap training", on("rl_partial_rollouts") & on("perform_rl_step"), (_R, _R, _R),
            "Timing decides which weights generate a token.", "Remove --rl-partial-rollouts."),
    Feature("ignored distillation errors", on("logits_load_ignore_errors"), (_R, _R, _R),
            "A failed read changes the loss, and the run goes on.", "Remove --logits-load-ignore-errors."),

    # Sums that do not pass through the process group, or that Python does not see.
    Feature("CUDA graphs", GRAPHS, (_K, _K, _K)),
    Feature("a CUDA graph of a whole iteration",
            WHOLE_GRAPH, (_K, _K, _R),
            "It skips the Python code that seeds each layer and checks the gradients' range.",
            "Capture layers, with --cuda-graph-impl transformer_engine or local."),
    Feature("a CUDA graph of the optimizer", on("optimizer_cuda_graph"), (_U, _U, _R),
            "The exact gradient norm needs the host.", "Remove --optimizer-cuda-graph."),
    Feature("the flex MoE dispatcher, with DeepEP or HybridEP", _FLEX, (_K, _K, _K)),
    Feature("the flex dispatcher's other backends, and virtual experts",
            (other_than("moe_flex_dispatcher_backend", "deepep", "hybridep") & _FLEX)
            | on("moe_virtual_expert_load_balance"), (_U, _R, _R),
            "They add across ranks in kernels of their own, on NCCL's native communicator or in symmetric memory.",
            "Pass --moe-flex-dispatcher-backend deepep or hybridep, without virtual experts."),
    Feature("MoE megakernels", on("moe_megakernel_backend"), (_U, _R, _R),
            "They add the experts' outputs across ranks themselves.", "Remove --moe-megakernel-backend."),
    Feature("symmetric-memory all-reduce", on("symmetric_ar_type"), (_U, _R, _R),
            "It sums in its own kernel, outside the process group.", "Remove --symmetric-ar-type."),
    Feature("NCCL user buffers", on("nccl_ub"), (_U, _U, _U)),
    Feature("NCCL user buffers for rematerialised weights", on("gtp_remat_nccl_ub", "gtp_expert_remat_nccl_ub"),
            (_U, _R, _R), "They use torch's symmetric memory, which needs a native group.", "Turn them off."),
    Feature("SHARP", on("use_sharp"), (_U, _R, _R),
            "It moves sums into the network's switches.", "Remove --use-sharp."),
    Feature("Megatron's fp32-accumulating reduce-scatter",
            on("reduce_scatter_with_fp32_accumulation", "ddp_reduce_scatter_with_fp32_accumulation",
               "gtp_remat_reduce_scatter_with_fp32_accumulation"), (_C, _C, _K)),
    Feature("Megatron's batch-invariant mode", on("batch_invariant_mode"), (_K, _K, _K)),
    Feature("batch-invariant sums in the NVLink switch",
            one_of("batch_invariant_collective", "multimem") & on("batch_invariant_mode"), (_U, _R, _R),
            "The switch adds the experts' outputs in an order of its own.",
            "Pass --batch-invariant-collective ordered."),
    Feature("inference-optimized layers",
            on("use_inference_optimized_layers", "inference_fuse_tp_communication")
            | one_of("transformer_impl", "inference_optimized"),
            (_U, _R, _R), "They sum over NVLink in their own kernels.", "Use another --transformer-impl."),

    # Arithmetic that depends on who holds which microbatch, layer or shard.
    Feature("fused weight-gradient accumulation", on("gradient_accumulation_fusion"), (_K, _K, _K)),
    Feature("deferred weight gradients and overlapped expert communication",
            DEFERRED, (_K, _K, _K)),
    Feature("the embedding's deferred weight gradient", on("defer_embedding_wgrad_compute"), (_U, _U, _R),
            "It is computed after the last backward pass, for several virtual ranks at once.",
            "Remove --defer-embedding-wgrad-compute."),
    Feature("expert parallelism", above_one("expert_model_parallel_size"), (_C, _G, _C)),
    Feature("an expert tensor-parallel size of its own",
            differs("expert_tensor_parallel_size", "tensor_model_parallel_size") & MOE, (_C, _C, _K)),
    Feature("context parallelism", above_one("context_parallel_size"), (_K, _K, _K)),
    Feature("Megatron-FSDP", on("use_megatron_fsdp", "use_custom_fsdp"), (_K, _K, _R),
            _OWN_BUFFERS, "Use --use-distributed-optimizer."),
    Feature("torch's FSDP2", on("use_torch_fsdp2"), (_U, _U, _R), _OWN_BUFFERS, "Use --use-distributed-optimizer."),
    Feature("sharded weight rematerialisation",
            above_one("gtp_weight_remat_size", "expert_gtp_weight_remat_size")
            | differs("tensor_parallel_num_weight_shards", "tensor_model_parallel_size")
            | (differs("expert_tensor_parallel_num_weight_shards", "expert_tensor_parallel_size",
                       "tensor_model_parallel_size") & MOE),
            (_U, _U, _R), "It reduces floating-point gradients during each backward pass.",
            "Keep one weight shard for each tensor-parallel rank."),
    Feature("several optimizer instances",
            above_one("num_distributed_optimizer_instances", "expert_num_distributed_optimizer_instances"),
            (_K, _K, _K)),
    Feature("averaging in the collective", on("average_in_collective", "ddp_average_in_collective"),
            (_C, _C, _K)),
    Feature("fp16", on("fp16"), (_K, _K, _K)),
    Feature("FP8 with delayed scaling", DELAYED_SCALING, (_K, _K, _R),
            "Its scales come from the microbatches that a rank saw before.", "Train in bf16."),
    Feature("FP8 with tensorwise or blockwise scaling",
            on("fp8") & one_of("fp8_recipe", "tensorwise", "blockwise"), (_K, _K, _K)),
    Feature("MXFP8", on("fp8") & one_of("fp8_recipe", "mxfp8"), (_K, _K, _K)),
    Feature("custom quantisation",
            (on("fp8") & other_than("fp8_recipe", "delayed", "tensorwise", "blockwise", "mxfp8"))
            | (on("fp4") & other_than("fp4_recipe", "nvfp4")) | on("use_kitchen"),
            (_U, _U, _R), "Its quantisers may keep state, or draw random numbers, that follow the rank.",
            "Pass --fp8-recipe tensorwise, blockwise or mxfp8."),
    Feature("NVFP4", on("fp4"), (_K, _K, _K)),
    Feature("NVFP4 with overlapped expert communication", _OVERLAPPED_EXPERTS & on("fp4"), (_U, _U, _R),
            "A backward pass rounds with the generator that another microbatch's forward pass seeds.",
            "Remove --overlap-moe-expert-parallel-comm."),
    Feature("a batch-size schedule", on("step_batch_size_schedule"), (_C, _C, _C)),
    Feature("a batch size that ramps up or decreases", on("rampup_batch_size", "decrease_batch_size_if_needed"),
            (_U, _U, _R), "Megatron fits the sizes to the data-parallel size.",
            "Use one --global-batch-size, or a --step-batch-size-schedule."),
    Feature("per-token loss averaging", on("calculate_per_token_loss"), (_C, _C, _K)),
    Feature("the global auxiliary loss", one_of("moe_router_load_balancing_type", "global_aux_loss") & MOE,
            (_C, _C, _C)),
    Feature("quantile balancing", one_of("moe_router_load_balancing_type", "quantile_balancing") & MOE,
            (_U, _U, _R), "The router averages its microbatches' quantiles in floating point, rank by rank.",
            "Balance with an auxiliary loss or the expert bias."),
    Feature("the router's expert bias", on("moe_router_enable_expert_bias") & MOE, (_K, _K, _K)),
    Feature("forced MoE routing", on("moe_router_force_load_balancing"), (_K, _K, _K)),
    Feature("forced bias in MoE routing", on("moe_router_force_biased"),
            (_U, _U, _R), "It can keep the bias that a rank drew for its first microbatch.", "Turn it off."),
    Feature("multi-token prediction", on("mtp_num_layers"), (_K, _K, _K)),
    Feature("MTP apart from the loss", on("mtp_standalone", "mtp_loss_early_backward"), (_U, _U, _R),
            "A stage or a backward pass of its own adds the gradients in another order.",
            "Keep MTP on the last stage, without --mtp-loss-early-backward."),
    Feature("gated-delta-net", _GDN, (_K, _K, _K)),
    Feature("hybrid models", _layers("*-EG"), (_K, _K, _K)),
    Feature("Mamba layers", _layers("M"), (_K, _K, _K)),
    Feature("experimental attention other than gated-delta-net",
            where(lambda found: set(found) - set("*-EGM|/"), "hybrid_layer_pattern", "hybrid_override_pattern")
            | other_than("experimental_attention_variant", "gdn", "gated_delta_net"),
            (_U, _U, _R), "These layers have never run under layout invariance.",
            "Use attention, MLP, MoE, Mamba and gated-delta-net layers."),
    Feature("a least norm for embedding rows", on("embedding_min_norm"), (_U, _U, _R),
            "A row's norm is added up from the optimizer shards that hold its parts.",
            "Remove --embedding-min-norm."),
    Feature("Triton kernels chosen by rank", on("triton_autotune_chaos"), (_U, _U, _R),
            "Each rank takes another kernel on purpose.", "Remove --triton-autotune-chaos."),
    Feature("QK clipping", on("qk_clip"), (_U, _U, _R),
            "It rescales weights outside the optimizer, which has never run under layout invariance.",
            "Remove --qk-clip."),
    Feature("Muon", one_of("optimizer", "muon", "dist_muon"), (_K, _K, _K)),
    Feature("Muon on batches of matrices",
            above_one("muon_ns_batch_size") & one_of("muon_tp_mode", "layer_sharded"), (_U, _U, _R),
            "A batch rounds differently from one matrix, and has those that a rank holds.",
            "Remove --muon-ns-batch-size."),
    Feature("optimizers other than Adam and Muon",
            other_than("optimizer", "adam", "muon", "dist_muon") | other_than("muon_scalar_optimizer", "adam"),
            (_U, _U, _R), "Only those two are known not to depend on the sharding, and to load under another.",
            "Pass --optimizer adam or muon."),
    Feature("the precision-aware optimizer", on("use_precision_aware_optimizer"), (_K, _K, _K)),
    Feature("optimizer state in fp16 or FP8",
            where(lambda found: str(found).removeprefix("torch.") not in ("float32", "bfloat16", "fp32", "bf16"),
                  "main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype") & on("use_precision_aware_optimizer"),
            (_U, _U, _R), "Each shard has a scale of its own, which follows where it is cut.",
            "Keep main parameters in fp32, and moments in fp32 or bf16."),
    Feature("the optimizer offloaded to the host", on("optimizer_cpu_offload"), (_K, _K, _K)),
    Feature("an optimizer that is offloaded in part",
            where(lambda found: 0 < found < 1, "optimizer_offload_fraction") & on("optimizer_cpu_offload"),
            (_U, _U, _R), "The host and the GPU round differently, and the shards decide which updates an element.",
            "Pass --optimizer-offload-fraction 1."),
    Feature("Transformer Engine's RNG tracker", _ENGINE_TRACKER, (_K, _K, _K)),
    Feature("recomputed random numbers with a tracker for CUDA graphs",
            (_ENGINE_TRACKER | GRAPHS) & _RECOMPUTES_A_DRAW, (_U, _U, _R),
            "Megatron does not rewind these generators, so the second pass draws other numbers than the first.",
            "Recompute only modules that draw none, or remove --te-rng-tracker and the CUDA graph flags."),
    Feature("initial weights for each rank", on("data_parallel_random_init"), (_U, _U, _R),
            "They follow the rank, and not the parameter.", "Remove --data-parallel-random-init."),
    Feature("data split by rank",
            one_of("dataloader_type", "external", "cyclic", "batch") | on("sequence_packing_scheduler"),
            (_U, _U, _R), "Which samples share a microbatch depends on the data-parallel size.",
            "Pass --dataloader-type single, without a packing scheduler."),
    Feature("attention masks and positions that follow documents", _DOCUMENT_MASKS | on("reset_position_ids"),
            (_C, _C, _C)),
    Feature("attention masks that follow documents, on more than two stages",
            _DOCUMENT_MASKS & (where(lambda size: size > 2, "pipeline_model_parallel_size")
                               | on("virtual_pipeline_model_parallel_size")), (_U, _U, _R),
            "Megatron-LM gives the mask to the first and last pipeline stages alone.",
            "Use at most two stages, or --dataloader-inter-document-masking in place of --reset-attention-mask."),
    Feature("checkpoints tied to a layout", other_than("ckpt_format", "torch_dist") & on("save"), (_C, _C, _R),
            "Their files follow the pipeline stages and the optimizer's shards.",
            "Pass --ckpt-format torch_dist, with --auto-detect-ckpt-format to load another."),
    Feature("node-local checkpoints", one_of("non_persistent_ckpt_type", "local"), (_U, _U, _R),
            "Each rank can load only its own.", "Pass --non-persistent-ckpt-type global."),
)
# fmt: on
