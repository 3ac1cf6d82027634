"""Large sums inside one node go through shared memory where they can, and have the same bits where they cannot."""

import datetime
import functools
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_det import register_backends
from megatron_det.collectives import shared_memory
from megatron_det.collectives.settings import SCRATCH_VARIABLE
from megatron_det.compat.torch.c10d import public
from megatron_det.testing import run_on_ranks

from .reference import error_of, expected_sum, operands, raw

RANKS, SHARE = 3, 360_001
HINDRANCES = {
    "another node": lambda: mock.patch.dict(os.environ, NCCL_HOSTID="elsewhere"),
    "another container": lambda: mock.patch("os.getpid", os.getppid),
    "another user": lambda: mock.patch("os.readlink", side_effect=PermissionError),
    "no memory": lambda: mock.patch("os.posix_fallocate", side_effect=OSError),
}


@functools.cache
def _operands_and_sum(dtype):
    rows = operands(RANKS, RANKS * SHARE + 2, dtype)
    expected = expected_sum(rows)
    assert raw(expected) != raw(expected_sum(rows.flip(0)))
    return rows, expected


def _sums(dtypes=(torch.float32,)):
    """On a new group: whether sums of several chunks are right, and the bytes that it keeps, and keeps afterwards."""
    group, rank, right = dist.new_group(backend="det_gloo"), dist.get_rank(), []
    for rows, expected in map(_operands_and_sum, dtypes):
        whole = rows[rank].clone()
        share = whole.new_empty(SHARE)
        public("reduce_scatter")(share, whole[:-2], group=group)
        dist.all_reduce(whole, group=group)
        right += [raw(whole) == raw(expected), raw(share) == raw(expected[:-2].view(RANKS, -1)[rank])]
    held = shared_memory.held_bytes()
    dist.barrier(group)
    dist.destroy_process_group(group)
    return all(right), held, shared_memory.held_bytes()


def _with_a_slow_reader():
    """The others go on to their next chunk and their next sum while rank 1 has yet to read the last."""
    meet = shared_memory.SharedMemory._meet

    def meet_and_rest(self):
        meet(self)
        time.sleep(0.003 * (dist.get_rank() == 1))

    with mock.patch.object(shared_memory.SharedMemory, "_meet", meet_and_rest):
        return _sums((torch.float32, torch.bfloat16))


def _with_a_missing_rank():
    group, data = dist.new_group(backend="det_gloo"), torch.ones(RANKS * SHARE)
    dist.all_reduce(data, group=group)
    group.set_timeout(datetime.timedelta(seconds=1))
    error = error_of(dist.all_reduce, data, group=group) if dist.get_rank() < 2 else None
    dist.barrier()
    return error


def _cases():
    register_backends()
    found = {"shared": _with_a_slow_reader()}
    for name, hindrance in HINDRANCES.items():
        with hindrance() if dist.get_rank() == 1 else mock.patch.dict(os.environ):
            found[name] = _sums()
    return found | {"missing": _with_a_missing_rank()}


@pytest.fixture(scope="module")
def ranks():
    return run_on_ranks(_cases, RANKS, backend="gloo", env={SCRATCH_VARIABLE: "1"})


def test_a_slow_rank_gets_the_specified_bits_from_a_segment_that_ends_with_its_group(ranks):
    assert [each["shared"] for each in ranks] == [(True, 1 << 19, 0)] * RANKS


@pytest.mark.parametrize("name", HINDRANCES)
def test_if_one_rank_cannot_share_then_all_use_sockets(ranks, name):
    assert [each[name] for each in ranks] == [(True, 0, 0)] * RANKS


def test_a_rank_that_stays_away_is_named(ranks):
    assert all("Not arrived: rank 2" in str(each["missing"]) for each in ranks[:2])
