"""`halo_exchange` gives each rank its window of the whole tensor, and talks to its own group only."""

import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import megatron_det
from megatron_det import confined_to, halo_exchange
from megatron_det.collectives import is_fixed_order
from megatron_det.compat import stack
from megatron_det.errors import InputError
from megatron_det.numerics.ordered_sum import revealing_data
from megatron_det.testing import STRESSORS, assert_replays, assert_same_bytes, run_on_ranks

from .meshes import assert_passed, check_each, on_each_mesh, own_group
from .reference import OVER_NCCL


def data(group, shape, salt=0, dtype=torch.float32):
    """The same on the ranks of a group, and different in each group."""
    seed = 100 * dist.get_global_rank(group, 0) + salt
    return revealing_data(tuple(shape), dtype, seed).to(stack.device())


def one_process(whole, lengths, before, after, dim):
    """Every rank's result."""
    padded = F.pad(whole.movedim(dim, -1), (before, after)).movedim(-1, dim)
    starts = [sum(lengths[:rank]) for rank in range(len(lengths))]
    return [padded.narrow(dim, start, before + n + after) for start, n in zip(starts, lengths, strict=True)]


def windows_and_gradients_match_one_process(group):
    chance, rank = random.Random(0), group.rank()
    for salt in range(25):
        lengths = [chance.randint(1, 5) for _ in range(group.size())]
        before, after = (chance.randint(0, min(lengths)) for _ in "ab")
        shape, dim = [2, 3, 2], chance.randint(-3, 2)
        shape[dim] = sum(lengths)
        whole = data(group, shape, salt, chance.choice([torch.float32, torch.bfloat16])).requires_grad_()
        expected = one_process(whole, lengths, before, after, dim)
        # Small integers, whose sum is exact in any order.
        grads = [(data(group, e.shape, n).view(torch.int32) % 16).to(e.dtype) for n, e in enumerate(expected)]
        torch.autograd.backward(expected, grads)
        mine = whole.detach().split(lengths, dim)[rank].requires_grad_()
        with confined_to(group):
            result = halo_exchange(mine, group, before if before == after else (before, after), dim)
            result.backward(grads[rank])
        assert_same_bytes((result, mine.grad), (expected[rank], whole.grad.split(lengths, dim)[rank]))


def gradients_add_own_then_previous_then_next(group):
    rank, size = group.rank(), group.size()
    grads = [data(group, (3, 256), salt) for salt in range(size)]
    mine = torch.zeros(1, 256, device=stack.device(), requires_grad=True)
    halo_exchange(mine, group, 1, 0).backward(grads[rank])
    terms = [grads[rank][1], *([grads[rank - 1][2]] if rank else []), *(g[0] for g in grads[rank + 1 :][:1])]
    assert_same_bytes(mine.grad[0], sum(terms[1:], terms[0]))
    assert len(terms) < 3 or not torch.equal(mine.grad[0], terms[0] + terms[2] + terms[1])


def convolve(x, weight, group):
    halo_exchange(x.detach() * 3, group, 1, -1)  # unused here, but a neighbour could be waiting for it
    return F.conv1d(megatron_det.halo_exchange(x, group, 2, -1), weight)


def check_convolution(group, function):
    whole = (data(group, (2, 3, 4 * group.size())).view(torch.int32) % 16).double().requires_grad_()
    weight = torch.arange(45.0, device=stack.device()).double().view(3, 3, 5).requires_grad_()
    expected = F.conv1d(whole, weight, padding=2)
    whole_grad, weight_grad = torch.autograd.grad(expected.square().sum(), (whole, weight))
    mine = whole.detach().split(4, -1)[group.rank()].contiguous().requires_grad_()
    with confined_to(group):
        result = function(mine, weight, group)
        result.square().sum().backward()
        megatron_det.all_reduce(weight.grad, group=group)
    for found, reference in ((result, expected), (mine.grad, whole_grad)):
        torch.testing.assert_close(found, reference.split(4, -1)[group.rank()], rtol=1e-12, atol=1e-6)
    torch.testing.assert_close(weight.grad, weight_grad, rtol=1e-12, atol=1e-6)


def a_split_convolution_matches_one_process(group):
    check_convolution(group, convolve)


