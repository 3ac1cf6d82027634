"""Loops on Megatron's schedules that no adapter knows. The ranks are forks, with examples/grpo.py's worker."""

import contextlib
import os
import re
import sys
import warnings
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import megatron_det
from megatron_det.cli import main
from megatron_det.collectives import backends, is_fixed_order
from megatron_det.numerics.ordered_sum import ordered_sum
from megatron_det.records.run import load_run
from megatron_det.testing import run_on_ranks
from megatron_det.testing.ranks import RankError

from ..collectives import strict
from ..integrations.test_examples import EXAMPLES
from ..trainer.runs import steps

pytestmark = pytest.mark.only_in("trainers")

COLLECTIVES, CURRENT = "--deterministic-collectives", "--reference-layout current"


def _worker(flags, dropout=0.1):
    sys.argv[1:], sys.path[:0] = [], [str(EXAMPLES)]
    warnings.simplefilter("error", megatron_det.DeterminismWarning)
    megatron_det.attach(*flags.split())
    import grpo

    return grpo, grpo.Worker(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), "env://", dropout)


def _train(flags, save=None, load=None, change=None, dropout=0.1):
    grpo, worker = _worker(flags, dropout)
    if change == "own split":
        megatron_det.data_parallel_ranks = lambda group: ([group.rank()], group.size())
    if change == "fusion":
        worker.policy.config.cross_entropy_loss_fusion = True
    if change == "a critic":
        critic, its_optimizer = grpo.trainable(grpo.build_model(dropout))
    found = []
    for rollout in range(worker.load(load) if load else 0, 4):
        samples = worker.generate(rollout)
        if (rollout, change) == (2, "a token"):
            samples[-1][0][-1] ^= 1
        if (rollout, change) == (2, "the reference"):
            worker.reference.output_layer.weight.data[0, 0] += 1e-3
        with grpo.on_the_host(critic[0]) if change == "a critic" else contextlib.nullcontext():
            found.append(worker.train(samples))
        if change == "a critic":
            actor = worker.model, worker.optimizer
            worker.model, worker.optimizer = critic, its_optimizer
            with grpo.on_the_host(actor[0][0]):
                worker.train(samples)
            worker.model, worker.optimizer = actor
        if save and rollout == 1:
            worker.save(save, 2)
    megatron_det.detach()
    return found


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    def run(ranks, flags, **options):
        folder = run.folder = tmp_path_factory.mktemp("run")
        given = [options.get(name) for name in ("save", "load", "change")]
        flags = flags and f"{flags} --run-dir {folder}"
        run.result = run_on_ranks(_train, ranks, flags, *given, options.get("dropout", 0.1), backend=None)
        return folder

    return run


@pytest.fixture(scope="module")
def job(train, tmp_path_factory):
    saved = str(tmp_path_factory.mktemp("job") / "saved")
    return train(3, CURRENT, save=saved), saved, train.result[0]


def test_the_record_has_the_loss_the_data_the_log_probabilities_and_the_settings(job):
    run = load_run(job[0])
    assert run.finished and list(run.steps) == [1, 2, 3, 4]
    for name in ("loss", "data", "forward-only", "grad-norm", "state"):
        assert len({line[name] for line in run.steps.values()}) == 4
    assert [line["grad-norm"] for line in run.steps.values()] == [norm for _, norm in job[2]]
    assert len({count for count, _ in job[2]}) > 1, "the number of microbatches must change"
    expected = {"hidden_size": 32, "lr": 1e-2, "data_parallel_size": 3, "seed": 1}
    assert {name: run.header["arguments"][name] for name in expected} == expected


def test_fewer_ranks_continue_dynamic_batches_from_the_checkpoint_with_the_same_bits(job, train):
    assert steps(train(1, CURRENT, load=job[1])) == steps(job[0])[2:]
    assert steps(train(2, "--reference-layout dp=3")) == steps(job[0])
    assert steps(train(1, CURRENT))[0]["state"] != steps(job[0])[0]["state"]


def test_a_replay_trains_as_plain_megatron_does(train):
    train(3, "", dropout=0.0)
    plain = train.result[0][0][1]
    assert steps(train(1, "--reference-layout dp=3", dropout=0.0))[0]["grad-norm"] == pytest.approx(
        plain, 1e-5
    )


