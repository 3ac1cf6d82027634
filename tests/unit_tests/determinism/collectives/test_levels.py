"""The levels of a sum, simulated in one process: any group size and any nodes give the specified bits."""

import math
import queue
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from megatron_det.collectives import nodes, schedule, sums
from megatron_det.collectives.transports import GlooTransport
from megatron_det.numerics.ordered_sum import accumulator_of, divide, ordered_sum

from .reference import expected_sum, operands, raw


def radices(size, node):
    return schedule.radices_for([rank // node for rank in range(size)])


def follow_the_schedule(rows, radices, average=False, rounded=False):
    """What each rank holds, if at each level it adds up what the ranks that it exchanges with hold."""
    held, levels = list(rows), [schedule.levels_of(rank, radices) for rank in range(len(rows))]
    dtype = rows.dtype if rounded else accumulator_of(rows.dtype)
    for index in range(len(radices)):
        totals = {}
        for rank, level in enumerate(mine[index] for mine in levels):
            assert level.ranks[level.place] == rank
            if level.ranks not in totals:
                totals[level.ranks] = torch.empty(rows.shape[1], dtype=dtype)
                ordered_sum(torch.stack([held[peer] for peer in level.ranks]), totals[level.ranks])
        held = [totals[mine[index].ranks] for mine in levels]
    held = torch.stack(held)
    if average:
        divide(held, len(rows))
    return held.to(rows.dtype)


@pytest.mark.parametrize("sizes", [range(1, 131), [512], [1000], [4096]], ids=str)
def test_the_schedule_gives_every_rank_the_specified_bits(sizes):
    for size in sizes:
        for plan in {radices(size, node) for node in (1, 2, 3, 4, 6, 8, 72)}:
            for dtype, average in [(torch.float32, False), (torch.bfloat16, True)][: 1 + (size % 8 == 0)]:
                rows = operands(size, 32, dtype, seed=size)
                got = follow_the_schedule(rows, plan, average)
                assert raw(got) == raw(expected_sum(rows, average)) * size, (size, plan)


def test_blocks_that_are_not_subtrees_and_rounded_partial_sums_would_change_the_bits():
    rows = operands(24, 32)
    assert raw(follow_the_schedule(rows, (3, 8))[0]) != raw(expected_sum(rows))
    rows = rows.bfloat16()
    assert raw(follow_the_schedule(rows, (8, 3), rounded=True)[0]) != raw(expected_sum(rows))


@pytest.mark.parametrize(
    ("size", "node", "expected"),
    [
        (8, 8, (8,)),
        (12, 16, (12,)),
        (8, 4, (4, 2)),
        (12, 3, (12,)),
        (12, 6, (2, 6)),
        (144, 72, (8, 2, 9)),
        (12, 8, (4, 3)),
        (11, 4, (11,)),
        (1000, 8, (8, 125)),
        (64, 8, (8, 4, 2)),
        (64, 72, (8, 4, 2)),
        (128, 64, (8, 4, 2, 2)),
        (4096, 8, (8, 4, 4, 4, 4, 2)),
    ],
)
def test_the_first_level_is_the_largest_aligned_block_inside_the_nodes(size, node, expected):
    assert radices(size, node) == expected


def test_ranks_agree_on_the_levels_from_their_nodes_also_in_a_later_group_of_the_same_name():
    store = dist.HashStore()
    for names, expected in [("aabbcc", (2, 3)), ("abcabc", (6,))]:
        answers = [nodes.announce(store, rank, 6, name) for rank, name in enumerate(names)]
        assert [answer() for answer in answers] == [expected] * 6


class Wire:
    """One rank's sends and receives, between threads."""

    def __init__(self, rank, boxes):
        self.rank, self.boxes, self.sent = rank, boxes, defaultdict(int)

    def send(self, tensors, peer, tag):
        self.sent[peer] += tensors[0].nbytes
        self.boxes[self.rank, peer].put(tensors[0].clone())

    def recv(self, tensors, peer, tag):
        def wait():
            message = self.boxes[peer, self.rank].get(timeout=60)
            assert (message.dtype, message.shape) == (tensors[0].dtype, tensors[0].shape)
            tensors[0].copy_(message)

        return type("Work", (), {"wait": staticmethod(wait)})


def on_threads(plan, body):
    """Each rank's `body(transport)`, with the real sums and transport."""
    size = torch.Size(plan).numel()
    boxes = {(a, b): queue.SimpleQueue() for a in range(size) for b in range(size)}

    def run(rank):
        transport = GlooTransport(Wire(rank, boxes), rank, size)
        transport.radices = plan
        return body(transport)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


@pytest.mark.parametrize("plan", [(2, 2, 3), (2, 2, 2, 2)], ids=str)
@pytest.mark.parametrize(
    "kind", ["float32", "bfloat16 average", "float16", "int64", "int8", "float32 grid", "bfloat16 grid"]
)
def test_sums_in_many_rounds_of_several_levels_have_the_bits_of_one_rank(plan, kind):
    size, dtype = torch.Size(plan).numel(), getattr(torch, kind.split()[0])
    rows = operands(size, size * 21, torch.float32, seed=1)
    rows = (rows / 8).to(dtype) if dtype.is_floating_point else (rows.double() * 2**40).long().to(dtype)
    grid, alone = (sums.Grid(20, []) if "grid" in kind else None for _ in range(2))
    how = sums.Sum(average="average" in kind, grid=grid)
    if grid:
        alone.sum(rows, expected := torch.empty_like(rows[0]))
    else:
        expected = expected_sum(rows, how.average) if dtype.is_floating_point else rows.sum(0).to(dtype)

    def body(transport):
        mine, limit = rows[transport.rank], 200 * size
        whole, share = mine[:-1].clone(), mine.new_empty(21)
        sums.all_reduce(transport, whole, how, limit)
        sums.reduce_scatter(transport, share, mine.view(size, -1), how, limit)
        return raw(whole), raw(share)

    assert on_threads(plan, body) == [(raw(expected[:-1]), raw(share)) for share in expected.view(size, -1)]
    assert not grid or max(grid.peaks) == max(alone.peaks)


@pytest.mark.parametrize(("plan", "times"), [((4, 2), 1), ((8,), 4)])
def test_an_all_reduce_sends_its_size_out_of_each_of_two_nodes_and_a_flat_one_four_times_that(plan, times):
    def body(transport):
        sums.all_reduce(transport, torch.ones(1 << 17), sums.Sum(), 1 << 20)
        return sum(count for peer, count in transport.native.sent.items() if peer // 4 != transport.rank // 4)

    sent = on_threads(plan, body)
    assert sum(sent[:4]) == sum(sent[4:]) == times << 19


@pytest.mark.parametrize("plan", [(4, 2), (2, 2, 3), (4,)], ids=str)
def test_the_bytes_that_the_docs_and_the_benchmark_compute_are_the_bytes_sent(plan):
    def body(transport):
        transport.gather_bytes = 0
        sums.all_reduce(transport, torch.ones(2400, dtype=torch.bfloat16), sums.Sum(), 1 << 14)
        return transport.native.sent

    for rank, sent in enumerate(on_threads(plan, body)):
        assert sent == schedule.bytes_sent(rank, plan, 2400, 2, 4, gather=True)


def test_a_rank_among_4096_has_few_peers_and_large_messages_in_bounded_scratch():
    plan, bucket, limit = radices(4096, 8), 4096 * 10**6, 64 << 20
    assert len(schedule.bytes_sent(4095, plan, bucket, 4, 4, gather=True)) == 20
    widths, slots = schedule.rounds_for(plan, 10**6, 4, 4, limit)
    assert sum(slots) <= limit
    assert min(4 * width * math.prod(plan[index + 1 :]) for index, width in enumerate(widths)) > 900 << 10
