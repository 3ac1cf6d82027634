"""On fake streams with vector clocks, each read is ordered after its write. Without one of the waits, some is not."""

import collections
import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist

from megatron_det.collectives import engines, shared_memory, sums, transports, work
from megatron_det.collectives.settings import NODE_VARIABLE, SCRATCH_VARIABLE, SYMMETRIC_VARIABLE
from megatron_det.compat.patches import Patches
from megatron_det.compat.torch.c10d import public
from megatron_det.cpu import devices
from megatron_det.invariance.hooks import threads
from megatron_det.invariance.network import Network
from megatron_det.invariance.shard_groups import ShardGroup
from megatron_det.testing import run_on_ranks

from . import modelled, table
from .reference import expected_sum, operands, raw, tune

pytestmark = pytest.mark.only_in("oldest")

RANKS, CPU = 4, torch.device("cpu")
SENT, SHARED, TWO_NODES = {SYMMETRIC_VARIABLE: "0"}, {SCRATCH_VARIABLE: "1"}, {NODE_VARIABLE: "2"}
#: Each way in which a sum travels: the group's variables, and its tuning.
PATHS = {
    "one round": (SENT, {}),
    "one piece": (SENT, {"gather": 0}),
    "deferred": (SENT | {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, {"gather": 0}),
    "chunks": (SENT, {"gather": 0, "scratch": 1024}),
    "levels": (SENT | TWO_NODES, {"gather": 0, "scratch": 2048}),
    "symmetric memory": (SHARED, {"gather": 0, "scratch": 1 << 20}),
    "symmetric memory and levels": (SHARED | TWO_NODES, {"gather": 0, "scratch": 1 << 20}),
}
# These rest on CUDA's own futures, on a compiler, or on streams that torch makes only for a real GPU.
NOT_MODELLED = {"all_reduce_through_a_future", "ddp", "fsdp2", "compiled"}


def _table(gpu, group):
    on = table.On(group, CPU)
    for index, (name, (function, cases)) in enumerate(table.SUMS.items()):
        if name not in NOT_MODELLED:
            dtype, reduction = cases[index % len(cases)]
            rows = operands(RANKS, RANKS * table.SHARE, dtype)
            got, part = function(table.On(group, CPU, reduction), rows[on.rank].clone())
            scale = table.FACTOR if reduction == "PREMUL_SUM" else 1
            assert raw(got) == raw(expected_sum(rows * scale, reduction == "AVG")[part]), name


def _others(gpu, group):
    for name, function in table.OTHERS.items():
        assert all(raw(got) == raw(want) for got, want in function(table.On(group, CPU))), name


def _overlapped(gpu, group):
    """Sums in the background, as Megatron's buckets are, with the next one's operand written meanwhile."""
    rows = operands(RANKS, RANKS * 100)
    mine, expected, rank = rows[group.rank()], raw(expected_sum(rows)), group.rank()
    first, second, whole = mine.clone(), mine.clone(), torch.zeros_like(mine)
    share = first.view(RANKS, -1)[rank]
    works = [dist.all_reduce(second, group=group, async_op=True)]
    dist.all_reduce(mine.clone(), group=group, async_op=True)  # Nothing keeps the tensor or the work.
    bystander = torch.ones_like(mine)
    works.append(public("reduce_scatter")(share, first, group=group, async_op=True))
    public("all_gather")(whole, share, group)  # The group's order alone puts it after the sum.
    gathered = raw(whole)
    (consumer := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(consumer):
        works[0].wait()
        assert raw(second) == gathered == expected != raw(expected_sum(rows.roll(1, 0)))
    torch.cuda.current_stream().wait_stream(consumer)
    last = dist.all_reduce(bystander, group=group, async_op=True)
    last.wait()
    assert raw(bystander) == raw(torch.full_like(mine, RANKS))


def _on_a_grid(gpu, group):
    with sums.on_grid(sums.Grid(10, [])):
        dist.all_reduce(x := torch.ones(400), group=group, async_op=True).wait()
    assert raw(x) == raw(torch.full_like(x, RANKS))


def _captured(gpu, group):
    earlier = torch.ones(RANKS * 100)
    public("reduce_scatter")(earlier[:100], earlier, group=group, async_op=True)
    torch.cuda.synchronize()
    before, graph = gpu.counts["peer sums"], torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            _overlapped(gpu, group)
        finally:
            graph.capture_end()
    assert gpu.counts["peer sums"] == before
    torch.cuda.synchronize()
    _overlapped(gpu, group)


def _shards(gpu, group):
    """Two shards in each process. They communicate on a stream of their own, as attention and shared experts do."""
    running = threads.Threads(2, lambda index: contextlib.nullcontext())
    network, rank, size = Network(running, group), group.rank(), 2 * RANKS
    members = {each: divmod(each, 2) for each in range(size)}
    groups = [ShardGroup("tp", group, members, 2 * rank + index, network) for index in range(2)]
    rows, asides = operands(size, size * 5), [torch.cuda.Stream(), torch.cuda.Stream()]

    def collectives(shards, x):
        own, (moved, received) = shards.rank(), torch.zeros(2, len(x))
        dist.all_to_all_single(moved, x, group=shards)
        works = [shards.send([x], (own + 1) % size), shards.recv([received], (own - 1) % size)]
        for each in works:
            each.wait()
        dist.all_reduce(x, group=shards)
        assert raw(x) == raw(expected_sum(rows)) and raw(received) == raw(rows[own - 1])
        assert raw(moved) == raw(rows.view(size, size, -1)[:, own])

    def shard(index):
        main, mine = torch.cuda.current_stream(), rows[2 * rank + index]
        with gpu.watching():
            collectives(groups[index], mine.clone())
            asides[index].wait_stream(main)
            with torch.cuda.stream(asides[index]):
                collectives(groups[index], mine.clone())
                torch.ones(8)
            torch.ones(8)
            main.wait_stream(asides[index])

    with Patches() as patches:
        devices.answer(patches, "is_available", True, threads.__name__)
        running.run(shard)


def _nothing(*args, **kwargs):
    return True


def _one_meeting_less(parity):
    meet, calls = shared_memory.SharedMemory._meet, collections.Counter()
    return lambda self: calls.update([self]) or (calls[self] % 2 == parity and _unseen(self)) or meet(self)


def _unseen(memory):
    """The ranks still meet, so the bits are right, but no stream is ordered by it."""
    memory._transport.run("allreduce", [memory._signals], reduceOp=dist.ReduceOp.MAX)
    return True


#: What is taken out, where that shows, and the fault.
REMOVED = {
    "the wait for a work": (
        (work.StreamWork, "wait", _nothing),
        "one piece",
        _overlapped,
        "read is not ordered",
    ),
    "the group's order": (
        (engines.StreamEngine, "_follow", _nothing),
        "one piece",
        _overlapped,
        "not ordered",
    ),
    "the wait for a chunk": ((transports.Transport, "wait", _nothing), "chunks", _overlapped, "read is not"),
    "the wait for a level": ((transports.Transport, "wait", _nothing), "levels", _overlapped, "read is not"),
    "the first meeting": (
        (shared_memory.SharedMemory, "_meet", _one_meeting_less(1)),
        *("symmetric memory", _overlapped, "read is not ordered after a write"),
    ),
    "the second meeting": (
        (shared_memory.SharedMemory, "_meet", _one_meeting_less(0)),
        *("symmetric memory", _overlapped, "write is not ordered after a read"),
    ),
    "a shard's publishing": ((threads.Threads, "publish", _nothing), "one round", _shards, "read is not"),
    "a shard's catching up": ((threads.Threads, "catch_up", _nothing), "one round", _shards, "read is not"),
    "the knowledge of a capture": (
        (engines, "captures", type("No", (), {"current": None})),
        "one piece",
        _captured,
        "capture",
    ),
}


def _faults(gpu, scenario, group):
    torch.cuda.synchronize()
    gpu.faults.clear()
    with gpu.watching():
        scenario(gpu, group)
    return sorted(set(gpu.faults))


def _run():
    warnings.simplefilter("ignore", FutureWarning)
    gpu, groups, found = modelled.install(), {}, {}
    for path, (env, tuning) in PATHS.items():
        tune(groups.setdefault(path, modelled.new_group(**env)), **tuning)
        gpu.counts.clear()
        for scenario in (_table, _overlapped, _on_a_grid, _captured):
            found[path, scenario.__name__] = _faults(gpu, scenario, groups[path])
        assert bool(gpu.counts["peer sums"]) == ("symmetric" in path)
    for scenario in (_others, _shards):
        found["one round", scenario.__name__] = _faults(gpu, scenario, groups["one round"])
    removed = {}
    for name, (patch, path, scenario, _) in REMOVED.items():
        with Patches() as patches:
            patches.set(*patch)
            removed[name] = _faults(gpu, scenario, groups[path])
    return found, removed


@pytest.fixture(scope="module")
def ranks():
    return run_on_ranks(_run, RANKS, timeout=200)


def test_every_collective_the_shards_and_a_capture_are_ordered(ranks):
    faults = {(*case, fault) for found, _ in ranks for case, faults in found.items() for fault in faults}
    assert not faults, "\n".join(map(str, sorted(faults)))


@pytest.mark.parametrize("name", REMOVED)
def test_the_model_fails_without(ranks, name):
    assert all(REMOVED[name][-1] in " ".join(removed[name]) for _, removed in ranks), ranks[0][1][name]
