"""The process group as torch programs use it: its surface, asynchrony, life cycle and observers."""

import datetime
import os
import random
import re
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import megatron_det
from megatron_det.collectives import Observer, check_order, is_fixed_order, observe, sums
from megatron_det.collectives.group import FixedOrderGroup
from megatron_det.compat.torch.c10d import public
from megatron_det.numerics.ordered_sum import ordered_sum
from megatron_det.testing import run_on_ranks
from megatron_det.testing.native_sums import record_native_sums

from .reference import by_scenario, error_of, expected_sum, operands, raw, run_each

RANKS = 3
ROWS = operands(RANKS, 300)
SUM = raw(expected_sum(ROWS))

# Methods that move no tensor. Anything else that torch adds must be overridden, or reviewed and listed here.
SILENT = re.compile(
    r"__.*|_pybind11.*|[A-Z].*|rank|size|_id|_backend_id|boxed|unbox|bound_device_id|supports_.*"
    r"|_?(un)?register_\w+_hook|_has_hooks|_wait_for_pending_works|_enable_collectives_timing"
    r"|_register_backend|_set_default_backend|_set_sequence_number_for_group|_add_ephemeral_timeout"
    r"|use_pg_for_symm_mem_rendezvous"
    # These need a native backend, and raise without one.
    r"|new_window|reconfigure|get_reconfigure_handle"
)


def inherited(base):
    ours = {
        name
        for cls in FixedOrderGroup.__mro__
        if cls.__module__.startswith("megatron_det")
        for name in vars(cls)
    }
    return [name for name in vars(base) if name not in ours and not SILENT.fullmatch(name)]


def test_every_communicating_method_of_torchs_group_is_overridden():
    assert inherited(dist.ProcessGroup) == []
    assert inherited(type("NextTorch", (), {"all_reduce_single": None})) == ["all_reduce_single"]


def mine():
    return ROWS[dist.get_rank()].clone()


def asynchronous():
    """Rank 0 can only get past its call if that returns before the others have made theirs."""
    side, x = dist.new_group(backend="gloo"), mine()
    if dist.get_rank():
        dist.barrier(side)
    work = dist.all_reduce(x, async_op=True)
    future = work.get_future().then(lambda done: raw(done.value()[0]))
    early = (work.is_completed(), future.done(), error_of(work.wait, datetime.timedelta(milliseconds=5)))
    if not dist.get_rank():
        dist.barrier(side)
    return early, (work.wait(), work.is_completed(), future.wait())


def in_issue_order():
    share, whole, x = torch.zeros(100), torch.zeros(300), mine()
    public("reduce_scatter")(share, x, async_op=True)
    public("all_gather")(whole, share, async_op=True)
    dist.broadcast(whole, 1)
    return raw(whole)


def from_a_callback():
    def again(done):
        return dist.all_reduce(done.value()[0], dist.ReduceOp.MAX, async_op=True).get_future().wait()[0]

    return raw(dist.all_reduce(mine(), async_op=True).get_future().then(again).wait())


def invisible_to_autograd():
    weight = mine().requires_grad_()
    loss = weight.square().sum()
    dist.all_reduce(weight, async_op=True).wait()
    loss.backward()  # Raises if the version of `weight` has moved.
    with torch.inference_mode():
        frozen = mine()
        work = dist.all_reduce(frozen, async_op=True)
    work.wait()
    return raw(weight), raw(frozen)


def refused():
    x = mine()
    errors = {
        "PRODUCT": error_of(dist.all_reduce, x, dist.ReduceOp.PRODUCT, async_op=True),
        "sparse": error_of(dist.all_reduce, x.to_sparse()),
        "3 times": error_of(public("reduce_scatter"), x[:99], x),
        "list of 3": error_of(dist.all_gather, [x], x),
        "new_group": error_of(dist.group.WORLD.split_group, [0, 1]),
        "bypass": error_of(lambda: dist.group.WORLD._get_backend(x.device).allreduce),
    }
    errors["No backend"] = error_of(torch.ops.c10d.broadcast_, [x], dist.group.WORLD.boxed(), 0, 0)
    product = torch.tensor([dist.get_rank() + 2])
    dist.all_reduce(product, dist.ReduceOp.PRODUCT)
    dist.all_reduce(x)
    return errors, product.item(), raw(x)


def other_groups():
    class OnlyListGather(dist.ProcessGroup):
        def allgather(self, outputs, inputs, options):
            return native.allgather(outputs, inputs, options)

    native, results = dist.new_group(backend="gloo"), []
    with record_native_sums() as found:
        for group in (native, OnlyListGather(dist.get_rank(), RANKS)):
            x, share, uneven = mine(), torch.empty(100), torch.empty([0, 100, 200][dist.get_rank()])
            megatron_det.reduce_scatter(share, x, group=group)
            megatron_det.reduce_scatter(uneven, list(x.tensor_split([0, 100])), group=group)
            megatron_det.all_reduce(x, group=group)
            results.append((is_fixed_order(group), raw(x), raw(share), raw(uneven)))
    return results, len(found)


