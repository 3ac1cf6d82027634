"""`det_nccl`'s own logic under NCCL's rules: on the strict transport, and on CUDA streams."""

import datetime
import os
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_det.collectives import backends
from megatron_det.compat import stack
from megatron_det.compat.torch import c10d
from megatron_det.compat.torch.c10d import public
from megatron_det.testing import run_on_ranks

from . import strict
from .reference import OVER_NCCL, by_scenario, error_of, expected_sum, operands, raw, run_each, tune


def new_group(backend="det_strict", seconds=60):
    strict.register()
    dist.barrier()
    return dist.new_group(backend=backend, timeout=datetime.timedelta(seconds=seconds))


def swap(group, start):
    """Both ranks send first."""
    sent, received = (
        torch.full((2,), dist.get_rank(), device=stack.device()),
        torch.zeros(2, dtype=torch.int64, device=stack.device()),
    )
    peer = 1 - dist.get_rank()
    for work in start(
        [dist.P2POp(dist.isend, sent, peer, group), dist.P2POp(dist.irecv, received, peer, group)]
    ):
        work.wait()
    assert received.tolist() == [peer] * 2


def one_by_one(batch):
    return [op.op(op.tensor, op.peer, op.group) for op in batch]


def batches():
    group, early_import = new_group(), c10d._TORCH_BATCH
    outcomes = {
        "batched": error_of(swap, group, dist.batch_isend_irecv),
        "imported early": error_of(swap, group, early_import),
        "is patched": dist.batch_isend_irecv is not early_import,
        "ungrouped on gloo": error_of(swap, new_group("det_gloo"), one_by_one),
        "ungrouped": error_of(swap, new_group(seconds=1), one_by_one),
    }
    backends.patches.undo()
    return outcomes | {"restored": dist.batch_isend_irecv is early_import}


def tags():
    group, pair = new_group(), torch.tensor([1.0, 2.0], device=stack.device()) * (dist.get_rank() == 0)
    for index in (0, 1):
        dist.recv(pair[index], 0, group, tag=1 - index) if dist.get_rank() else dist.send(
            pair[index], 1, group, tag=index
        )
    return pair.tolist()


def order():
    group, x = new_group(), torch.ones(2, device=stack.device())
    return (
        error_of(dist.broadcast, x, 0, group)
        if dist.get_rank()
        else error_of(dist.all_reduce, x, group=group)
    )


def pairs():
    """For each NCCL_ALGO, the `asyncOp` of each native all-reduce."""
    outcomes = {}
    for algorithm in ("Ring", "Ring,NVLS"):
        os.environ["NCCL_ALGO"] = algorithm
        group, calls = new_group(), []
        native = group.communicator.transport.native
        native.allreduce = lambda t, o, call=native.allreduce, calls=calls: (
            calls.append(o.asyncOp) or call(t, o)
        )
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            for op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
                rows = operands(2, 500, dtype)
                rows[:, 0], rows[:, 1] = -0.0, torch.finfo(dtype).smallest_normal / 4
                dist.all_reduce(x := rows[dist.get_rank()].to(stack.device(), copy=True), op, group)
                assert raw(x) == raw(expected_sum(rows, op == dist.ReduceOp.AVG))
        outcomes[algorithm] = calls
    return outcomes


def all_gather_out():
    group, out = new_group("det_gloo"), torch.zeros(2)

    def gather(group):
        ops = torch.ops._c10d_functional
        ops.wait_tensor(ops.all_gather_into_tensor_out(torch.ones(1), 2, group.group_name, out=out.zero_()))
        assert out.tolist() == [1, 1]

    patched, outcomes = (
        hasattr(c10d, "_all_gather_library"),
        [error_of(gather, group), error_of(gather, dist.group.WORLD)],
    )
    backends.patches.undo()
    return patched, outcomes, error_of(gather, group)


@pytest.fixture(scope="module")
def results():
    return by_scenario(run_on_ranks(run_each, 2, [tags, order, pairs, all_gather_out, batches]))


def test_ungrouped_sends_deadlock_on_the_strict_transport_and_not_on_gloo(results):
    for outcomes in results["batches"]:
        assert "did not complete" in outcomes["ungrouped"] and not outcomes["ungrouped on gloo"]


def test_a_plain_sum_of_two_ranks_is_one_native_call_on_the_current_stream_if_it_runs_on_a_ring(results):
    assert results["pairs"] == [{"Ring": [False] * 3, "Ring,NVLS": []}] * 2


def test_a_batch_is_launched_as_one_group(results):
    for outcomes in results["batches"]:
        assert not outcomes["batched"] and outcomes["restored"]
        # Where torch's own function would not group the batch, it is stopped before it can deadlock.
        assert ("imported before" in outcomes["imported early"]) == outcomes["is patched"]


def test_the_strict_transport_ignores_tags_and_wants_one_order(results):
    assert results["tags"] == [[1.0, 2.0]] * 2
    assert all("another rank did not launch" in error for error in results["order"])


def test_the_functional_all_gather_into_a_buffer_is_patched_exactly_where_it_fails(results):
    for patched, outcomes, without in results["all_gather_out"]:
        assert outcomes == ["", ""] and bool(without) == patched


class Backend:
    Options = types.SimpleNamespace

    def __init__(self, store, rank, size, options):
        self.options = options

    def shutdown(self):
        pass


