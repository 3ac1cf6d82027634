"""Deterministic code replays, and planted faults are caught."""

import itertools
import random
import threading
import time

import numpy
import pytest
import torch
import torch.distributed as dist

from megatron_det.compat import stack
from megatron_det.numerics.ordered_sum import revealing_data
from megatron_det.testing import (
    STRESSORS,
    BitMismatch,
    assert_replays,
    assert_same_bytes,
    competing_streams,
    delays,
    poisoned_memory,
    shifted_allocations,
)

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def differing(*args, **kwargs):
    with pytest.raises(BitMismatch) as caught:
        assert_replays(*args, **kwargs)
    return {difference.name: difference for difference in caught.value.differences}


def test_an_order_dependent_sum_is_caught():
    def total(parts):
        return sum(parts[index] for index in random.SystemRandom().sample(range(32), 32))

    assert list(differing(total, (revealing_data((32, 64), torch.float32, 0),), runs=3)) == ["output"]


def test_an_unseeded_draw_is_caught():
    assert list(differing(lambda: numpy.random.default_rng().random(4))) == ["output"]


def test_a_negative_zero_for_a_zero_is_caught():
    signs = iter([1.0, -1.0])
    found = differing(lambda x: x * next(signs), (torch.zeros(3),))
    assert (found["output"].count, found["output"].ulps) == (3, 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "allocate", [lambda x: torch.empty_like(x), lambda x: x.new_empty(8), lambda x: torch.empty(8).to(x)]
)
def test_a_read_of_uninitialised_memory_is_caught(allocate, device):
    def forgets_the_last(x):
        scratch = allocate(x)
        scratch[:-1] = x[:-1]
        return scratch

    found = differing(forgets_the_last, (torch.ones(8, device=device),), stressors=[poisoned_memory])
    assert (found["output"].index, found["output"].count) == ((7,), 1)


@pytest.mark.parametrize("device", DEVICES)
def test_poison_reaches_what_is_allocated_in_cpp(device):
    torch.zeros(4096, device=device)  # leaves a free block in a caching allocator
    with poisoned_memory():
        assert torch.ops.aten.empty([4096], device=torch.device(device)).isnan().all()


def test_poison_nests_and_is_undone():
    real = torch.empty
    with poisoned_memory(1):
        with poisoned_memory(0):
            assert not torch.empty(4).any()
        assert torch.empty(4).isnan().all()
    assert torch.empty is real


def test_a_result_that_depends_on_addresses_is_caught():
    def address():
        return torch.empty(1000).data_ptr()

    assert "output" in differing(address, stressors=[shifted_allocations], runs=8)


def test_a_fault_in_backward_alone_is_caught():
    def drifts(x):
        y = x * 2
        y.register_hook(lambda grad: grad * next(factors))
        return y

    factors = iter([1.0, 1.0 + 2**-22])
    assert list(differing(drifts, (torch.ones(4, requires_grad=True),))) == ["args[0].grad"]
    assert "args[0].grad" not in assert_replays(drifts, (torch.ones(4, requires_grad=True),), backward=False)


def test_a_fault_in_a_late_run_is_caught():
    values = iter([1, 1, 1, 2])
    with pytest.raises(BitMismatch, match="run 4 of"):
        assert_replays(lambda: next(values), runs=4)


def test_an_in_place_kernel_is_compared_by_its_inputs_which_the_caller_keeps():
    x, steps = torch.zeros(3), itertools.count()
    assert assert_replays(lambda x: x.add_(1) is None, (x,))["args[0]"].tolist() == [1, 1, 1]
    assert list(differing(lambda out: out.fill_(next(steps)) is None, kwargs={"out": x})) == ["kwargs['out']"]
    assert not x.any()


def test_copies_keep_strides_aliasing_and_attributes():
    base = torch.arange(12.0).view(3, 4)
    base.main_grad = torch.zeros(3)

    def look(whole, column, again):
        column.zero_()
        whole.main_grad.add_(1)
        return whole[:, 1].sum(), column.stride(), whole is again

    found = assert_replays(look, (base, base[:, 1], base))
    assert (found["output[0]"], found["output[1][0]"], found["output[2]"]) == (0, 4, True)
    assert found["args[0].main_grad"].tolist() == [1, 1, 1] and not base.main_grad.any()