def recorded_in_backward_and_threads():
    native, x = dist.new_group(backend="gloo"), mine().requires_grad_()
    x.register_hook(lambda grad: dist.all_reduce(grad.contiguous(), group=native))
    with record_native_sums() as found:
        x.sum().backward()
        inner = dist.group.WORLD.communicator.transport.native
        thread = threading.Thread(target=lambda: inner.allreduce([mine().double()]).wait())
        thread.start()
        thread.join()
        dist.all_reduce(mine(), dist.ReduceOp.MAX, native)
        dist.all_reduce(mine().long(), group=native)
    dist.all_reduce(mine(), group=native)
    return [(found.dtype, found.site.rpartition(":")[0]) for found in found]


def order_checked():
    def otherwise(self, rows, out, wide, own=None):
        if own:
            rows[own[0]].copy_(own[1])
        ordered_sum(rows.flip(0), out, average=self.average)

    good = check_order()
    with mock.patch.object(sums.Sum, "add", otherwise if dist.get_rank() == 2 else sums.Sum.add):
        return good, check_order()


def observed():
    events = []

    class Refusing(Observer):
        def issued(self, op):
            raise RuntimeError("refused")

    class Recording(Observer):
        def issued(self, op):
            events.append(("issued", op.name, threading.current_thread() is threading.main_thread()))

        def started(self, op):
            events.append(("started", op.ranks, [t.tolist() for t in op.inputs]))

        def finished(self, op):
            events.append(("finished", op.sequence, op.peer, [t.tolist() for t in op.outputs]))

    group, x = dist.new_group([1, 2]), torch.tensor(float(dist.get_rank()))
    if dist.get_rank():
        dist.barrier(group)
        with observe(Refusing()):  # Spends no sequence number.
            assert "refused" in error_of(dist.barrier, group) and error_of(
                dist.recv, x, 3 - int(x), group, tag=7
            )
        with observe(Recording()):
            dist.all_reduce(x, group=group, async_op=True).wait()
            dist.send(x * 2, 2, group, tag=7) if dist.get_rank() == 1 else dist.recv(x, None, group, tag=7)
        dist.barrier(group)
    return events


def meshes_and_groups_of_one():
    threads = len(os.listdir("/proc/self/task"))
    singles = [dist.new_group([rank]) for _ in range(10) for rank in range(RANKS)]
    dist.all_reduce(mine(), group=singles[dist.get_rank()], async_op=True).wait()
    added = len(os.listdir("/proc/self/task")) - threads
    mesh, x = init_device_mesh("cpu", (1, RANKS), mesh_dim_names=("outer", "inner")), mine()
    dist.all_reduce(x, group=mesh.get_group("inner"))
    return added, is_fixed_order(mesh.get_group("outer")), raw(x)


def asked_for_by_name():
    def as_megatron(call):
        return eval(call, {"__name__": "megatron.core.parallel_state", "dist": dist})

    groups = [
        as_megatron("dist.new_group([0, 1, 2], None, 'nccl')"),
        as_megatron("dist.new_subgroups_by_enumeration([[0, 1, 2]], backend='nccl')[0]"),
        as_megatron("dist.new_group(backend='gloo')"),
    ]
    name = groups[0]._get_backend(torch.device("cpu"))._get_backend_name()
    return list(map(is_fixed_order, groups)), name, error_of(as_megatron, "dist.new_group(backend='ucc')")


def soak():
    """2,000 mixed operations on two groups. An inherited method deadlocks within about 130."""
    choices, groups, pending = random.Random(0), [dist.group.WORLD, dist.new_group()], []
    rank, wrong = dist.get_rank(), 0
    for step in range(2000):
        group, kind, later = choices.choice(groups), choices.randrange(8), choices.random() < 0.5
        x, root, got = mine(), step % RANKS, [None] * RANKS
        if kind == 0:
            dist.all_gather_object(got, (step, rank), group)
            wrong += got != [(step, peer) for peer in range(RANKS)]
            continue
        if kind == 1:
            dist.broadcast_object_list(got := [(step, rank)], root, group)
            wrong += got != [(step, root)]
            continue
        if kind == 2:
            ring = [(dist.isend, mine(), (rank + 1) % RANKS), (dist.irecv, x, (rank - 1) % RANKS)]
            works, want = dist.batch_isend_irecv([dist.P2POp(*op, group) for op in ring]), raw(ROWS[rank - 1])
        elif kind == 3:
            works, want = [dist.broadcast(x, root, group, later)], raw(ROWS[root])
        elif kind == 4:
            works, want = [dist.all_reduce(x, dist.ReduceOp.MAX, group, later)], raw(ROWS.amax(0))
        elif kind == 5:
            works, want = [dist.barrier(group, later)], raw(x)
        elif kind == 6:
            x = torch.empty(100)
            works, want = (
                [public("reduce_scatter")(x, mine(), group=group, async_op=later)],
                SUM[rank * 400 :][:400],
            )
        else:
            works, want = [dist.all_reduce(x, group=group, async_op=later)], SUM
        pending.append((works, x, want))
        while len(pending) > (step % 7 if step < 1990 else 0):
            works, x, want = pending.pop(0)
            wrong += not all(work.wait() for work in works if work) or raw(x) != want
    return wrong


