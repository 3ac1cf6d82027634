"""`det_nccl` as the default group, on real NCCL. Ranks share a GPU where there are too few."""

import datetime
import logging
import random
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import megatron_det
from megatron_det.collectives import is_fixed_order
from megatron_det.compat import stack
from megatron_det.compat.torch import c10d
from megatron_det.testing import run_on_ranks

from .reference import OVER_NCCL, by_scenario, error_of, expected_sum, operands, raw, run_each, tune

pytestmark = pytest.mark.gpu

NATIVE, RANKS = "nccl", 3
ROWS = operands(RANKS, 3000)
SUM = raw(expected_sum(ROWS))


def mine():
    return ROWS[dist.get_rank()].to(stack.device(), copy=True)


def summed(group=None):
    dist.all_reduce(x := mine(), group=group)
    return raw(x)


def on_a_native_group():
    native = dist.new_group(backend=NATIVE)
    megatron_det.all_reduce(x := mine(), group=native)
    return raw(x), summed(native)


def larger_than_the_scratch():
    x = mine().repeat(10_000)
    dist.all_reduce(x, async_op=True).wait()
    return {raw(row) for row in x.view(-1, 3000)[::1111]}


def on_a_mesh():
    group = init_device_mesh(stack.device().type, (1, RANKS)).get_group(1)
    return is_fixed_order(group), summed(group)


def mixed():
    choices, groups, pending = random.Random(0), [dist.group.WORLD, dist.new_group()], []
    rank = dist.get_rank()
    for step in range(100):
        group, kind, later = choices.choice(groups), choices.randrange(4), choices.random() < 0.5
        x, root = mine(), step % RANKS
        if kind == 0:
            dist.broadcast_object_list(got := [rank], root, group)
            pending.append(([], torch.tensor(got), raw(torch.tensor([root]))))
        elif kind == 1:
            ring = [(dist.isend, mine(), (rank + 1) % RANKS), (dist.irecv, x, (rank - 1) % RANKS)]
            works = dist.batch_isend_irecv([dist.P2POp(*op, group) for op in ring])
            pending.append((works, x, raw(ROWS[rank - 1])))
        elif kind == 2:
            work = c10d.public("reduce_scatter")(share := x.new_empty(1000), x, group=group, async_op=later)
            pending.append(([work], share, SUM[rank * 4000 :][:4000]))
        else:
            pending.append(([dist.all_reduce(x, group=group, async_op=later)], x, SUM))
    return sum(not all(work.wait() for work in works if work) or raw(x) != want for works, x, want in pending)


def mismatched():
    group = dist.new_group()
    tune(group, check=True)
    return error_of(dist.all_reduce, mine()[: 4 + dist.get_rank()], group=group), summed(group)


def late():
    """Rank 2 stays away until another rank's monitor has reported it."""
    group, store, messages, handler = (
        dist.new_group(),
        dist.distributed_c10d._get_default_store(),
        [],
        logging.Handler(),
    )
    handler.emit = lambda record: (messages.append(record.getMessage()), store.add("reported", 1))
    logging.getLogger("megatron_det").addHandler(handler)
    summed(group)
    group.set_timeout(datetime.timedelta(seconds=2))
    while dist.get_rank() == 2 and store.add("reported", 0) < 2:
        time.sleep(0.05)
    summed(group)
    return messages, dist.get_rank() < 2 and error_of(summed, group)


def initialised_again_with_a_device():
    """With a `device_id`, torch connects at once, and makes each native group by a split."""
    rank, store, sums = dist.get_rank(), dist.distributed_c10d._get_default_store(), []
    for backend in (f"det_{NATIVE}", NATIVE):
        dist.destroy_process_group()
        again = dist.PrefixStore(backend, store)
        dist.init_process_group(backend, store=again, rank=rank, world_size=RANKS, device_id=stack.device())
        pair, everyone = (
            dist.new_group([1, 2], backend=f"det_{NATIVE}"),
            dist.new_group(backend=f"det_{NATIVE}"),
        )
        sums.append((rank and summed(pair), summed(everyone)))
    return sums


def launch(function, *args):
    return run_on_ranks(function, RANKS, *args, backend=f"det_{NATIVE}", env=OVER_NCCL)


@pytest.fixture(scope="module")
def results():
    return by_scenario(
        launch(run_each, [on_a_native_group, larger_than_the_scratch, on_a_mesh, mixed, mismatched])
    )


def test_our_function_orders_a_sum_on_a_native_group_and_nccl_does_not(results):
    assert all(ours == SUM != native for ours, native in results["on_a_native_group"])


def test_a_message_in_several_chunks_has_the_same_bits(results):
    assert results["larger_than_the_scratch"] == [{SUM}] * RANKS


def test_a_device_mesh_inherits_the_backend(results):
    assert results["on_a_mesh"] == [(True, SUM)] * RANKS


def test_mixed_operations_on_two_groups_are_right(results):
    assert results["mixed"] == [0] * RANKS


def test_a_checked_mismatch_raises_on_every_rank_and_leaves_the_group_usable(results):
    for error, total in results["mismatched"]:
        assert "Mismatch" in error and "rank 2: all_reduce(float32[6], SUM)" in error and total == SUM


def test_a_late_rank_is_logged_and_fails_the_next_call():
    for (message,), error in launch(late)[:2]:
        assert "Not arrived: rank 2 " in message and error == f"CollectiveError: {message}"


def test_groups_work_after_a_new_start_with_a_device_id():
    results = launch(initialised_again_with_a_device)
    pair = raw(expected_sum(ROWS[1:]))
    assert results == [[(rank and pair, SUM)] * 2 for rank in range(RANKS)]