def _most_ctas(cases):
    """Through `new_group`, whose description is read before torch hands it over."""
    backends.register_backends()
    found = []
    with (
        mock.patch.object(dist, "ProcessGroupNCCL", Backend, create=True),
        mock.patch.object(dist, "is_nccl_available", lambda: True),
        mock.patch.object(torch.cuda, "device_count", lambda: 1),
    ):
        for description, least, most in cases:
            given = Backend.Options(config=types.SimpleNamespace(min_ctas=least, max_ctas=most))
            group = dist.new_group(backend="det_nccl", pg_options=given, group_desc=description)
            assert given.config.max_ctas == most
            transport = group.communicator.transport
            assert transport.native.options.config.max_ctas == (transport.most_ctas or -1)
            found.append(transport.most_ctas)
    return found


def test_only_a_group_that_may_overlap_with_compute_has_its_ctas_bounded_in_a_copy_of_the_options():
    overlapping = "DATA_PARALLEL_GROUP_WITH_CP EXPERT_DATA_PARALLEL_GROUP CONTEXT_PARALLEL_GROUP "
    overlapping += "PIPELINE_MODEL_PARALLEL_GROUP dp_cp_deterministic expt_dp_deterministic pp_deterministic"
    waited_for = "TENSOR_MODEL_PARALLEL_GROUP EXPERT_MODEL_PARALLEL_GROUP EXPERT_TENSOR_PARALLEL_GROUP "
    waited_for += "MODEL_PARALLEL_GROUP EMBEDDING_GROUP tp_deterministic tp_ep_deterministic ep_deterministic"
    cases = {(name, -1, -1): 16 for name in (None, *overlapping.split())}
    cases |= {(name, -1, -1): None for name in waited_for.split()}
    cases |= {(None, 24, -1): 24, (None, -1, 32): 32, ("tp_deterministic", -1, 4): 4}
    assert run_on_ranks(_most_ctas, 1, list(cases)) == [list(cases.values())]


@pytest.mark.skipif(stack.gpu_in_use(), reason="needs a machine without a GPU")
def test_det_nccl_without_a_gpu_points_to_det_gloo():
    with pytest.raises(ValueError, match="Use det_gloo"):
        c10d.new_nccl(None, datetime.timedelta(seconds=1), None)


ROWS = operands(3, 30_000)


def produced_late():
    """This rank's operand, which the current stream will not have written for a while."""
    mine = ROWS[dist.get_rank()].cuda()
    x = torch.zeros_like(mine)
    torch.cuda.synchronize()
    torch.cuda._sleep(20 * strict.DELAY_CYCLES)
    return x.copy_(mine)


def _hazards(backend):
    group, rank, wrong = new_group(backend), dist.get_rank(), []
    expected, consumer = expected_sum(ROWS), torch.cuda.Stream()

    def check(name, got, want=expected):
        if raw(got) != raw(want):
            wrong.append(name)

    for tuning in ({}, {"scratch": 100_000, "gather": 0}):
        tune(group, **tuning)
        dist.all_reduce(x := produced_late(), group=group)
        check("waited for at once", x)

        work = dist.all_reduce(x := produced_late(), group=group, async_op=True)
        with torch.cuda.stream(consumer):
            work.wait()
            check("waited for on another stream", x)
        consumer.synchronize()
        wrong += ["is_completed"] * (not work.is_completed())

        future = dist.all_reduce(produced_late(), group=group, async_op=True).get_future()
        check("read in a callback", future.then(lambda done: done.value()[0] * 1).wait())

        share, whole = torch.zeros(10_000, device="cuda"), torch.zeros(30_000, device="cuda")
        public("reduce_scatter")(share, produced_late(), group=group, async_op=True)
        public("all_gather")(whole, share, group)
        check("followed without a wait", whole)

        # The tensor and the work are dropped at once. Their memory must not be handed out yet.
        dist.all_reduce(produced_late(), group=group, async_op=True)
        bystanders = [torch.ones(30_000, device="cuda") for _ in range(8)]
        dist.barrier(group)
        torch.cuda.synchronize()
        check("freed early", torch.cat(bystanders), torch.ones(8 * 30_000))

    if backend == "det_strict":
        tune(group)
        x, delay = ROWS[rank].cuda(), strict.DELAY_CYCLES
        strict.DELAY_CYCLES = 500 * delay
        work = dist.all_reduce(x, group=group, async_op=True)
        # The control: without a wait, the result is not there yet.
        wrong += ["blocked the caller"] * (work.is_completed() or raw(x) == raw(expected))
        work.wait()
        check("waited for late", x)
        strict.DELAY_CYCLES = delay
    return wrong


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["det_strict", "det_gloo", "det_nccl"])
def test_streams_and_lifetimes_are_right_on_three_ranks(backend):
    assert run_on_ranks(_hazards, 3, backend, env=OVER_NCCL) == [[]] * 3


def _nccl_as_the_default():
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    group, x = dist.new_group(pg_options=options), torch.ones(3, device="cuda")
    group.communicator.alone = False
    dist.all_reduce(x, group=group, async_op=True).wait()
    dist.barrier(group)
    outcome = (x.tolist(), group.communicator.transport.native.options.is_high_priority_stream)
    refusal = error_of(dist.all_reduce, x.cpu())
    dist.destroy_process_group()
    return outcome, refusal


@pytest.mark.gpu
def test_det_nccl_takes_nccl_options_and_refuses_host_tensors():
    ((outcome, refusal),) = run_on_ranks(_nccl_as_the_default, 1, backend="det_nccl")
    assert outcome == ([1.0] * 3, True) and "takes only cuda tensors" in refusal
