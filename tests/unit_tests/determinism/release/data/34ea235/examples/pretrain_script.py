"""A pretrain script on `megatron.training` (megatron-core 0.21). It knows nothing of megatron_det.

megatron-det verify --nproc 3 examples/pretrain_script.py --deterministic-collectives
"""

import sys
from functools import partial

from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig, MockGPTDataset
from megatron.core.enums import ModelType
from megatron.training import get_args, get_tokenizer, pretrain
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import set_run_config
from megatron.training.losses import language_model_loss

# A small model that needs neither Transformer Engine nor Apex. Flags on the command line come later, and win.
DEFAULTS = """
    --num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16
    --micro-batch-size 2 --global-batch-size 12 --train-iters 10 --lr 1e-3 --lr-decay-style constant
    --mock-data --tokenizer-type NullTokenizer --vocab-size 255 --num-workers 0
    --eval-iters 0 --eval-interval 1000 --log-interval 1 --log-params-norm --log-num-zeros-in-grad
    --transformer-impl local --no-persist-layer-norm --no-gradient-accumulation-fusion
    --no-masked-softmax-fusion
"""


def datasets(sizes, vp_stage=None):
    args = get_args()
    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        tokenizer=get_tokenizer(),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    return BlendedMegatronDatasetBuilder(MockGPTDataset, [sizes[0], 0, 0], lambda: True, config).build()


datasets.is_distributed = True  # every rank reads its own batches


def forward_step(batches, model):
    batch = {name: tensor.cuda() for name, tensor in next(batches).items()}
    losses = model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
    return losses, partial(language_model_loss, batch["loss_mask"])


if __name__ == "__main__":
    sys.argv[1:1] = DEFAULTS.split()
    args = parse_and_validate_args()
    config = pretrain_cfg_container_from_args(args, gpt_config_from_args(args))
    set_run_config(config)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)
