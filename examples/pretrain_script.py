"""A pretrain script on `megatron.training` (megatron-core 0.21). It knows nothing of megatron_det.

megatron-det verify --nproc 3 examples/pretrain_script.py --deterministic-collectives
"""

import sys
from functools import partial

from megatron.core import parallel_state
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig, MockGPTDataset
from megatron.core.enums import ModelType
from megatron.core.utils import get_batch_on_this_cp_rank
from megatron.training import get_args, get_tokenizer, pretrain
from megatron.training.argument_utils import (
    gpt_config_from_args,
    hybrid_config_from_args,
    pretrain_cfg_container_from_args,
)
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import set_run_config
from megatron.training.losses import language_model_loss

# A small model. Flags on the command line come later, and win.
DEFAULTS = """
    --num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16
    --micro-batch-size 2 --global-batch-size 12 --train-iters 10 --lr 1e-3 --lr-decay-style constant
    --mock-data --tokenizer-type NullTokenizer --vocab-size 255 --num-workers 0
    --eval-iters 0 --eval-interval 1000 --log-interval 1 --log-params-norm --log-num-zeros-in-grad
"""
# Unless the command line asks for transformer_engine, it needs neither Transformer Engine nor Apex.
PLAIN_LAYERS = """
    --transformer-impl local --no-persist-layer-norm --no-gradient-accumulation-fusion --no-masked-softmax-fusion
"""


def datasets(sizes, vp_stage=None):
    args = get_args()
    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        tokenizer=get_tokenizer(),
        reset_position_ids=args.reset_position_ids,
        reset_attention_mask=args.reset_attention_mask,
        eod_mask_loss=False,
        create_attention_mask=args.reset_attention_mask,
    )
    return BlendedMegatronDatasetBuilder(MockGPTDataset, sizes, lambda: True, config).build()


datasets.is_distributed = True  # every rank reads its own batches


def forward_step(batches, model, return_schedule_plan=False):
    batch = {name: tensor.cuda() for name, tensor in next(batches).items()}
    batch = get_batch_on_this_cp_rank(batch, False, parallel_state.get_context_parallel_group())
    forward = model.build_schedule_plan if return_schedule_plan else model  # to overlap expert communication
    losses = forward(
        batch["tokens"],
        batch["position_ids"],
        batch.get("attention_mask"),
        labels=batch["labels"],
        loss_mask=batch["loss_mask"],
    )
    return losses, partial(language_model_loss, batch["loss_mask"])


if __name__ == "__main__":
    has_engine = any(word.endswith("transformer_engine") for word in sys.argv)
    sys.argv[1:1] = (DEFAULTS if has_engine else DEFAULTS + PLAIN_LAYERS).split()
    args = parse_and_validate_args()
    model = hybrid_config_from_args(args) if args.hybrid_layer_pattern else gpt_config_from_args(args)
    config = pretrain_cfg_container_from_args(args, model)
    set_run_config(config)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)
