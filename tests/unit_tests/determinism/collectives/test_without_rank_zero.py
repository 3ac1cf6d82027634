"""Our other tools work on a group that lacks global rank 0, and never talk outside it."""

import datetime
import functools
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import megatron_det
from megatron_det import confined_to
from megatron_det.collectives import CollectiveError, is_fixed_order
from megatron_det.numerics.ordered_sum import revealing_data
from megatron_det.records.run import load_run
from megatron_det.testing import assert_same_bytes, run_on_ranks

from .meshes import assert_passed, check_each, on_each_mesh, own_group


def confined(check):
    @functools.wraps(check)
    def run(group):
        with confined_to(group):
            check(group, dist.get_process_group_ranks(group), torch.tensor([float(dist.get_rank())]))

    return run


@confined
def the_leader_broadcasts_under_either_kind_of_rank(group, members, mine):
    by_global, by_local, objects = mine.clone(), mine.clone(), [dist.get_rank()]
    dist.broadcast(by_global, src=members[0], group=group)
    dist.broadcast(by_local, group_src=0, group=group)
    dist.broadcast_object_list(objects, group_src=0, group=group)
    assert by_global == by_local == objects[0] == members[0]
    if 0 not in members:
        with pytest.raises(ValueError, match="Global rank 0 is not part of group"):
            dist.broadcast(mine, src=0, group=group)


@confined
def gathers_and_scatters_follow_the_order_of_the_group(group, members, mine):
    leads, everyone, at_the_leader = group.rank() == 0, *torch.zeros(2, len(members), 1)
    dist.all_gather(list(everyone), mine, group)
    dist.gather(mine, list(at_the_leader) if leads else None, dst=members[0], group=group)
    dist.scatter(back := torch.zeros(1), list(at_the_leader) if leads else None, group_src=0, group=group)
    assert everyone.flatten().tolist() == members and back == mine


@confined
def messages_go_round_the_group(group, members, mine):
    if len(members) == 1:
        return
    previous, following = members[group.rank() - 1], (group.rank() + 1) % len(members)
    named, unnamed = torch.zeros(2, 1)
    ops = [
        dist.P2POp(dist.isend, mine, group=group, group_peer=following),
        dist.P2POp(dist.irecv, named, peer=previous, group=group),
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    sending = dist.isend(mine, members[following], group, tag=1)
    assert dist.recv(unnamed, group=group, tag=1) == named == unnamed == previous
    sending.wait()


@confined
def sums_have_the_specified_order(group, members, mine):
    parts = [revealing_data((len(members), 64), torch.float32, rank) for rank in members]
    expected = sum(parts[1:], parts[0])  # up to three ranks, that is from left to right
    total, share = parts[group.rank()].clone(), torch.empty(64)
    megatron_det.reduce_scatter(share, total.flatten(), group=group)
    megatron_det.all_reduce(total, group=group)
    assert_same_bytes((total, share), (expected, expected[group.rank()]))
    assert len(members) < 3 or not torch.equal(expected, parts[0] + (parts[1] + parts[2]))


@confined
def each_group_keeps_a_record_of_its_own(group, members, mine):
    folder = Path(os.environ["RECORDS"], f"{is_fixed_order(group)}-{members}")
    model = torch.nn.Linear(2, 2, bias=False).requires_grad_(False)
    with megatron_det.Recorder(folder, model, groups=group) as recorder:
        lines = []
        for step in (1, 2):
            model.weight.fill_(step)
            lines.append(recorder.step(step, {"leader": mine}))
    assert load_run(folder).finished and list(load_run(folder).steps.values()) == lines
    assert lines[0]["leader"] == members[0] and lines[0]["state"] != lines[1]["state"]


CHECKS = [
    the_leader_broadcasts_under_either_kind_of_rank,
    gathers_and_scatters_follow_the_order_of_the_group,
    messages_go_round_the_group,
    sums_have_the_specified_order,
    each_group_keeps_a_record_of_its_own,
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run_on_ranks(check_each, 4, CHECKS, env={"RECORDS": str(tmp_path_factory.mktemp("records"))})


@on_each_mesh(CHECKS)
def test_in_a_subgroup(outcomes, key):
    assert_passed(outcomes, key)


@pytest.mark.ranks(4)
def test_a_timeout_is_diagnosed_in_global_ranks_and_spares_the_other_group():
    group = own_group("2x2", "det_gloo")
    dist.barrier(group)
    if dist.get_rank() < 2:
        dist.all_reduce(total := torch.ones(1), group=group)
        assert total == 2
    elif dist.get_rank() == 2:
        group.set_timeout(datetime.timedelta(seconds=1))
        with pytest.raises(CollectiveError) as caught, confined_to(group):
            dist.all_reduce(torch.ones(1), group=group)
        for text in ("On rank 2, all_reduce", "in the group of ranks 2, 3", "Not arrived: rank 3 "):
            assert text in str(caught.value)
    dist.barrier()
