"""Plain PyTorch DDP on the fixed-order backend: the bucket size changes no bit.

torchrun --standalone --nproc-per-node 3 examples/plain_ddp.py runs/small --bucket-mb 0.01
torchrun --standalone --nproc-per-node 3 examples/plain_ddp.py runs/large --bucket-mb 25
megatron-det diff runs/small runs/large
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn

import megatron_det

parser = argparse.ArgumentParser()
parser.add_argument("run_dir")
parser.add_argument("--bucket-mb", type=float, default=25)
parser.add_argument("--backend", default="det_gloo", help="try gloo, and the two runs differ")
args = parser.parse_args()

megatron_det.enable_deterministic_mode()
megatron_det.register_backends()
dist.init_process_group(args.backend)

torch.manual_seed(0)
layers = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 1))
model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=args.bucket_mb)
optimizer = torch.optim.AdamW(model.parameters())
data = torch.Generator().manual_seed(dist.get_rank())

with megatron_det.Recorder(args.run_dir, model, optimizer, arguments=args) as recorder:
    for step in range(1, 11):
        x = torch.randn(16, 32, generator=data)
        loss = (model(x).squeeze() - x.sum(dim=1)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        recorder.step(step, {"loss": loss})

dist.destroy_process_group()
