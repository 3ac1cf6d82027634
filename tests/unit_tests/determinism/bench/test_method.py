"""The benchmark's arithmetic and scheduling, on made-up times."""

import collections
import itertools
import random
import threading

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from megatron_det.bench import plan
from megatron_det.bench.interleaving import Interleaving, order_of
from megatron_det.bench.summary import paired_ratio, summarise
from megatron_det.cli import main
from megatron_det.guarantee import Guarantee
from megatron_det.trainer import arguments


@pytest.mark.parametrize("jobs", range(2, 7))
def test_each_job_has_each_place_and_each_predecessor_equally_often(jobs):
    orders = [order_of(number, jobs) for number in range(2 * jobs)]
    assert all(sorted(order) == list(range(jobs)) for order in orders)
    places = collections.Counter(pair for order in orders for pair in enumerate(order))
    neighbours = collections.Counter(pair for order in orders for pair in itertools.pairwise(order))
    assert (len(places), set(places.values())) == (jobs * jobs, {2})
    assert (len(neighbours), set(neighbours.values())) == (jobs * (jobs - 1), {2})


@pytest.mark.parametrize(("jobs", "ranks"), [(2, 1), (3, 2), (4, 3)])
def test_only_one_job_works_at_a_time(jobs, ranks):
    store, seen, counts = dist.HashStore(), [], (5, 0, 2)

    def rank(job):
        turns = Interleaving(store, job, jobs, ranks)
        for count in counts:
            for _ in turns.rounds(count):
                seen.append(job)
                threading.Event().wait(random.random() / 500)
                seen.append(job)

    threads = [threading.Thread(target=rank, args=(job,), daemon=True) for job in [*range(jobs)] * ranks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    turns = [job for count in counts for number in range(count) for job in order_of(number, jobs)]
    assert seen == [job for job in turns for _ in range(2 * ranks)]


@given(st.lists(st.floats(0.01, 100), min_size=7, max_size=40))
def test_drift_and_one_stall_leave_the_ratio_alone(default):
    other = [1.25 * time for time in default]
    other[0] *= 50
    assert paired_ratio(default, other).value == pytest.approx(1.25)


@pytest.mark.parametrize("rounds", [3, 6, 12, 40])
def test_the_interval_holds_the_true_ratio_as_often_as_it_claims(rounds):
    chance, trials, hits = random.Random(rounds), 1000, 0
    for _ in range(trials):
        default, other = ([scale * chance.paretovariate(3) for _ in range(rounds)] for scale in (1, 1.1))
        ratio = paired_ratio(default, other)
        hits += ratio.low <= 1.1 <= ratio.high
    assert hits / trials == pytest.approx(ratio.confidence, abs=0.03)
    assert (ratio.confidence >= 0.95) == (rounds >= 6)


def _rank(seconds, profiles=(), held=0):
    memory = {"held_bytes": held, "peak_bytes": held + 50, "scratch_bytes": 0}
    return {"seconds": seconds, "parameters": 10, "profiles": profiles, **memory}


def _rows(default, *others, limit=1.35, portable_cpu=False):
    variants = plan.choose_variants([Guarantee.MODE], trace=False, portable_cpu=portable_cpu)
    return summarise(plan.Plan(variants, {}, 1, 1, 1, 1), {"dense": [default, *others]}, limit, top=2)


@pytest.mark.parametrize(("limit", "holds"), [(1.49, False), (1.5, True)])
def test_the_slowest_rank_decides_the_gate(limit, holds):
    (row,) = _rows([_rank([2.0]), _rank([1.0])], [_rank([1.0]), _rank([3.0], held=80)], limit=limit)
    assert (row.ratio.value, row.holds) == (1.5, holds)
    assert row.extra_bytes_per_parameter == {"held": 8, "peak": 8}


def test_the_portable_profile_is_reported_and_not_gated():
    rows = _rows([_rank([1.0])], [_rank([1.0])], [_rank([4.0])], portable_cpu=True)
    assert [(row.ratio.value, row.holds) for row in rows] == [(1, True), (4, None)]


def test_the_leaderboard_ranks_what_costs_extra_in_every_profile():
    default = [("op", "mm", 9.0, 4), ("op", "add", 1.0, 2), ("op", "faster", 2.0, 1)]
    usual = [("op", "mm", 9.0, 4), ("op", "add", 2.0, 3), ("op", "faster", 1.0, 1), ("op", "sort", 3.0, 1)]
    stalled = [*usual, ("op", "mm", 50.0, 0), ("op", "once", 40.0, 1)]
    (row,) = _rows([_rank([1.0], [default])], [_rank([1.0], [stalled, usual])])
    found = [(each.name, each.extra_seconds, each.calls, each.default_calls) for each in row.leaderboard]
    assert found == [("sort", 3, 1, 0), ("add", 1, 3, 2)]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("recipe", plan.RECIPES)
def test_variants_differ_in_their_guarantee_alone_and_flags_override_the_recipe(recipe, device):
    overrides = ["--num-layers", "6", "--pipeline-model-parallel-size", "3"]
    variants = plan.choose_variants([], trace=False, portable_cpu=False)
    flags = [arguments.complete(plan.trainer_flags(recipe, overrides, v, device, 6), 6) for v in variants]
    assert list(map(Guarantee.of, flags)) == list(Guarantee)
    differing = {
        name for each in flags for name, value in vars(each).items() if value != vars(flags[0])[name]
    }
    assert differing == {level.attribute for level in Guarantee if level}
    assert (flags[0].num_layers, bool(flags[0].num_experts)) == (6, recipe == "moe")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-ratio 5%", "such as 1.05"),
        ("--max-ratio nan", "such as 1.05"),
        ("--rounds 0", "not in the range"),
        ("--recipe sparse", "dense"),
        ("--no-such-flag", "unrecognized"),
        ("--save folder", "--save has no use"),
        ("--step-range step", "needs --nvtx-sum"),
        ("--hidden-size 33", "must be a multiple"),
        ("--nproc 3 --recipe dense --reference-layout dp=2", "cannot run as reference-layout"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2_before_any_rank_starts(flags, message, capsys):
    try:
        status = main(["bench", "step", *flags.split()])
    except SystemExit as exit:
        status = exit.code
    assert status == 2
    assert message in capsys.readouterr().err
