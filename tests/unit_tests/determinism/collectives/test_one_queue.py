"""Under CUDA_DEVICE_MAX_CONNECTIONS=1, an asynchronous reduce-scatter adds nothing until its result is asked for."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_det.collectives import Observer, observe
from megatron_det.compat import stack
from megatron_det.compat.torch.c10d import public
from megatron_det.testing import run_on_ranks

from . import strict
from .reference import expected_sum, operands, raw
from .table import run_table

RANKS = 3
ASKING = {
    "wait": lambda work, group: work.wait(),
    "is_completed": lambda work, group: work.is_completed(),
    "get_future": lambda work, group: work.get_future().wait(),
    "the next collective": lambda work, group: dist.barrier(group),
    "destroying the group": lambda work, group: dist.destroy_process_group(group),
}


def _written(group, ask=ASKING["wait"], stride=1):
    """Whether the output has the sum after the call, after `ask`, and after a wait that follows a change to it."""
    rows, rank = operands(RANKS, RANKS * 40), dist.get_rank()
    expected = raw(expected_sum(rows).view(RANKS, -1)[rank])
    out = torch.zeros(40 * stride, device=stack.device())[::stride]

    def has_sum():
        if stack.gpu_in_use():
            torch.cuda.synchronize()
        return raw(out) == expected

    work = public("reduce_scatter")(out, rows[rank].to(out.device), group=group, async_op=True)
    found = [has_sum()]
    ask(work, group)
    found.append(has_sum())
    out.zero_()
    work.wait()
    return [*found, has_sum()]


def _cases():
    group = dist.new_group(backend=strict.register())
    found = {"table": {row: failed for row, failed in run_table(group, stack.device()).items() if failed}}
    found["strided"] = _written(group, stride=2)
    with observe(Observer()):
        found["observed"] = _written(group)
    with mock.patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS="8"):
        found["several queues"] = _written(dist.new_group(backend=strict.register()))
    return found | {name: _written(group, ask) for name, ask in ASKING.items()}


@pytest.fixture(scope="module")
def ranks():
    return run_on_ranks(_cases, RANKS, env={"CUDA_DEVICE_MAX_CONNECTIONS": "1"})


@pytest.mark.parametrize("name", ASKING)
def test_the_sum_is_launched_once_and_only_when_it_is_needed(ranks, name):
    assert [each[name] for each in ranks] == [[False, True, False]] * RANKS


@pytest.mark.parametrize("name", ["strided", "observed", "several queues"])
def test_otherwise_it_is_launched_at_once(ranks, name):
    assert [each[name] for each in ranks] == [[True, True, False]] * RANKS


def test_the_conformance_table_holds(ranks):
    assert [each["table"] for each in ranks] == [{}] * RANKS
