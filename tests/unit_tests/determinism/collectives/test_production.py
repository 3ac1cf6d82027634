"""Fixed-order sums inside CUDA graphs, with NCCL's user buffers, and in Megatron's fp32 reduce-scatter."""

import os
import threading

import pytest
import torch
import torch.distributed as dist

from megatron_det.collectives import captures
from megatron_det.collectives import operands as summing
from megatron_det.collectives.backends import register_backends, register_stream_backend
from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.compat.torch.c10d import public
from megatron_det.cpu import devices
from megatron_det.testing import run_on_ranks

from . import graphs, strict
from .reference import OVER_NCCL, expected_sum, operands, raw

RANKS, SIZE = 3, 120


class Captured(strict.StrictBackend):
    """Each transfer is one kernel. As in NCCL, a communicator's run in the order in which they were issued."""

    latest, pools = None, ()

    def _launch(self, run, outputs, inputs):
        launch = super()._launch
        self.latest = graphs.launch(lambda: launch(run, outputs, inputs).wait(), outputs, self.latest)
        return strict._HostWork(self._queue.submit(int))

    def register_mem_pool(self, pool, symm=False):
        self.pools += ((pool, symm),)

    def deregister_mem_pool(self, pool):
        self.pools = tuple(each for each in self.pools if each[0] is not pool)


def _on_streams():
    """`det_nccl`'s own code, which takes every tensor for one on a GPU."""
    graphs.install()
    graphs.CUDAGraph.is_strict = True
    patches = Patches()
    captures.install(patches)
    engine = "megatron_det.collectives.engines"
    patches.set(torch.Tensor, "is_cuda", property(lambda self: devices.called_from(engine)))

    @patches.around(summing.Sum, "add")
    def one_kernel(add, how, rows, out, *args, **kwargs):
        graphs.launch(lambda: add(how, rows, out, *args, **kwargs), [rows, out])

    register_backends()
    register_stream_backend("det_captured", ("cpu",), Captured)
    return dist.new_group(backend="det_captured")


def _replayed(knows_of_captures=True):
    group, rank, device = None if stack.gpu_in_use() else _on_streams(), dist.get_rank(), stack.device()
    whole, total = torch.zeros(2, RANKS * SIZE, device=device)
    part, gathered, earlier = whole.new_zeros(SIZE), torch.zeros_like(whole), whole.new_zeros(SIZE)

    def step():
        work = public("reduce_scatter")(part, whole, group=group, async_op=True)
        public("all_gather")(gathered, part, group=group)  # The group's order alone puts it after the sum.
        work.wait()
        dist.all_reduce(total.copy_(whole), group=group)

    step()
    public("reduce_scatter")(earlier, whole + 1, group=group, async_op=True)  # Its sum may be put off.
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), Patches() as patches:
        if not knows_of_captures:
            patches.set(captures, "current", None)
        entries = (group or dist.group.WORLD).communicator.log.entries
        monitor = threading.Thread(target=lambda: [entry.is_finished() for entry in entries])
        monitor.start()
        monitor.join()
        step()
    assert earlier.tolist() == [RANKS] * SIZE
    earlier.zero_()
    for seed in (1, 2):
        rows = operands(RANKS, RANKS * SIZE) * seed
        whole.copy_(rows[rank])
        graph.replay()
        assert raw(gathered) == raw(total) == raw(expected_sum(rows)) != raw(expected_sum(rows.flip(0)))
    assert not earlier.any()


@pytest.mark.parametrize(
    "env",
    [{}, {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "MEGATRON_DET_CHECK_COLLECTIVES": "1"}],
    ids=["plain", "host"],
)
def test_a_graph_replays_the_sums_in_order(env):
    run_on_ranks(_replayed, RANKS, env=env)


def test_a_capture_that_the_group_does_not_know_of_fails():
    with pytest.raises(Exception, match=r"edge of a capture|queried"):
        run_on_ranks(_replayed, RANKS, False)


@pytest.mark.gpu
def test_a_real_graph_replays_the_sums_in_order():
    run_on_ranks(_replayed, RANKS, backend="det_nccl", env=OVER_NCCL)


def _with_user_buffers():
    from megatron.core import nccl_allocator

    os.environ["NCCL_ALGO"] = "Ring"
    register_stream_backend("det_captured", ("cpu",), Captured)
    group, pool = dist.new_group(backend="det_captured"), object()
    transport = group.communicator.transport
    assert transport.sums_floats
    nccl_allocator.register_mem_pool(pool, group)
    assert transport.native.pools == ((pool, True),) and not transport.sums_floats
    group._get_backend(stack.device()).deregister_mem_pool(pool)
    assert not transport.native.pools


def test_user_buffers_reach_nccl_which_then_adds_no_float():
    run_on_ranks(_with_user_buffers, 2)


@pytest.mark.gpu
def test_a_sum_in_real_user_buffers():
    run_on_ranks(_in_a_pool, RANKS, backend="det_nccl", env=OVER_NCCL)


def _in_a_pool():
    from megatron.core import nccl_allocator

    nccl_allocator.init()
    rows = operands(RANKS, 1 << 20)
    dist.all_reduce(torch.zeros(1, device="cuda"))
    with nccl_allocator.nccl_mem(nccl_allocator.create_nccl_mem_pool()):
        mine = rows[dist.get_rank()].cuda()
    dist.all_reduce(mine)
    assert raw(mine) == raw(expected_sum(rows))


def _accumulated_in_fp32():
    from megatron.core.distributed import param_and_grad_buffer

    register_backends()
    rank, size, found = dist.get_rank(), dist.get_world_size(), []
    rows = operands(size, size * SIZE)
    for backend in ("det_gloo", "gloo"):
        group, out = dist.new_group(backend=backend), torch.empty(SIZE)
        scatter = param_and_grad_buffer.reduce_scatter_with_fp32_accumulation
        scatter(out, rows[rank].clone(), op=dist.ReduceOp.SUM, group=group, async_op=True).wait()
        found.append(raw(out) == raw(expected_sum(rows).view(size, -1)[rank]))
    return found


def test_megatrons_fp32_reduce_scatter_takes_the_fixed_order():
    assert run_on_ranks(_accumulated_in_fp32, 4) == [[True, False]] * 4
