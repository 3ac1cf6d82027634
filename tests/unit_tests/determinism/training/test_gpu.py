"""The trainer on a GPU. Ranks share it over det_gloo where there are fewer devices than ranks."""

import pytest

from megatron_det.testing import run_on_ranks

from .runs import DROPOUT, OVERLAP, PP2, SHARDED, TP2, VPP, steps, train_each

pytestmark = pytest.mark.gpu

MODEL = "--hidden-size 256 --seq-length 128 --train-iters 4 --transformer-impl local"
MOE = "--num-experts 4 --num-layers 2"


def run(ranks, plan, folder):
    plan = {name: f"{MODEL} {flags}" for name, flags in plan.items()}
    outcomes = run_on_ranks(train_each, ranks, plan, folder, backend="fixed-order", timeout=580)[0]
    assert not [outcome for outcome in outcomes.values() if isinstance(outcome, str)]


def test_layouts_repeat_and_agree_with_one_rank(tmp_path):
    layouts = {
        "tp-pp": f"{TP2} {PP2}",
        "vpp": VPP,
        "sharded": OVERLAP,
        "ep": f"{MOE} --expert-model-parallel-size 2",
    }
    common = "--deterministic-collectives --global-batch-size 8"
    run(1, {"dense": common, "moe": f"{common} {MOE}", "seed": f"{common} --seed 1"}, tmp_path)
    run(4, {f"{name}-{i}": f"{common} {flags}" for name, flags in layouts.items() for i in "ab"}, tmp_path)
    assert steps(tmp_path / "dense") != steps(tmp_path / "seed")
    for name in layouts:
        assert steps(tmp_path / f"{name}-a") == steps(tmp_path / f"{name}-b")
        alone = steps(tmp_path / ("moe" if name == "ep" else "dense"))
        for ours, theirs in zip(steps(tmp_path / f"{name}-a"), alone, strict=True):
            assert ours["grad-norm"] == pytest.approx(theirs["grad-norm"], rel=1e-3)


@pytest.mark.parametrize("model", ["", "--bf16", f"--bf16 {MOE} --moe-aux-loss-coeff 0.01"])
def test_layout_invariance_and_resume(tmp_path, model):
    common = f"--layout-invariant {DROPOUT} {model}"
    saves = f"--save {tmp_path}/saves --load {tmp_path}/saves"
    run(1, {"one": common, "control": f"--deterministic-collectives {DROPOUT} {model}"}, tmp_path)
    layouts = {"dp4": f"{OVERLAP} --ddp-bucket-size 100000", "pp2": f"{PP2} --recompute-granularity full"}
    plan = {name: f"{common} {flags}" for name, flags in layouts.items()}
    run(4, {**plan, "moved": f"{common} {PP2} {saves} --exit-interval 2"}, tmp_path)
    run(3, {"moved": f"{common} {SHARDED} {saves}"}, tmp_path)
    for name in (*layouts, "moved"):
        assert steps(tmp_path / name) == steps(tmp_path / "one") != steps(tmp_path / "control"), name
