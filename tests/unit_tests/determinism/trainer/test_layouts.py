"""Each layout repeats bit for bit, and is right: it agrees with one rank to rounding."""

import pytest
import torch

from megatron_det.testing import run_on_ranks

from .runs import DROPOUT, OVERLAP, PP2, TP2, VPP, arguments, steps, train_each

MODELS = {
    "gpt": "",
    "llama": "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
    "--group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights",
    "moe": "--num-experts 4 --num-layers 2 --disable-bias-linear",
}
EP2 = "--expert-model-parallel-size 2"
# Name: ranks, model, flags.
LAYOUTS = {
    "dp3": (3, "gpt", "--deterministic-mode"),
    "dp3-sharded": (3, "gpt", f"--deterministic-collectives {OVERLAP}"),
    "tp2": (2, "gpt", f"--deterministic-mode {TP2}"),
    "tp2-llama": (
        2,
        "llama",
        f"--deterministic-collectives {TP2} --sequence-parallel --recompute-granularity full",
    ),
    "pp2": (2, "gpt", f"--deterministic-mode {PP2}"),
    "vpp": (2, "gpt", f"--deterministic-collectives {VPP}"),
    "ep2": (2, "moe", f"--deterministic-mode {EP2}"),
    "ep2-alltoall": (2, "moe", f"--deterministic-collectives {EP2} --moe-token-dispatcher-type alltoall"),
    "tp2-pp2-dp2": (8, "gpt", f"--deterministic-collectives {TP2} {PP2}"),
}
DTYPES = {"fp32": "", "bf16": "--bf16"}
BUCKETS = {
    f"{guarantee}-{size}": f"--deterministic-{guarantee} --overlap-grad-reduce --ddp-bucket-size {size}"
    for guarantee in ("mode", "collectives")
    for size in (3000, 20000)
}
SHORT = "--train-iters 3 --micro-batch-size 2"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    plans = {1: {}, 2: {}, 3: {"no-overlap": "--deterministic-collectives", **BUCKETS}, 8: {}}
    for dtype, flag in DTYPES.items():
        plans[1] |= {
            f"{model}-{dtype}": f"--deterministic-mode {flags} {flag}" for model, flags in MODELS.items()
        }
        for name, (ranks, model, flags) in LAYOUTS.items():
            plans[ranks] |= {
                f"{name}-{dtype}-{attempt}": f"{MODELS[model]} {flags} {flag}" for attempt in "ab"
            }
    plans[1] |= {
        "other-seed": "--deterministic-mode --seed 1",
        "dropout": f"--deterministic-mode {DROPOUT}",
        "dropout-recomputed": f"--deterministic-mode {DROPOUT} --recompute-granularity full",
    }
    for ranks, plan in plans.items():
        outcomes = run_on_ranks(
            train_each, ranks, {name: f"{SHORT} {flags}" for name, flags in plan.items()}, folder
        )
        assert not [outcome for outcome in outcomes[0].values() if isinstance(outcome, str)]
    return lambda name: steps(folder / name)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_repeats_bit_for_bit(runs, layout, dtype):
    assert len(runs(f"{layout}-{dtype}-a")) == 3
    assert runs(f"{layout}-{dtype}-a") == runs(f"{layout}-{dtype}-b")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_agrees_with_one_rank_to_rounding(runs, layout, dtype):
    tolerance = {"fp32": 1e-5, "bf16": 1e-2}[dtype]
    for ours, alone in zip(runs(f"{layout}-{dtype}-a"), runs(f"{LAYOUTS[layout][1]}-{dtype}"), strict=True):
        for metric in ("lm loss", "grad-norm", "params-norm"):
            assert ours[metric] == pytest.approx(alone[metric], rel=tolerance)


def test_another_seed_differs(runs):
    for ours, other in zip(runs("gpt-fp32"), runs("other-seed"), strict=True):
        assert ours["lm loss"] != other["lm loss"] and ours["state"] != other["state"]


def test_recompute_redraws_the_same_dropout(runs):
    assert runs("dropout") == runs("dropout-recomputed") != runs("gpt-fp32")


def test_bucket_size_changes_the_bits_on_native_collectives_only(runs):
    assert runs("mode-3000")[-1]["state"] != runs("mode-20000")[-1]["state"]
    assert runs("collectives-3000") == runs("collectives-20000") == runs("no-overlap")


def _native_sums_in_a_step(guarantees):
    from megatron_det.testing.native_sums import record_native_sums
    from megatron_det.trainer.trainer import Trainer

    counts = []
    for guarantee in guarantees:
        torch.use_deterministic_algorithms(False)
        with record_native_sums() as sums:
            trainer = Trainer(arguments(f"{guarantee} --tensor-model-parallel-size 4 --global-batch-size 2"))
            trainer.step()
        trainer.close()
        counts.append(len(sums))
    return counts


def test_a_tp4_step_on_fixed_order_collectives_makes_no_native_sum():
    for ours, control in run_on_ranks(
        _native_sums_in_a_step, 4, ["--deterministic-collectives", "--deterministic-mode"]
    ):
        assert ours == 0 < control
