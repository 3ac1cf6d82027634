"""What Megatron's fields mean for a resume."""

import re
from collections.abc import Set

from megatron_det.rules import fields
from megatron_det.rules.conditions import on, other_than
from megatron_det.rules.features import DELAYED_SCALING

# They make the first weights, or say how to load. The launch that starts a job often differs in them.
ONLY_AT_THE_START = frozenset(
    """
    dsa_reset_indexer_on_load embedding_init_method embedding_init_method_std finetune init_method init_method_std
    init_method_xavier_uniform init_model_with_meta_device initial_loss_scale load_main_params_from_ckpt load_optim
    load_rng moe_use_upcycling no_load_optim no_load_rng output_layer_init_method override_ckpt_iteration
    override_opt_param_scheduler perform_initialization pretrained_checkpoint use_checkpoint_args
    use_checkpoint_opt_param_scheduler use_cpu_initialization use_mp_args_from_checkpoint_args
    use_tokenizer_model_from_checkpoint_args
    """.split()  # noqa: SIM905
)
SCHEDULE_LENGTHS = (
    "lr_decay_iters",
    "lr_decay_samples",
    "lr_warmup_iters",
    "lr_warmup_samples",
    "lr_warmup_fraction",
)
NAMES_A_FILE = re.compile(r".*_(path|file)|tokenizer_(model|metadata)")
RANK_PLACEMENT = fields.SHARDING | {"world_size", "pipeline_model_parallel_size", "use_tp_pp_dp_mapping"}
"""While these stay, each rank has the part of the job that it had."""

# Changes that leave the parameters' names, shapes and types alone.
_SAME_STATE = re.compile(
    r"(min_)?lr(_.*)?|adam_.*|.*weight_decay.*|wd_incr_steps|clip_grad|seed|train_.*|.*data_path|split|.*_dropout"
    r"|(micro|global)_batch_size|guarantee|gradient_grid|reference_layout|(world|data_parallel)_size"
    r"|use_distributed_optimizer"
)
# Loading converts or rebuilds this state, or its digest can follow the number of ranks.
_CONVERTED = other_than("optimizer", "adam") | on(
    "use_precision_aware_optimizer",
    "optimizer_cpu_offload",
    "fp8_param_gather",
    "fp4_param_gather",
    "use_torch_fsdp2",
)

LATE_EXTRA_STATE = DELAYED_SCALING | on(
    "fp8_dot_product_attention", "fp8_multi_head_attention", "te_precision_config_file"
)
"""Transformer Engine's attention then makes its scales at the first forward pass, so a load may leave it none."""


def must_load_exactly(args: object, changed: Set[str]) -> bool:
    """Whether nothing but damage explains another digest, given the settings that have `changed`."""
    return all(map(_SAME_STATE.fullmatch, changed - fields.BUCKETS)) and not _CONVERTED.find([args])
