"""A reference layout's bits on any smaller number of ranks."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_det.errors import DeterminismError, InputError
from megatron_det.invariance.passes import split_calls
from megatron_det.invariance.reference import Launch, ReferenceLayout, normalise
from megatron_det.records.run import load_run
from megatron_det.testing import run_on_ranks

from ..trace import faults
from ..trainer.runs import DROPOUT, OVERLAP, PP2, SHARDED, VPP, steps, train, train_each

BASE = f"{DROPOUT} --clip-grad 0.5 --num-layers 2 --hidden-size 16 --num-attention-heads 2 --seq-length 8 "
BASE += "--micro-batch-size 1 --global-batch-size 12"
BUCKETS = "--overlap-grad-reduce --ddp-bucket-size 2000"
EXPERTS = "--num-experts 4 --moe-aux-loss-coeff 0.1 --disable-bias-linear --train-iters 2"
GLOBAL_LOSS = f"{EXPERTS} --moe-router-load-balancing-type global_aux_loss"
EP2 = "--expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall"
FAULTY = "decoder.layers.1.self_attention.linear_proj"
RECOMPUTE = "--recompute-granularity full"
# Model: its flags, and its layouts as ranks and flags. Each is compared with the first.
FAMILIES = {
    "dp6": (
        "--reference-layout dp=6",
        [(6, BUCKETS), (4, SHARDED), (3, OVERLAP), (1, ""), (6, f"{PP2} {BUCKETS}")],
    ),
    "pipelined": (
        "--reference-layout dp=3 --bf16 --num-layers 4 --train-iters 3",
        [(6, f"{VPP} {OVERLAP}"), (3, SHARDED), (4, f"{VPP} {OVERLAP}"), (2, f"{PP2} {RECOMPUTE}")],
    ),
    "uneven": ("--reference-layout dp=4 --global-batch-size 7 --train-iters 2", [(4, ""), (3, ""), (2, PP2)]),
    "experts": (
        f"--reference-layout dp=4,ep=2 {GLOBAL_LOSS} {EP2}",
        [(4, OVERLAP), (2, RECOMPUTE), (4, PP2)],
    ),
    "only-ep": (f"--reference-layout ep=2 {EXPERTS} {EP2}", [(2, ""), (6, SHARDED), (4, PP2)]),
    "only-dp": (f"--reference-layout dp=3 {EXPERTS}", [(3, OVERLAP), (1, ""), (4, PP2)]),
    "plain-global-loss": (f"--layout-invariant {GLOBAL_LOSS}", [(1, ""), (3, SHARDED), (4, PP2)]),
}
STILL = "--hidden-dropout 0 --attention-dropout 0 --train-iters 2"
# The same weights and batches in Megatron's default mode, on the first layout of a family.
ORDINARY = {"dp6": "", "experts": f"{GLOBAL_LOSS} {EP2}", "only-dp": EXPERTS}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    plans = {ranks: {} for ranks in (1, 2, 3, 4, 6)}
    for family, (model, layouts) in FAMILIES.items():
        for index, (ranks, flags) in enumerate(layouts):
            plans[ranks][f"{family}-{index}"] = f"{model} {flags}"
    for family, flags in ORDINARY.items():
        model, [(ranks, _), (fewer, _), *_] = FAMILIES[family]
        plans[ranks][f"{family}-ordinary"] = f"{flags} {STILL}"
        plans[fewer][f"{family}-still"] = f"{model} {STILL}"
    plans[1] |= {
        "dp2": "--reference-layout dp=2 --train-iters 1",
        "plain": "--layout-invariant --train-iters 1",
    }
    for ranks, plan in plans.items():
        outcomes = run_on_ranks(
            train_each, ranks, {n: f"{BASE} {f}" for n, f in plan.items()}, folder, timeout=580
        )
        assert outcomes[0] == {name: [] for name in plan}
    return lambda name: steps(folder / name)


@pytest.mark.parametrize(
    ("family", "layout"),
    [(family, n) for family, (_, layouts) in FAMILIES.items() for n in range(1, len(layouts))],
)
def test_every_layout_gives_the_bits_of_the_first(runs, family, layout):
    assert runs(f"{family}-0")[0]["grad-norm"] > 0.5
    assert runs(f"{family}-{layout}") == runs(f"{family}-0")


def test_another_reference_layout_gives_other_bits(runs):
    assert len(runs("dp6-0")) == 20
    assert len({runs(name)[0]["state"] for name in ("dp6-0", "dp2", "plain")}) == 3


@pytest.mark.parametrize("family", ORDINARY)
def test_a_replay_agrees_with_default_mode_at_the_reference_layout(runs, family):
    for ours, ordinary in zip(runs(f"{family}-still"), runs(f"{family}-ordinary"), strict=True):
        assert ours["state"] != ordinary["state"]
        for metric in ("lm loss", "grad-norm", "params-norm"):
            assert ours[metric] == pytest.approx(ordinary[metric], rel=2e-6)


def test_a_resume_takes_the_reference_layout_from_its_checkpoint(runs, tmp_path):
    flags = f"{BASE} --run-dir {tmp_path}/run --save {tmp_path}/s --load {tmp_path}/s"
    for ranks, more in [
        (6, "--reference-layout current --exit-interval 2"),
        (4, f"--reference-layout current --exit-interval 4 {SHARDED}"),
        (2, f"--layout-invariant {PP2}"),
    ]:
        assert run_on_ranks(train, ranks, f"{flags} {more}")[0] == []
    assert steps(tmp_path / "run") == runs("dp6-0")
    assert load_run(tmp_path / "run").header["arguments"]["reference_layout"] == "dp=6,tp=1,ep=1"


def _traced(flags, faulty):
    from megatron_det.trainer.trainer import Trainer

    from ..trainer.runs import arguments

    trainer = Trainer(arguments(f"{BASE} {FAMILIES['experts'][0]} --trace {flags}"))
    calls, mine = itertools.count(), list(trainer.run.invariance.microbatches)

    def in_microbatch_6(*call):
        if faulty and mine[next(calls) % len(mine)] == 6:
            faults.nudge_output(*call)

    faults.find(trainer.model, FAULTY).register_forward_hook(in_microbatch_6)
    trainer.start()
    trainer.run.step(1, trainer.step())
    trainer.close()


def _replays(folder):
    _traced(f"--run-dir {folder}/replay", False), _traced(f"--run-dir {folder}/faulty", True)


def test_a_replays_trace_pairs_with_the_production_runs(tmp_path):
    run_on_ranks(_traced, 4, f"--run-dir {tmp_path}/production", False)
    run_on_ranks(_replays, 2, tmp_path)
    sound, faulty = (
        faults.compare(tmp_path / "production", tmp_path / name) for name in ("replay", "faulty")
    )
    assert sound.identical and sound.origin is None, str(sound)
    assert (faulty.origin.module, faulty.origin.microbatch) == (FAULTY, 6), str(faulty)


def _bytes_sent_and_held(flags):
    import torch

    from megatron_det.collectives import Observer, observe
    from megatron_det.trainer.trainer import Trainer

    from ..trainer.runs import arguments

    class Sums(Observer):
        def issued(self, operation):
            sent.extend(each.nbytes for each in operation.inputs if each.numel() > 100)

    sent, trainer = [], Trainer(arguments(f"{BASE} {flags}"))
    with observe(Sums()):
        trainer.step()
    types = {bucket.grad_data.dtype for bucket in trainer.model[0].bucket_groups[0].buckets}
    trainer.close()
    return sum(sent), types == {torch.float32}


def _costs():
    variants = ("--deterministic-collectives", "--reference-layout current", "--reference-layout dp=6")
    return [[_bytes_sent_and_held(f"{variant} {layout}") for variant in variants] for layout in ("", PP2)]


def test_at_the_reference_layout_gradients_stay_fp32_and_nothing_more_is_sent():
    for ordinary, current, replay in run_on_ranks(_costs, 4)[0]:
        assert current == ordinary and replay[0] > current[0] and not replay[1]


@pytest.mark.parametrize(
    ("text", "launch", "message"),
    [
        ("dp=2", {"dp": 4}, "at most 2 data-parallel ranks.*fewer"),
        ("dp=16", {}, "needs a microbatch for each"),
        ("dp=4,ep=2", {"dp": 4, "ep": 4}, "an EP size that divides 2"),
        ("dp=3,ep=2", {"dp": 2, "ep": 2}, "multiples of 2"),
    ],
)
def test_a_launch_that_cannot_give_the_bits_is_refused(text, launch, message):
    with pytest.raises(DeterminismError, match=message):
        ReferenceLayout.for_launch(text, Launch(**{"microbatches": 12, "dp": 1, **launch}))


def test_the_flag_has_one_spelling_and_refuses_nonsense():
    assert (normalise(" EP = 2, dp=8"), normalise("Current ")) == ("dp=8,ep=2", "current")
    for text in ("", "dp=0", "dp=2,dp=2", "pp=2", "dp=2,", "8", "current,dp=2"):
        with pytest.raises(InputError, match="not a reference layout"):
            normalise(text)


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 30), st.integers(1, 4))
def test_each_microbatch_is_run_once_and_a_virtual_rank_is_never_cut(ranks, virtual, more, multiple):
    layout = ReferenceLayout(dp=max(ranks, virtual))
    shares = [layout.share(rank, ranks, layout.dp + more) for rank in range(ranks)]
    assert sorted(n for share in shares for each in share for n in each) == list(range(layout.dp + more))
    lengths = [len(each) for each in shares[0]]
    calls = split_calls(lengths, multiple)
    ends = {sum(lengths[:n]) for n in range(len(lengths) + 1)}
    assert {sum(calls[:n]) for n in range(len(calls) + 1)} <= ends and sum(calls) == sum(lengths)
    assert not any(count % multiple for count in calls[:-1]) and calls[-1] >= min(multiple, sum(lengths))
