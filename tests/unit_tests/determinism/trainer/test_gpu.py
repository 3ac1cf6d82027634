"""The trainer on a GPU. Ranks share it where there are fewer devices than ranks."""

import os

import pytest

from megatron_det.determinism import check
from megatron_det.testing import run_on_ranks

from ..collectives.reference import OVER_NCCL
from .runs import DROPOUT, OVERLAP, PP2, SHARDED, TP2, VPP, steps, train_each

pytestmark = pytest.mark.gpu

MODEL = "--hidden-size 256 --seq-length 128 --train-iters 4 --transformer-impl local"
MOE = "--num-experts 4 --num-layers 2"


def run(ranks, plan, folder, backend="det_nccl", **env):
    plan = {name: f"{MODEL} {flags}" for name, flags in plan.items()}
    # The default group's communicator may start before the trainer could fill in NCCL's defaults.
    env = {**check(env=dict(os.environ)).defaults, **OVER_NCCL, **env}
    outcomes = run_on_ranks(train_each, ranks, plan, folder, backend=backend, env=env, timeout=580)[0]
    assert not [outcome for outcome in outcomes.values() if isinstance(outcome, str)]


@pytest.mark.parametrize(
    ("model", "layout"),
    [("", f"{TP2} {PP2}"), ("", VPP), ("", OVERLAP), (MOE, "--expert-model-parallel-size 2")],
    ids=["tp-pp", "vpp", "sharded", "ep"],
)
def test_a_layout_has_the_same_bits_on_nccl_and_gloo_and_agrees_with_one_rank(tmp_path, model, layout):
    common = f"--deterministic-collectives --global-batch-size 8 {model}"
    run(1, {"alone": common, "seed": f"{common} --seed 1"}, tmp_path)
    for backend in ("det_nccl", "det_gloo"):
        run(4, {backend: f"{common} {layout}"}, tmp_path, backend)
    assert steps(tmp_path / "alone") != steps(tmp_path / "seed")
    assert steps(tmp_path / "det_nccl") == steps(tmp_path / "det_gloo")
    for ours, theirs in zip(steps(tmp_path / "det_nccl"), steps(tmp_path / "alone"), strict=True):
        assert ours["grad-norm"] == pytest.approx(theirs["grad-norm"], rel=1e-3)


def test_native_nccl_repeats_and_only_fixed_order_ignores_the_bucket_size(tmp_path):
    small, large = (f"--overlap-grad-reduce --ddp-bucket-size {size}" for size in (100_000, 1_000_000))
    plan = {"small": small, "again": small, "large": large}
    run(3, {name: f"--deterministic-mode {flags}" for name, flags in plan.items()}, tmp_path, "nccl")
    run(3, {"ring": f"--deterministic-collectives {small}"}, tmp_path)
    run(3, {"tree": f"--deterministic-collectives {large}"}, tmp_path, NCCL_ALGO="allreduce:tree")
    assert steps(tmp_path / "small") == steps(tmp_path / "again") != steps(tmp_path / "large")
    assert steps(tmp_path / "ring") == steps(tmp_path / "tree")


@pytest.mark.parametrize("backend", ["det_gloo", "det_nccl"])
@pytest.mark.parametrize("model", ["", "--bf16", f"--bf16 {MOE} --moe-aux-loss-coeff 0.01"])
def test_layout_invariance_and_resume(tmp_path, model, backend):
    common = f"--layout-invariant {DROPOUT} {model}"
    saves = f"--save {tmp_path}/saves --load {tmp_path}/saves"
    run(1, {"one": common, "control": f"--deterministic-collectives {DROPOUT} {model}"}, tmp_path)
    layouts = {"dp4": f"{OVERLAP} --ddp-bucket-size 100000", "pp2": f"{PP2} --recompute-granularity full"}
    plan = {name: f"{common} {flags}" for name, flags in layouts.items()}
    run(4, {**plan, "moved": f"{common} {PP2} {saves} --exit-interval 2"}, tmp_path, backend)
    run(3, {"moved": f"{common} {SHARDED} {saves}"}, tmp_path, backend)
    for name in (*layouts, "moved"):
        assert steps(tmp_path / name) == steps(tmp_path / "one") != steps(tmp_path / "control"), name
