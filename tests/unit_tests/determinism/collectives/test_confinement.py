"""`confined_to` stops each route to a rank outside the group, and lets the rest through."""

import concurrent.futures

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

import megatron_det
from megatron_det import confined_to
from megatron_det.compat import stack
from megatron_det.compat.torch import c10d
from megatron_det.errors import InputError
from megatron_det.testing import record_native_sums, run_on_ranks

from .meshes import assert_passed, check_each, on_each_mesh


def ones(*shape):
    return torch.ones(*shape, device=stack.device())


ROUTES = {
    "all_reduce": lambda g: dist.all_reduce(ones(2), group=g),
    "async": lambda g: dist.all_reduce(ones(2), group=g, async_op=True).wait(),
    "broadcast": lambda g: dist.broadcast(ones(2), group=g, group_src=0),
    "all_gather": lambda g: dist.all_gather(list(ones(g.size(), 2)), ones(2), g),
    "reduce_scatter": lambda g: c10d.public("reduce_scatter")(ones(1), ones(g.size()), group=g),
    "all_to_all": lambda g: dist.all_to_all_single(torch.ones(g.size()), torch.ones(g.size()), group=g),
    "barrier": lambda g: dist.barrier(g),
    "objects": lambda g: dist.all_gather_object([None] * g.size(), 1, g),
    "functional": lambda g: functional.all_reduce(ones(2), "sum", g) + 1,
    "fixed order": lambda g: megatron_det.all_reduce(ones(2), group=g),
    "inference mode": torch.inference_mode()(lambda g: dist.all_reduce(ones(2), group=g)),
}


def world_like(group):
    return dist.new_group(backend=dist.get_backend(group))


def each_route_works_inside_and_is_stopped_outside(group):
    world = world_like(group)
    with confined_to(group):
        for route in ROUTES.values():
            route(group)
            with pytest.raises(InputError, match=r"test_confinement\.py:\d+ would reach rank"):
                route(world)
    # Nothing was sent, so the group is as good as before.
    for route in ROUTES.values():
        route(world)


def the_error_names_the_line_and_global_ranks(group):
    with pytest.raises(InputError) as caught, confined_to(group):
        dist.all_reduce(ones(1))
    inside, outside = {
        (0, 1): ("ranks 0, 1", "ranks 2, 3"),
        (2, 3): ("ranks 2, 3", "ranks 0, 1"),
        (0,): ("rank 0", "ranks 1-3"),
        (1, 2, 3): ("ranks 1-3", "rank 0"),
    }[tuple(dist.get_process_group_ranks(group))]
    assert str(caught.value).startswith(
        f"On rank {dist.get_rank()}, allreduce at {__file__}:{caught.tb.tb_lineno} would reach {outside}, "
        f"but this block is confined to {inside}."
    )


def a_message_on_a_larger_group_is_judged_by_its_peer(group):
    world, members, mail = world_like(group), dist.get_process_group_ranks(group), torch.zeros(1)
    outsider = min(set(range(4)) - set(members))
    with confined_to(group):
        for message in (dist.send, dist.recv):
            with pytest.raises(InputError, match=f"would reach rank {outsider},"):
                message(mail, outsider, world)
        with pytest.raises(InputError, match="would reach rank"):
            dist.recv(mail, None, world)
        if group.rank() == 1:
            dist.send(torch.ones(1), members[0], world)
        elif group.rank() == 0 and len(members) > 1:
            dist.recv(mail, members[1], world)
            assert mail == 1


def backward_and_other_threads_are_covered(group):
    world, x = world_like(group), ones(2).requires_grad_()
    x.register_hook(lambda grad: dist.all_reduce(grad, group=world))
    with confined_to(group), concurrent.futures.ThreadPoolExecutor(1) as pool:
        with pytest.raises(InputError, match="would reach"):
            (2 * x).sum().backward()
        with pytest.raises(InputError, match="would reach"):
            pool.submit(dist.barrier, world).result()


def compiled_code_is_covered(group):
    world = world_like(group)
    total = torch.compile(lambda x: functional.all_reduce(x, "sum", world) + 1, backend="aot_eager")
    assert total(ones(1)) == 5
    with pytest.raises(InputError, match="would reach"), confined_to(group):
        total(ones(1))


def blocks_nest_with_each_other_and_with_the_recorder_of_sums(group):
    with confined_to(dist.group.WORLD), record_native_sums() as sums:
        with pytest.raises(InputError), confined_to(group), confined_to(dist.group.WORLD):
            dist.barrier()
        dist.all_reduce(x := ones(1))
    assert x == 4 and len(sums) == 1


CHECKS = [
    each_route_works_inside_and_is_stopped_outside,
    the_error_names_the_line_and_global_ranks,
    a_message_on_a_larger_group_is_judged_by_its_peer,
    backward_and_other_threads_are_covered,
    compiled_code_is_covered,
    blocks_nest_with_each_other_and_with_the_recorder_of_sums,
]


@pytest.fixture(scope="module")
def outcomes():
    return run_on_ranks(check_each, 4, CHECKS)


@on_each_mesh(CHECKS)
def test_confinement(outcomes, key):
    assert_passed(outcomes, key)


@pytest.mark.gpu
def test_every_check_passes_on_cuda_tensors(outcomes):
    for key in outcomes[0]:
        assert_passed(outcomes, key)
