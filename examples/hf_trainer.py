"""Hugging Face's Trainer on a tiny random model. It knows nothing of megatron_det, and downloads nothing.

megatron-det verify --nproc 3 examples/hf_trainer.py --deterministic-collectives
"""

import argparse
import tempfile

import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--bucket-mb", type=int, default=25)
parser.add_argument("--unseeded-dropout", action="store_true", help="plant a fault")
args = parser.parse_args()

transformers.set_seed(0)
config = transformers.GPT2Config(
    vocab_size=64, n_positions=8, n_embd=128, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
)
model = transformers.GPT2LMHeadModel(config)
if args.unseeded_dropout:
    generator = torch.Generator()
    generator.seed()
    model.transformer.h[1].mlp.dropout.forward = lambda x: (
        x * (torch.rand(x.shape, generator=generator) > 0.1)
    )
samples = [{"input_ids": row, "labels": row} for row in torch.randint(64, (48, 8))]

with tempfile.TemporaryDirectory() as folder:
    settings = transformers.TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=not torch.cuda.is_available(),
        ddp_backend="gloo",
        ddp_bucket_cap_mb=args.bucket_mb,
        ddp_find_unused_parameters=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    transformers.Trainer(model, settings, train_dataset=samples).train()
