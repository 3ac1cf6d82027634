"""Plain PyTorch with DDP or FSDP2. It knows nothing of megatron_det.

megatron-det verify --nproc 3 examples/unmodified.py --deterministic-collectives
megatron-det verify --nproc 3 examples/unmodified.py --deterministic-collectives --unseeded-dropout
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard


class UnseededDropout(nn.Module):
    def forward(self, x):
        generator = torch.Generator()
        generator.seed()
        return x * (torch.rand(x.shape, generator=generator) > 0.1) / 0.9


parser = argparse.ArgumentParser()
parser.add_argument("--bucket-mb", type=float, default=25)
parser.add_argument("--fsdp", action="store_true")
parser.add_argument("--unseeded-dropout", action="store_true", help="plant a fault")
args = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
dropout = UnseededDropout() if args.unseeded_dropout else nn.Dropout(0.1)
model = nn.Sequential(
    nn.Linear(32, 128), nn.GELU(), dropout, nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 1)
)
if args.fsdp:
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
else:
    model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=args.bucket_mb)
optimizer = torch.optim.AdamW(model.parameters())
data = torch.Generator().manual_seed(dist.get_rank())

for _ in range(5):
    x = torch.randn(16, 32, generator=data)
    loss = (model(x).squeeze() - x.sum(dim=1)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

dist.destroy_process_group()