@pytest.mark.parametrize("device", DEVICES)
def test_a_module_with_dropout_and_running_statistics_replays_under_every_stressor(device):
    layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout()
    module, x = torch.nn.Sequential(*layers).to(device), torch.randn(8, 4, device=device)
    found = assert_replays(module, (x,), runs=4, stressors=STRESSORS)
    assert found["1.num_batches_tracked"] == 1 and found["0.weight.grad"].any()
    assert "modules[0].0.weight.grad" in assert_replays(lambda: module(x), modules=[module])
    # Hidden in a closure, it is not restored.
    assert differing(lambda: (module(x), layers[1].running_mean)).keys() == {"output[1]"}


def test_reset_is_called_before_each_run():
    seen = []
    assert differing(lambda: seen.append(1) or len(seen))
    assert assert_replays(lambda: seen.append(1) or len(seen), reset=seen.clear) == {"output": 1}


@pytest.mark.ranks(1)
def test_every_generator_is_restored():
    from megatron.core import tensor_parallel

    tensor_parallel.model_parallel_cuda_manual_seed(1, tp_rank=0, ep_rank=0, etp_rank=0)

    def draw():
        with tensor_parallel.get_cuda_rng_tracker().fork():
            tracked = torch.rand(2, device=stack.device())
        return (
            random.random(),
            numpy.random.rand(),
            torch.rand(2),
            torch.rand(2, device=stack.device()),
            tracked,
        )

    first, second = assert_replays(draw, runs=3), assert_replays(draw)
    assert not any(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.ranks(4, backend="det_gloo")
def test_delays_expose_a_sum_in_order_of_arrival_and_not_one_in_fixed_order():
    def in_order_of_arrival(x):
        parts = [None] * 4
        dist.all_gather_object(parts, (time.monotonic(), x))
        return sum(part for _, part in sorted(parts, key=lambda part: part[0]))

    x = revealing_data((256,), torch.float32, dist.get_rank())
    assert "output" in differing(in_order_of_arrival, (x,), runs=20, stressors=[delays])
    assert_replays(dist.all_reduce, (x,), runs=20, stressors=[delays])


@pytest.mark.gpu
def test_atomic_adds_are_caught_beside_a_competing_stream():
    values = revealing_data((2**20,), torch.float32, 0).cuda()
    bins = torch.arange(2**20, device="cuda") % 64
    enabled = torch.are_deterministic_algorithms_enabled()

    def histogram():
        return torch.zeros(64, device="cuda").index_add_(0, bins, values)

    try:
        torch.use_deterministic_algorithms(False)
        assert "output" in differing(histogram, runs=4, stressors=[competing_streams])
        torch.use_deterministic_algorithms(True)
        assert_replays(histogram, stressors=[competing_streams])
    finally:
        torch.use_deterministic_algorithms(enabled)


def test_stressors_change_no_bit_and_leave_no_thread_after_an_error():
    x, threads = torch.randn(33), threading.active_count()
    random_state = torch.get_rng_state()
    stressed = assert_replays(torch.nn.functional.dropout, (x,), stressors=STRESSORS)
    torch.set_rng_state(random_state)
    assert_same_bytes(stressed["output"], torch.nn.functional.dropout(x))
    divisors = iter([1, 0])
    with pytest.raises(ZeroDivisionError):
        assert_replays(lambda: 1 / next(divisors), stressors=STRESSORS)
    assert threading.active_count() == threads


def test_a_replay_that_would_prove_nothing_is_refused():
    with pytest.raises(ValueError, match="runs=1"):
        assert_replays(torch.rand, (2,), runs=1)
    with pytest.raises(ValueError, match="nothing was compared"):
        assert_replays(lambda: None)
    with pytest.raises(TypeError, match=r"such as \(x,\)"):
        assert_replays(torch.sin, torch.ones(2))
