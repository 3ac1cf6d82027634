"""Kernels that go wrong on demand, and a module that calls each."""

import contextlib
import itertools
from pathlib import Path

import torch
from torch import nn

_wrong = {}


def _error(name):
    """0 for a sound kernel. A faulty one is off by another amount each time."""
    return next(_wrong[name]) / 64 if name in _wrong else 0.0


@contextlib.contextmanager
def faulty(name):
    """`index_add` is torch's own operator, with its CPU kernel replaced. It is also the backward of index_select."""

    def index_add(self, dim, index, source, *, alpha=1):
        result = self.clone().index_add_(dim, index, source, alpha=alpha)
        result.view(-1)[0] += _error(name)
        return result

    def tanh_backward(gradient, output):
        result = torch.ops.aten.tanh_backward.grad_input(
            gradient, output, grad_input=torch.empty_like(output)
        )
        result[(0,) * result.dim()] += _error(name)
        return result

    _wrong[name] = itertools.count(1)
    try:
        with torch.library._scoped_library("aten", "IMPL") as library:
            if kernel := {"index_add": index_add, "tanh_backward": tanh_backward}.get(name):
                library.impl(name, kernel, "CPU")
            yield
    finally:
        _wrong.clear()


@torch.library.custom_op("planted::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2 + _error("custom")


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x)  # line: raw-forward
        out.numpy()[...] = x.detach().numpy() * 2 + _error("raw-forward")
        return out

    @staticmethod
    def backward(ctx, gradient):
        doubled = double(gradient)  # line: custom
        out = torch.empty_like(doubled)  # line: raw-backward
        out.numpy()[...] = doubled.numpy() + _error("raw-backward")
        return out


def activation(x):
    x = torch.tanh(x)  # line: tanh_backward
    x = x.index_add(0, torch.tensor([0, 0]), x[:2])  # line: index_add
    return Double.apply(x) + 1


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(8, 8), nn.Dropout(0.25)

    def forward(self, x):
        return activation(self.dropout(self.linear(x)))


OPERATORS = {
    "index_add": ("forward", "aten.index_add"),
    "tanh_backward": ("backward", "aten.tanh_backward"),
    "custom": ("backward", "planted.double"),
    "raw-forward": ("forward", f"{__name__}.Double.forward"),
    "raw-backward": ("backward", f"{__name__}.Double.backward"),
}


def line_of(name):
    lines = Path(__file__).read_text().splitlines()
    return f"{__file__}:{next(n for n, line in enumerate(lines, 1) if line.endswith(f'# line: {name}'))}"


def train(run_dir, fault=None, module=Mixer, **options):
    """The fault is there in step 2, and the module's name is "1"."""
    from megatron_det import Recorder

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), module(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with Recorder(run_dir, model, optimizer, resumed_from=0, **options) as recorder:
        for step in (1, 2, 3):
            with faulty(fault if step == 2 else None):
                for rows in torch.randn(2, 6, 4):
                    (loss := model(rows).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            recorder.step(step, {"lm loss": loss})
    return run_dir