def a_compiled_convolution_uses_the_group_of_each_call(group):
    # One compiled function serves each group in turn. A graph that kept an earlier one would be caught.
    check_convolution(group, torch.compile(convolve, backend="aot_eager", fullgraph=True))


def the_compiler_keeps_an_exchange_whose_result_is_unused(group):
    if not is_fixed_order(group) or group.size() == 1:
        return
    sent = []

    class Sends(megatron_det.collectives.Observer):
        def issued(self, operation):
            sent.extend(tensor.size(-1) for tensor in operation.inputs if operation.name == "send")

    with megatron_det.collectives.observe(Sends()):
        a_compiled_convolution_uses_the_group_of_each_call(group)
    assert sent[0] == 1 and set(sent) == {1, 2}


def it_replays_under_stress_and_has_a_second_derivative(group):
    def second(x):
        (grad,) = torch.autograd.grad(halo_exchange(x, group, 1, 0).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.sum(), x)[0]

    x = data(group, (2, 8), group.rank()).requires_grad_()
    assert_replays(halo_exchange, (x, group, 2, 0), stressors=STRESSORS)
    # Twice the number of windows that hold each slice.
    copies = [1 + (group.rank() > 0), 1 + (group.rank() < group.size() - 1)]
    assert second(x)[:, 0].tolist() == [2 * count for count in copies]


def a_pending_receive_does_not_take_an_edge(group):
    if group.size() == 1:
        return
    rank, size, mail = group.rank(), group.size(), torch.zeros(1)
    pending = dist.irecv(mail, group=group, group_src=(rank - 1) % size)
    result = halo_exchange(torch.tensor([1.0 + rank]), group, (1, 0), 0)
    dist.send(torch.tensor([-1.0]), group=group, group_dst=(rank + 1) % size)
    pending.wait()
    assert (result.tolist(), mail.tolist()) == ([rank, rank + 1], [-1])


def mistakes_are_refused_before_anything_is_sent(group):
    x = torch.zeros(3)
    for arguments, message in (
        ((group, 4, 0), "holds 3 slices"),
        ((group, (0, -1), 0), "a width from 0"),
        ((group, 1, 1), "dim=1"),
        ((None, 1, 0), "group.WORLD"),
        ((dist.GroupMember.NON_GROUP_MEMBER, 1, 0), "is not in this group"),
    ):
        with pytest.raises(InputError, match=message):
            halo_exchange(x, *arguments)


CHECKS = [
    windows_and_gradients_match_one_process,
    gradients_add_own_then_previous_then_next,
    a_split_convolution_matches_one_process,
    a_compiled_convolution_uses_the_group_of_each_call,
    the_compiler_keeps_an_exchange_whose_result_is_unused,
    it_replays_under_stress_and_has_a_second_derivative,
    a_pending_receive_does_not_take_an_edge,
    mistakes_are_refused_before_anything_is_sent,
]


@pytest.fixture(scope="module")
def outcomes():
    return run_on_ranks(check_each, 4, CHECKS)


@on_each_mesh(CHECKS)
def test_halo(outcomes, key):
    assert_passed(outcomes, key)


@pytest.mark.gpu
def test_every_check_passes_on_cuda_tensors(outcomes):
    for key in outcomes[0]:
        assert_passed(outcomes, key)


def twice(x, group):
    return halo_exchange(halo_exchange(x, group, 1, 0), group, (2, 0), 0)


@pytest.mark.ranks(4)
def test_inductor_gives_the_bits_of_eager_mode():
    group = own_group("uneven", "det_gloo")
    if dist.get_rank():
        x = data(group, (2, 64), group.rank()).requires_grad_()
        with confined_to(group):
            compiled = assert_replays(torch.compile(twice, fullgraph=True), (x, group))
        eager = assert_replays(twice, (x, group))
        assert_same_bytes(compiled, eager)


@pytest.mark.gpu
@pytest.mark.ranks(4, backend="nccl", env=OVER_NCCL)
@pytest.mark.parametrize("backend", ["nccl", "det_nccl"])
def test_on_nccl(backend):
    group = own_group("uneven", backend)
    for check in CHECKS[:4]:
        check(group)