def initialised_again():
    rank, store = dist.get_rank(), dist.distributed_c10d._get_default_store()
    old, x = dist.group.WORLD, mine()
    work = dist.all_reduce(x, async_op=True)
    dist.destroy_process_group()
    left = [thread.name for thread in threading.enumerate() if "megatron_det" in thread.name]
    finished = work.is_completed() and raw(x)
    dist.init_process_group("det_gloo", store=dist.PrefixStore("again", store), rank=rank, world_size=RANKS)
    dist.all_reduce(x := mine())
    return finished, left, error_of(old.allreduce, x), raw(x)


SCENARIOS = [
    asynchronous,
    in_issue_order,
    from_a_callback,
    invisible_to_autograd,
    refused,
    other_groups,
    recorded_in_backward_and_threads,
    order_checked,
    observed,
    meshes_and_groups_of_one,
    asked_for_by_name,
    soak,
    initialised_again,
]


@pytest.fixture(scope="module")
def results():
    return by_scenario(run_on_ranks(run_each, RANKS, SCENARIOS, backend="det_gloo"))


def test_an_asynchronous_call_returns_before_its_work_is_done(results):
    completed, done, impatient = results["asynchronous"][0][0]
    assert not completed and not done and "still running" in impatient
    assert [late for _, late in results["asynchronous"]] == [(True, True, SUM)] * RANKS


def test_operations_run_in_the_order_in_which_they_were_issued(results):
    assert results["in_issue_order"] == [SUM] * RANKS


def test_a_futures_callback_can_issue_and_await_a_collective(results):
    assert results["from_a_callback"] == [SUM] * RANKS


def test_a_collective_is_invisible_to_autograd_and_works_in_inference_mode(results):
    assert results["invisible_to_autograd"] == [(SUM, SUM)] * RANKS


def test_what_has_no_specified_order_is_refused_and_the_group_goes_on(results):
    for errors, product, total in results["refused"]:
        assert {word: text for word, text in errors.items() if word not in text} == {}
        assert errors["PRODUCT"].startswith("DeterminismError")
        assert (product, total) == (24, SUM)


def test_our_functions_give_the_same_bits_on_native_and_wrapper_groups(results):
    for rank, (groups, native_sums) in enumerate(results["other_groups"]):
        assert groups == [(False, SUM, SUM[rank * 400 :][:400], [b"", SUM[:400], SUM[400:]][rank])] * 2
        assert native_sums == 0


def test_the_recorder_sees_native_float_sums_in_backward_and_on_an_inner_backend(results):
    assert results["recorded_in_backward_and_threads"][0] == [
        (torch.float32, __file__),
        (torch.float64, __file__),
    ]


def test_the_order_check_passes_and_names_a_rank_that_sums_otherwise(results):
    good, bad = results["order_checked"][0]
    assert results["order_checked"] == [(good, bad)] * RANKS
    assert good.holds and "specified bits" in str(good)
    assert not bad.holds and "reduce-scatter AVG of 700001 float32 is wrong on rank 2" in bad.failures


def test_an_observer_sees_inputs_before_and_outputs_after_with_global_ranks(results):
    _, sender, receiver = results["observed"]
    assert sender[:3] == [
        ("issued", "all_reduce", True),
        ("started", (1, 2), [1.0]),
        ("finished", 2, None, [3.0]),
    ]
    assert sender[3:] == [("issued", "send", True), ("started", (1, 2), [6.0]), ("finished", 1, 2, [])]
    assert receiver[3:] == [("issued", "recv", True), ("started", (1, 2), []), ("finished", 1, 1, [6.0])]


def test_groups_of_one_start_no_thread_and_a_device_mesh_inherits_the_backend(results):
    assert results["meshes_and_groups_of_one"] == [(0, True, SUM)] * RANKS


def test_a_native_group_that_megatron_names_is_replaced_or_refused(results):
    for ours, name, refusal in results["asked_for_by_name"]:
        assert (ours, name) == ([True, True, False], "det_gloo") and "no fixed order" in refusal


def test_two_thousand_mixed_collectives_end_and_are_right(results):
    assert results["soak"] == [0] * RANKS


def test_destroying_finishes_pending_work_leaves_no_thread_and_allows_a_new_start(results):
    for finished, threads, stale, total in results["initialised_again"]:
        assert (finished, threads, total) == (SUM, [], SUM)
        assert "was destroyed" in stale
