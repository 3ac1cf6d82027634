"""Plain PyTorch on one rank or under DDP. The tests commit it beside a `layers.py` of their own."""

import argparse
import os
import signal

import layers
import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--weight-decay", type=float, default=0.1)
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--log")
for flag in ("interleaved", "unseeded", "bf16", "fsdp", "interrupt"):
    parser.add_argument(f"--{flag}", action="store_true")
args = parser.parse_args()
if args.log:
    with open(args.log, "w") as file:
        file.write("new")
if args.interrupt and getattr(layers, "INTERRUPTS", False):
    os.kill(int(os.environ["COMPARE_PID"]), getattr(signal, os.environ["SIGNAL"]))

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(16, args.width),
    nn.ReLU(inplace=True),
    layers.Block(args.width),
    nn.Dropout(args.dropout),
    nn.Linear(args.width, 4),
)
if args.fsdp:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.init_device_mesh("cpu", (ranks,)))
elif ranks > 1:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), weight_decay=args.weight_decay)
data = torch.Generator().manual_seed(int.from_bytes(os.urandom(4)) if args.unseeded else 0)

for _ in range(1000):
    batch = torch.randn(24, 16, generator=data)
    x = batch[rank::ranks] if args.interleaved else batch.chunk(ranks)[rank]
    with torch.autocast("cpu", enabled=args.bf16):
        loss = (model(x) - x[:, :4]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
