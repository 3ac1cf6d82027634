"""A tiny GPT under Megatron-Bridge 0.6.2, which needs megatron-core 0.19.

megatron-det verify --nproc 3 examples/bridge.py --deterministic-collectives
"""

from megatron.bridge.models.gpt_provider import GPTModelProvider
from megatron.bridge.training import config as bridge
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain

import megatron_det

config = bridge.ConfigContainer(
    model=GPTModelProvider(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        seq_length=16,
        vocab_size=256,
        cross_entropy_loss_fusion=False,
    ),
    train=bridge.TrainingConfig(train_iters=4, micro_batch_size=2, global_batch_size=6),
    validation=bridge.ValidationConfig(eval_interval=2, eval_iters=1),
    optimizer=bridge.OptimizerConfig(lr=1e-3, min_lr=1e-3),
    scheduler=bridge.SchedulerConfig(
        lr_decay_style="constant", start_weight_decay=0.01, end_weight_decay=0.01
    ),
    dataset=bridge.MockGPTDatasetConfig(
        seq_length=16,
        random_seed=1234,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        dataloader_type="single",
        num_workers=0,
        persistent_workers=False,
    ),
    tokenizer=bridge.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=255),
    logger=bridge.LoggerConfig(log_interval=1),
    checkpoint=bridge.CheckpointConfig(),
)
if __name__ == "__main__":  # saving a checkpoint starts a process, which imports this file again
    pretrain(config, forward_step, callbacks=[megatron_det.BridgeCallback()])
