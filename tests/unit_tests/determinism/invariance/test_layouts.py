"""One result on every layout, with dropout, clipping and tied embeddings."""

import pytest

from megatron_det.testing import run_on_ranks

from ..trainer.runs import DROPOUT, OVERLAP, PP2, SHARDED, TP2, VPP, steps, train, train_each

# Six microbatches: four ranks take unequal counts. The gradient norm starts above the clipping threshold.
BASE = f"{DROPOUT} --clip-grad 0.5 "
BASE += "--hidden-size 16 --num-attention-heads 2 --seq-length 8 --micro-batch-size 1 --global-batch-size 6"
PP4 = "--pipeline-model-parallel-size 4"
BUCKETS = "--overlap-grad-reduce --ddp-bucket-size 2000"
LONG = {
    "dp2": (2, ""),
    "dp3": (3, BUCKETS),
    "dp4": (4, ""),
    "dp6": (6, ""),
    "pp2": (2, PP2),
    "pp4": (4, PP4),
    "vpp": (2, VPP),
    "dp3-pp2": (6, PP2),
}
# Model: its flags, its steps, and its layouts as ranks and flags. Each is compared with "reference".
FAMILIES = {
    "gpt": (
        "",
        20,
        {
            "reference": (1, ""),
            "dp1-sharded": (1, SHARDED),
            **LONG,
            **{f"{name}-sharded": (ranks, f"{flags} {SHARDED}") for name, (ranks, flags) in LONG.items()},
        },
    ),
    "tp2": (TP2, 3, {"reference": (2, ""), "dp3": (6, SHARDED), "pp2": (4, PP2)}),
    "sequence-parallel": (
        f"{TP2} --sequence-parallel --num-layers 2",
        3,
        {"reference": (2, ""), "dp3": (6, SHARDED), "pp2": (4, f"{PP2} --recompute-granularity full")},
    ),
    "bf16": (
        "--bf16",
        3,
        {
            "reference": (1, ""),
            "dp4-overlap": (4, f"{OVERLAP} {BUCKETS}"),
            "dp3-vpp-overlap": (6, f"{OVERLAP} {VPP}"),
            "pp2-recompute": (2, f"{PP2} --recompute-granularity full --recompute-num-layers 2"),
            "dp2-pp2-selective": (4, f"{PP2} --recompute-activations"),
        },
    ),
    "moe": (
        "--num-experts 4 --moe-aux-loss-coeff 0.01 --num-layers 2 --untie-embeddings-and-output-weights",
        3,
        {"reference": (1, ""), "dp4": (4, SHARDED), "pp2": (2, PP2)},
    ),
}
# A fault can first show after many steps. These run them all, and the others three.
WHOLE = ("reference", "dp4-sharded", "vpp")
CASES = [
    (family, name) for family, (_, _, layouts) in FAMILIES.items() for name in layouts if name != "reference"
]
PLAIN = "--deterministic-collectives --hidden-dropout 0 --attention-dropout 0 --train-iters 3"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("invariance")
    plans = {ranks: {} for ranks in (1, 2, 3, 4, 6)}
    for family, (model, count, layouts) in FAMILIES.items():
        for name, (ranks, flags) in layouts.items():
            stop = "" if name in WHOLE else "--exit-interval 3"
            plans[ranks][f"{family}-{name}"] = (
                f"--layout-invariant --train-iters {count} {model} {flags} {stop}"
            )
    plans[1] |= {"plain-1": PLAIN, "invariant": f"{PLAIN} --layout-invariant"}
    plans[2] |= {"plain-2": f"{PLAIN} {PP2}"}
    plans[3] |= {"plain-3": PLAIN}
    for ranks, plan in plans.items():
        outcomes = run_on_ranks(
            train_each, ranks, {n: f"{BASE} {flags}" for n, flags in plan.items()}, folder, timeout=580
        )
        assert outcomes[0] == {name: [] for name in plan}
    return lambda name: steps(folder / name)


@pytest.mark.parametrize(("family", "layout"), CASES)
def test_every_layout_gives_one_result(runs, family, layout):
    reference = runs(f"{family}-reference")
    assert len(reference) == FAMILIES[family][1] and reference[0]["grad-norm"] > 0.5
    assert runs(f"{family}-{layout}") == reference[: None if layout in WHOLE else 3]


def test_without_the_flag_the_layouts_differ_even_with_no_dropout(runs):
    assert len({runs(f"plain-{ranks}")[-1]["state"] for ranks in (1, 2, 3)}) == 3


def test_the_result_is_the_ordinary_one_to_rounding(runs):
    for ours, ordinary in zip(runs("invariant"), runs("plain-1"), strict=True):
        for metric in ("lm loss", "grad-norm", "params-norm"):
            assert ours[metric] == pytest.approx(ordinary[metric], rel=1e-6)


@pytest.mark.parametrize(
    ("family", "launches"),
    [
        ("gpt", [(4, 10, ""), (3, 20, SHARDED)]),
        ("bf16", [(3, 1, OVERLAP), (2, 2, VPP), (4, 3, f"{PP2} {SHARDED}")]),
    ],
)
def test_a_resume_on_another_layout_equals_one_rank_straight(runs, tmp_path, family, launches):
    model, count, _ = FAMILIES[family]
    flags = f"{BASE} {model} --layout-invariant --train-iters {count} --run-dir {tmp_path}/run "
    flags += f"--save {tmp_path}/s --load {tmp_path}/s"
    for ranks, until, layout in launches:
        assert run_on_ranks(train, ranks, f"{flags} {layout} --exit-interval {until}")[0] == []
    assert steps(tmp_path / "run") == runs(f"{family}-reference")


def _resume_with_other_settings(folder):
    flags = f"{BASE} --layout-invariant --train-iters 2"
    train(f"{flags} --gradient-grid 44 --save {folder} --exit-interval 1")
    return [
        train(f"{flags} --load {folder} {change}")
        for change in ("", "--micro-batch-size 2", "--gradient-grid 48")
    ]


def test_a_checkpoint_remembers_the_invariant_settings(tmp_path):
    same, (batch,), (grid,) = run_on_ranks(_resume_with_other_settings, 1, tmp_path)[0]
    assert same == []
    assert "bits will change" in batch and "micro_batch_size was 1 and is 2" in batch
    assert "gradient_grid was 44 and is 48" in grid
