"""Settings that are accepted with a warning, because the libraries' source shows a way for them to fail."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from megatron_det.compat import probes
from megatron_det.guarantee import Guarantee
from megatron_det.rules.conditions import (
    Condition,
    above_one,
    machine_has,
    off,
    on,
    one_of,
    other_than,
    where,
)
from megatron_det.rules.features import DELAYED_SCALING, MOE
from megatron_det.rules.report import Finding, Verdict


@dataclass(frozen=True)
class Trap:
    """It applies from the guarantee `since` up, unless the variable `unless` is 1."""

    name: str
    when: Condition
    reason: str
    fix: str
    since: Guarantee = Guarantee.MODE
    only_on_gpu: bool = False
    unless: str = ""


def check_traps(
    configs: Sequence[object], guarantee: Guarantee, env: Mapping[str, str], *, gpu: bool
) -> list[Finding]:
    return [
        Finding(match.name, str(match.value), match.source, Verdict.WARNING, f"{trap.reason} {trap.fix}")
        for trap in TRAPS
        if guarantee >= trap.since and (gpu or not trap.only_on_gpu) and env.get(trap.unless) != "1"
        if (match := trap.when.find(configs))
    ]


_CHECKPOINTS = on("save", "load")
_UNSHARDED_GRADIENTS = one_of("data_parallel_sharding_strategy", "no_shard", "optim") | (
    where(lambda size: size == 1, "data_parallel_size") & ~above_one("context_parallel_size")
)

# fmt: off
TRAPS = (
    Trap("loading delayed-scaling state",
         DELAYED_SCALING & _CHECKPOINTS & machine_has(lambda: probes.engine_refuses_pickles()),
         "Transformer Engine saves delayed scaling's state as a pickle, and from 2.17.1 refuses to load it, "
         "because a pickle can run any code.",
         "To resume from a checkpoint that you trust, set NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE=1.",
         unless="NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"),
    Trap("FP8 scales for each replica", on("tp_only_amax_red") & DELAYED_SCALING,
         "Each data-parallel replica then has its own scales, and a checkpoint holds only the first one's.",
         "Turn it off for an exact resume."),
    Trap("quantised parameters",
         on("fp8_param_gather", "fp8_param", "fp4_param_gather", "fp4_param")
         & ~machine_has(lambda: probes.megatron_requantises_on_load()),
         "Before 0.21, Megatron quantises the saved weights a second time when it loads them, so a resume can "
         "get other scales.", "Upgrade megatron-core, or remove --fp8-param-gather."),
    Trap("Adam moments in FP8",
         where(lambda dtype: str(dtype) in ("fp8", "torch.uint8"), "exp_avg_dtype", "exp_avg_sq_dtype"),
         "A checkpoint holds the moments without their scales, and the scale that a resume computes can "
         "differ in its last bit.", "Keep the moments in bf16 or fp32 for an exact resume."),
    Trap("an empty parameter group in FusedAdam",
         above_one("pipeline_model_parallel_size") & (off("use_distributed_optimizer") | MOE) & _CHECKPOINTS
         & ~other_than("optimizer", "adam") & machine_has(lambda: probes.engine_is_older_than(2, 19)),
         "Up to Transformer Engine 2.18, FusedAdam counts no steps for a parameter group that is empty on a "
         "rank. If the first pipeline stage has such a group, a resume can lose its bias correction.",
         "Upgrade Transformer Engine."),
    Trap("fused accumulation in Megatron-FSDP",
         on("gradient_accumulation_fusion") & on("use_megatron_fsdp") & _UNSHARDED_GRADIENTS,
         "Where Megatron-FSDP does not shard the gradients, Megatron's own linear layers, such as the output layer, "
         "keep only the last microbatch's gradient. The run repeats, and is wrong.",
         "Pass --no-gradient-accumulation-fusion."),
    Trap("the GPU sniff test", on("gpu_sniff_test_interval"),
         "It draws from the generator that dropout uses, and runs once more at each resume.",
         "Remove --gpu-sniff-test-interval if the model draws random numbers."),
    Trap("rollouts that overlap training", on("rl_partial_rollouts") & on("perform_rl_step"),
         "Timing decides which weights generate a token.", "Remove --rl-partial-rollouts."),
    Trap("ignored distillation errors", on("logits_load_ignore_errors"),
         "A failed read changes the loss, and the run goes on.", "Remove --logits-load-ignore-errors."),
    Trap("checkpoints tied to a layout",
         (other_than("ckpt_format", "torch_dist")
          | (off("dist_ckpt_optim_fully_reshardable") & on("use_distributed_optimizer"))) & on("save"),
         "Its checkpoints cannot be resumed under another pipeline size or optimizer sharding.",
         "To keep that free, pass --ckpt-format torch_dist --dist-ckpt-optim-fully-reshardable.",
         since=Guarantee.LAYOUT),
    Trap("unaligned weight gradients", on("gradient_accumulation_fusion") & off("use_distributed_optimizer"),
         "cuBLASLt picks a kernel by the alignment of main_grad, which follows the layout unless the distributed "
         "optimizer pads it.", "Pass --use-distributed-optimizer.", since=Guarantee.LAYOUT, only_on_gpu=True),
    Trap("compiled functions in experts", MOE & ~on("disable_jit_fuser"),
         "Inductor sizes a kernel's blocks by the first token count that a rank sees, which follows the layout.",
         "Set TORCH_COMPILE_DISABLE=1.", since=Guarantee.LAYOUT, only_on_gpu=True, unless="TORCH_COMPILE_DISABLE"),
)
# fmt: on
