"""A small PyTorch model with in-place modules, a shared input and a module that is called twice."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from megatron_det import Recorder


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(8, 8), nn.Linear(8, 8)
        self.relu, self.dropout = nn.ReLU(inplace=True), nn.Dropout(0.25)

    def forward(self, x):
        return x + self.dropout(self.relu(self.left(x)) * self.relu(self.right(x)))


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.stem, self.norm = nn.Linear(4, 8), nn.BatchNorm1d(8)
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(8, 1)
        self.reentrant, self.detour = reentrant, False

    def forward(self, x):
        x = self.norm(self.stem(x))
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return {"prediction": self.head(self.blocks[0].relu(x) if self.detour else x)}


def train(run_dir, plant=None, *, at=2, steps=range(1, 4), seed=0, device="cpu", reentrant=None, **options):
    """`plant(model, batch)` is called before step `at`. Each step has two microbatches."""
    torch.manual_seed(seed)
    model = Net(reentrant).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    with Recorder(run_dir, model, optimizer, **(options or {"trace": True})) as recorder:
        for step in steps:
            batch = torch.randn(2, 16, 5, generator=torch.Generator().manual_seed(step)).to(device)
            if plant and step == at:
                plant(model, batch)
            for rows in batch:
                loss = (model(rows[:, :4])["prediction"] - rows[:, 4:]).square().mean()
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            recorder.step(step, {"lm loss": loss})
    return model
