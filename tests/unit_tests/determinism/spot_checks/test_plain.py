"""Checks in a plain DDP program."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import megatron_det
from megatron_det.determinism import check
from megatron_det.testing import RankError, run_on_ranks

pytestmark = pytest.mark.only_in("te")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.1))
        self.heads = nn.ModuleDict({name: nn.Linear(8, 1) for name in "ab"})

    def forward(self, x, head, note=None):
        return self.heads[head](self.trunk(x))


def _train(interval, options, heads, note=None):
    """Returns the bytes of the model's state. At each step, `heads` names each rank's."""
    sys.argv = ["train.py", "--deterministic-mode", "--spot-check", str(interval)]
    megatron_det.attach()
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Model(), **options)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    torch.manual_seed(1 + dist.get_rank())
    for each in heads:
        model(torch.randn(4, 8), each[dist.get_rank()], note).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [each.numpy().tobytes() for each in model.state_dict().values()]


def train(*args):
    return run_on_ranks(_train, 2, *args, backend=None, env=check().defaults)


@pytest.mark.parametrize(
    ("interval", "options", "heads"),
    [
        (1, {"find_unused_parameters": True}, ["aa", "bb", "ab", "aa"]),
        (2, {"static_graph": True, "gradient_as_bucket_view": True}, ["aa"] * 5),
    ],
)
def test_checks_leave_no_trace_in_ddp_or_its_buffers(interval, options, heads):
    assert train(interval, options, heads) == train(0, options, heads)


@pytest.mark.parametrize(
    ("options", "note", "message"),
    [({}, {1}, "cannot copy the model's set"), ({"static_graph": True}, None, "static_graph")],
)
def test_what_would_raise_a_false_alarm_or_leave_a_trace_is_refused(options, note, message):
    with pytest.raises(RankError, match=message):
        train(1, options, ["aa"], note)