def test_a_resume_goes_on_with_the_steps_numbers(train, tmp_path):
    whole = train(3, COLLECTIVES, save=str(tmp_path / "saved"), dropout=0.0)
    resumed = train(3, COLLECTIVES, load=str(tmp_path / "saved"), dropout=0.0)
    assert steps(resumed) == steps(whole)[2:] and main(["diff", str(whole), str(resumed)]) == 0


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("a token", "step 3 in forward-only-data.\nThe data differed"),
        ("the reference", "step 3 in forward-only.\nThe data was the same"),
    ],
)
def test_diff_says_first_whether_the_data_was_the_same(job, train, capsys, change, said):
    changed = train(1, "--reference-layout dp=3", change=change)
    assert main(["diff", str(job[0]), str(changed)]) == 1
    assert capsys.readouterr().out.startswith(f"The runs differ, first at {said}")


@pytest.mark.parametrize(
    ("flags", "change", "message"),
    [
        (
            "--reference-layout dp=3",
            "own split",
            "as 3 data-parallel ranks would, and this trainer splits it for 1",
        ),
        ("--reference-layout dp=3,tp=2", None, "needs TP=2, and this launch has 1"),
        ("--layout-invariant", None, "Pass --reference-layout current"),
        (COLLECTIVES, "fusion", "Set cross_entropy_loss_fusion=False."),
    ],
)
def test_what_cannot_hold_is_refused_before_the_first_step(train, flags, change, message):
    with pytest.raises(RankError, match=re.escape(message)):
        train(1, flags, change=change)
    assert not (train.folder / "steps.jsonl").exists()


def test_an_actor_and_a_critic_take_turns_on_the_device(job, train):
    lines = steps(train(3, CURRENT, change="a critic"))
    assert len({line["state"] for line in lines}) == 8 and lines[0]["state"] == steps(job[0])[0]["state"]
    assert steps(train(1, "--reference-layout dp=3", change="a critic")) == lines


def _in_order(terms):
    ordered_sum(terms.clone(), total := torch.empty(terms.size(1)))
    return total


def _held():
    process = psutil.Process()
    shared = [each.path for each in process.memory_maps() if "/dev/shm" in each.path or "memfd" in each.path]
    return process.num_threads(), process.num_fds(), len(shared)


def _cycles(folder):
    """As slime does, it wraps every group, and makes the default one again too, from a store that it keeps."""
    sys.path.insert(0, str(EXAMPLES))
    import reloadable_groups as groups

    groups.SMALLEST = 1
    _, worker = _worker(f"{COLLECTIVES} --run-dir {folder}")
    store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
    group, samples, held = worker.model[0].dp_group, [([1, 2, 3 + index], 1.0) for index in range(3)], []
    terms = torch.randn(3, 2**16, generator=torch.Generator().manual_seed(0))
    worker.train(samples)
    with groups.released():
        dist.destroy_process_group()
        dist.init_process_group("nccl", store=dist.PrefixStore("again", store), rank=rank, world_size=3)
    worker.train(samples)
    groups.made[:] = [each for each in groups.made if each[1] is group]
    for _ in range(100):
        with groups.released():
            assert not is_fixed_order(group)
        dist.all_reduce(total := terms[rank].clone(), group=group)
        assert is_fixed_order(group) and torch.equal(total, _in_order(terms))
        held.append(_held())
    worker.train(samples)
    megatron_det.detach()
    return held[10], held[-1], torch.equal(total, terms[2] + terms[1] + terms[0])


def test_groups_that_are_made_again_a_hundred_times_keep_their_order_and_leak_nothing(tmp_path):
    before = set(Path("/dev/shm").glob("*megatron*"))
    for early, late, has_another_order in run_on_ranks(_cycles, 3, tmp_path, backend=None):
        assert all(now <= then for then, now in zip(early, late, strict=True)), (early, late)
        assert not has_another_order
    assert set(Path("/dev/shm").glob("*megatron*")) <= before
    assert load_run(tmp_path).finished and len(steps(tmp_path)) == 3


def _on_both_devices():
    backends.register_stream_backend("det_both", ("cuda",), strict.StrictBackend, with_host=True)
    group, rank = dist.new_group(backend="det_both"), dist.get_rank()
    terms = torch.randn(3, 999, generator=torch.Generator().manual_seed(0))
    dist.all_reduce(total := terms[rank].clone(), group=group)
    dist.all_gather_object(ranks := [None] * 3, rank, group=group)
    calls = group.host.communicator.log.collectives, group.communicator.log.collectives
    dist.destroy_process_group(group)
    return (
        torch.equal(total, _in_order(terms)),
        torch.equal(total, terms[2] + terms[1] + terms[0]),
        ranks,
        calls,
    )


def test_a_backend_for_both_devices_orders_the_hosts_sums_too():
    assert run_on_ranks(_on_both_devices, 3) == [(True, False, [0, 1, 2], (3, 0))] * 3
