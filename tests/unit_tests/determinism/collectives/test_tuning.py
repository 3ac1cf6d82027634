"""Nothing about how a sum is carried out changes a bit, and its scratch stays in bounds."""

import random
import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_det.bench.collectives import peak_scratch
from megatron_det.collectives import scratch
from megatron_det.collectives.settings import (
    CHECK_VARIABLE,
    NODE_VARIABLE,
    SCRATCH_VARIABLE,
    SYMMETRIC_VARIABLE,
    Settings,
)
from megatron_det.compat import stack
from megatron_det.compat.torch.c10d import public
from megatron_det.errors import InputError
from megatron_det.testing import run_on_ranks

from . import strict
from .reference import expected_sum, operands, raw, tune

RANKS = 5
CASES = st.fixed_dictionaries(
    {
        "backend": st.sampled_from(["det_gloo", "det_strict"]),
        "ranks": st.integers(3, RANKS),
        "dtype": st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
        "average": st.booleans(),
        "share": st.integers(1, 120),
        "cuts": st.lists(st.integers(0, 600), max_size=3).map(sorted),
        "scratch": st.sampled_from([1500, 4000, 1 << 20]),
        "gather": st.sampled_from([0, 500, 1 << 20]),
        "check": st.booleans(),
        "seed": st.integers(0, 1000),
    }
)


def _changed_cases(cases):
    strict.register()
    groups = {
        (name, n): dist.new_group(range(n), backend=name)
        for name in ("det_gloo", "det_strict")
        for n in (3, 4, 5)
    }
    rank, changed = dist.get_rank(), []
    for case in (case for case in cases if rank < case["ranks"]):
        group, size, delays = (
            groups[case["backend"], case["ranks"]],
            case["ranks"],
            random.Random(case["seed"] + rank),
        )
        tune(group, scratch=case["scratch"], gather=case["gather"], check=case["check"])
        rows = operands(size, size * case["share"], case["dtype"], case["seed"])
        op = dist.ReduceOp.AVG if case["average"] else dist.ReduceOp.SUM
        mine = rows[rank].to(stack.device())
        whole, share, works = mine.clone(), mine.new_empty(case["share"]), []
        for bucket in whole.tensor_split(case["cuts"]):
            time.sleep(delays.random() * 0.004)
            works.append(dist.all_reduce(bucket, op, group, async_op=delays.random() < 0.5))
        public("reduce_scatter")(share, mine, op, group)
        for work in filter(None, works):
            work.wait()
        expected = expected_sum(rows, case["average"])
        if (raw(whole), raw(share)) != (raw(expected), raw(expected.view(size, -1)[rank])):
            changed.append(case)
    return changed


def test_chunks_buckets_algorithm_and_delays_never_change_a_bit():
    cases = []

    @settings(max_examples=60)
    @given(CASES)
    def draw(case):
        cases.append(case)

    draw()
    assert run_on_ranks(_changed_cases, RANKS, cases, env={NODE_VARIABLE: "2"}) == [[]] * RANKS


def _peaks():
    groups = [dist.new_group(backend=name) for name in ("det_gloo", "det_gloo")]
    if not stack.gpu_in_use():
        groups.append(dist.new_group(backend=strict.register()))
    peaks, size = {}, dist.get_world_size()
    for group in groups:
        for dtype in (torch.float32, torch.bfloat16):
            data, out = torch.zeros(size * 500_000, dtype=dtype), torch.zeros(500_000, dtype=dtype)
            calls = {
                "all_reduce": (dist.all_reduce, data[1:], dist.ReduceOp.AVG, group),
                "reduce": (dist.reduce, data, 0, dist.ReduceOp.SUM, group),
                "premul": (public("reduce_scatter"), out, data, dist._make_nccl_premul_sum(0.5), group),
                "list": (dist.reduce_scatter, out, list(data.chunk(size)), dist.ReduceOp.SUM, group),
            }
            if group.name() == "det_strict":
                piece = data[: (7 << 17) // dtype.itemsize // size * size]
                calls["one piece"] = (
                    public("reduce_scatter"),
                    out[: len(piece) // size],
                    piece,
                    dist.ReduceOp.SUM,
                    group,
                )
            for name, (call, *args) in calls.items():
                peaks[group.name(), dtype, name] = peak_scratch(
                    lambda f=call, a=args: f(*a), torch.device("cpu")
                )
    for work in [dist.all_reduce(data.clone(), group=group, async_op=True) for group in groups]:
        work.wait()
    return peaks, sum(map(len, scratch._idle))


@pytest.mark.parametrize(("ranks", "node"), [(3, "1"), (4, "2")])
def test_scratch_stays_within_the_configured_limit(ranks, node):
    env = {SCRATCH_VARIABLE: "1", NODE_VARIABLE: node}
    for peaks, kept in run_on_ranks(_peaks, ranks, backend="det_gloo", env=env):
        # The few bytes above the limit are scalars and the strict transport's headers.
        assert {case: peak for case, peak in peaks.items() if not 1 << 18 < peak <= (1 << 20) + 256} == {}
        assert 0 < kept <= 1 << 20


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        (SCRATCH_VARIABLE, "0"),
        (SCRATCH_VARIABLE, "64MB"),
        (CHECK_VARIABLE, "maybe"),
        (SYMMETRIC_VARIABLE, "maybe"),
        (NODE_VARIABLE, "0"),
        (NODE_VARIABLE, "8x"),
    ],
)
def test_an_unusable_setting_is_named(variable, value, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InputError, match=f"{variable}={value} .* Set it to"):
        Settings.from_environment()


def test_settings_take_the_usual_spellings(monkeypatch):
    monkeypatch.setenv(SCRATCH_VARIABLE, " 8 ")
    monkeypatch.setenv(CHECK_VARIABLE, "True")
    assert Settings.from_environment() == (8 << 20, True, None, True)
    assert Settings.from_environment(gpus=64).scratch_bytes == 8 << 20


def test_nccls_default_scratch_grows_with_the_group(monkeypatch):
    monkeypatch.delenv(SCRATCH_VARIABLE, raising=False)
    sizes = [Settings.from_environment(gpus).scratch_bytes >> 20 for gpus in (0, 2, 8, 64, 4096)]
    assert sizes == [64, 64, 128, 1024, 1024]
