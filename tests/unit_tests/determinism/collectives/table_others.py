"""The rest of the conformance table. Each row returns pairs of what it got and what it should have got."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import megatron_det
from megatron_det.compat.torch.c10d import public

from .reference import expected_sum, operands

OTHERS = {}


def row(function):
    OTHERS[function.__name__] = function
    return function


@row
def our_own_functions(on):
    rows = operands(on.size, on.size * 40)
    x, out = rows[on.rank].to(on.device, copy=True), torch.empty(40, device=on.device)
    megatron_det.reduce_scatter(out, x, group=on.group)
    megatron_det.all_reduce(x, group=on.group)
    return [(x, expected_sum(rows)), (out, expected_sum(rows).view(on.size, 40)[on.rank])]


@row
def exact_reductions(on):
    pairs, references = [], {"SUM": torch.sum, "MAX": torch.amax, "MIN": torch.amin}
    for dtype, reduction in [
        (torch.int64, "SUM"),
        (torch.int32, "MAX"),
        (torch.float32, "MIN"),
        (torch.bfloat16, "MAX"),
    ]:
        rows = torch.stack([on.of(rank, on.size, 3, dtype=dtype) for rank in range(on.size)])
        rows = rows * (2**45 + 1) if dtype == torch.int64 else rows
        op, total = getattr(dist.ReduceOp, reduction), references[reduction](rows, 0)
        whole, reduced, (first, second) = rows[on.rank].clone(), rows[on.rank].clone(), rows.new_empty(2, 3)
        dist.all_reduce(whole, op, on.group)
        dist.reduce(reduced, op=op, group=on.group, group_dst=0)
        public("reduce_scatter")(first, rows[on.rank].flatten(), op, on.group)
        dist.reduce_scatter(second, list(rows[on.rank]), op, on.group)
        pairs += [(whole, total), (reduced, rows[on.rank] if on.rank else total)]
        pairs += [(first, total[on.rank]), (second, total[on.rank])]
    return pairs


@row
def broadcast(on):
    strided, empty = on.of(on.rank, 4, 3).T, on.of(on.rank, 0)
    dist.broadcast(strided, group=on.group, group_src=on.size // 2)
    dist.broadcast(empty, group=on.group, group_src=0, async_op=True).wait()
    return [(strided, on.of(on.size // 2, 4, 3).T)]


@row
def all_gather(on):
    everyone, name = torch.stack([on.of(rank, 3) for rank in range(on.size)]), on.group.group_name
    whole, in_place, block, into = torch.zeros(4, on.size * 3, device=on.device)
    public("all_gather")(whole, on.of(on.rank, 3), on.group)
    public("all_gather")(whole[:0], on.of(on.rank, 0), on.group)
    public("all_gather")(in_place, in_place.view(-1, 3)[on.rank].copy_(everyone[on.rank]), on.group)
    with dist._coalescing_manager(on.group):
        public("all_gather")(block, on.of(on.rank, 3), on.group)
    torch.ops._c10d_functional.all_gather_into_tensor_out(on.of(on.rank, 3), on.size, name, out=into)
    torch.ops._c10d_functional.wait_tensor(into)
    wrapped = functional.all_gather_tensor(on.of(on.rank, 3), 0, on.group)
    dist.broadcast(wrapped, group=on.group, group_src=0)
    uneven = [torch.zeros(rank + 1, device=on.device) for rank in range(on.size)]
    dist.all_gather(uneven, on.of(on.rank, on.rank + 1), on.group)
    pairs = [(got * 1, everyone) for got in (whole, in_place, block, into, wrapped)]
    return pairs + [(got, on.of(rank, rank + 1)) for rank, got in enumerate(uneven)]


@row
def gather_and_scatter(on):
    everyone, root = torch.stack([on.of(rank, 3) for rank in range(on.size)]), on.rank == on.last
    gathered, scattered = torch.zeros_like(everyone), torch.zeros(3, device=on.device)
    dist.gather(on.of(on.rank, 3), list(gathered) if root else None, group=on.group, group_dst=on.last)
    dist.scatter(scattered, list(everyone) if root else None, group=on.group, group_src=on.last)
    pairs = [(gathered, everyone * root), (scattered, on.of(on.rank, 3))]
    if hasattr(dist, "gather_single"):
        whole = torch.zeros_like(everyone)
        dist.gather_single(on.of(on.rank, 3), whole if root else None, group=on.group, group_dst=on.last)
        pairs.append((whole, everyone * root))
    return pairs


@row
def all_to_all(on):
    sent, ranks = on.of(on.rank, on.size, 2), range(on.size)
    even, listed = torch.zeros(2, on.size, 2, device=on.device)
    dist.all_to_all_single(even, sent, group=on.group)
    dist.all_to_all(list(listed), list(sent), on.group)
    column = torch.stack([on.of(rank, on.size, 2)[on.rank] for rank in ranks])
    # Rank r sends r elements to each rank.
    splits = list(ranks), [on.rank] * on.size
    uneven = functional.all_to_all_single(on.of(on.rank, on.rank).repeat(on.size), *splits, on.group) * 1
    return [(even, column), (listed, column), (uneven, torch.cat([on.of(rank, rank) for rank in ranks]))]


@row
def objects_and_barriers(on):
    everyone, gathered, one, scattered = [None] * on.size, [None] * on.size, [{"from": on.rank}], [None]
    dist.all_gather_object(everyone, "x" * on.rank, on.group)
    dist.barrier(on.group)
    dist.broadcast_object_list(one, group=on.group, group_src=on.last)
    dist.gather_object(on.rank, gathered if on.rank == 0 else None, group=on.group, group_dst=0)
    dist.scatter_object_list(scattered, list(range(on.size)), group=on.group, group_src=0)
    dist.barrier(on.group, async_op=True).wait()
    dist.monitored_barrier(on.group)
    got = [*map(len, everyone), one[0]["from"], *scattered, *(gathered if on.rank == 0 else range(on.size))]
    return [(torch.tensor(got), torch.tensor([*range(on.size), on.last, on.rank, *range(on.size)]))]


@row
def point_to_point(on):
    before, after = (on.rank - 1) % on.size, (on.rank + 1) % on.size
    if on.size == 1 and dist.get_backend(on.group) != "det_nccl":  # gloo cannot send to itself.
        return []
    ring, chain = torch.zeros(3, 2, device=on.device).T, torch.zeros(3, device=on.device)
    batch = [
        dist.P2POp(dist.isend, on.of(on.rank, 2, 3), group=on.group, group_peer=after),
        dist.P2POp(dist.irecv, ring, group=on.group, group_peer=before),
    ]
    for work in 2 * dist.batch_isend_irecv(batch):
        work.wait()
    if on.rank:
        dist.recv(chain, group=on.group, group_src=before)
    if after:
        dist.send(on.of(on.rank, 3), group=on.group, group_dst=after)
    return [(ring, on.of(before, 2, 3)), (chain, on.of(before, 3) * bool(on.rank))]
