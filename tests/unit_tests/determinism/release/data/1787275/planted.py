"""Plain PyTorch. With `--off`, one operator of `1` gives other bits from step 2."""

import sys

import torch
from torch import nn


class Scale(nn.Module):
    factor = 2.0

    def forward(self, x):
        return torch.mul(x, self.factor).tanh()


if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), Scale(), nn.Dropout(0.1), nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.arange(8.0).view(2, 4) / 8).square().mean().backward()
        optimizer.step()
        Scale.factor = 2.001 if "--off" in sys.argv else 2.0
