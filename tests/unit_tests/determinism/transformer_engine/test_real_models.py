"""Real models' features under both forms of layout invariance, through a script on megatron.training."""

import dataclasses

import pytest

from ..trainer.runs import DROPOUT, PP2, steps
from .recipes import DEEPSEEK, EP, EXPERTS, FP8, GQA, LLAMA, OVERLAP, SHARDED, TP_SP, launch

RESHARDABLE = "--dist-ckpt-optim-fully-reshardable"
EVALUATION = "--eval-iters 1 --eval-interval 2"
DELTA_NET = (
    "--linear-key-head-dim 8 --linear-value-head-dim 8 --linear-num-key-heads 2 --linear-num-value-heads 2 "
    "--gdn-kernel-backend torch"
)


@dataclasses.dataclass(frozen=True)
class Model:
    """`ranks` hold one replica. The reference layout has `dp` of them, and `fewer` replay it."""

    flags: str
    ranks: int = 1
    dp: int = 3
    fewer: int = 2
    pipeline: str = PP2
    fixed: str = ""  # the axes that a reference layout has to give
    tolerance: float = 0.02
    production: str = ""


MODELS = {
    "deepseek": Model(
        f"{DEEPSEEK} {EP} --global-batch-size 8",
        ranks=2,
        dp=2,
        fewer=1,
        fixed="ep=2",
        production="--num-distributed-optimizer-instances 2",
    ),
    "tied-mtp-per-token-context": Model(
        "--position-embedding-type rope --mtp-num-layers 2 --calculate-per-token-loss --context-parallel-size 2 "
        "--bf16 --global-batch-size 4",
        ranks=2,
        dp=2,
        fewer=1,
    ),
    "tensorwise-averaged": Model(
        f"{FP8} tensorwise --num-layers 2 --ddp-average-in-collective", tolerance=0.1
    ),
    "blockwise": Model(f"{FP8} blockwise --num-layers 2 --fp8-param-gather {SHARDED}", tolerance=0.1),
    "fp16-delta-net-forced": Model(
        f"--fp16 --initial-loss-scale 131072 --loss-scale-window 1 {EXPERTS} --disable-bias-linear {DELTA_NET} "
        "--moe-router-force-load-balancing --experimental-attention-variant gated_delta_net --linear-attention-freq 2",
        tolerance=0.2,  # default mode draws other routes
    ),
    "expert-tp": Model(
        f"{LLAMA} {GQA} {EXPERTS} {TP_SP} --expert-tensor-parallel-size 1 --global-batch-size 4",
        ranks=2,
        dp=2,
        fewer=1,
    ),
    "hybrid": Model(
        f"{LLAMA} {EXPERTS} {DELTA_NET} --num-layers 4 --hybrid-layer-pattern *-GE/*-",
        pipeline=f"{PP2} --hybrid-layer-pattern *-|GE/*-",
    ),
}


def run(folder, name, ranks, flags):
    launch(ranks, f"--train-iters 2 {flags} --run-dir {folder / name}")
    return steps(folder / name)


@pytest.mark.parametrize("name", MODELS)
def test_three_layouts_give_one_result_which_is_megatrons_to_rounding(name, tmp_path, device):
    model = MODELS[name]
    production, pipelined = (
        (model.ranks * model.dp, f"{OVERLAP} {RESHARDABLE} {model.production}"),
        (model.ranks * 2, model.pipeline),
    )

    def on(name, layout, flags):
        return run(tmp_path, name, layout[0], f"{model.flags} {EVALUATION} {layout[1]} {flags}")

    virtual = (
        f"--reference-layout dp={model.dp * (model.ranks if model.fixed else 1)},{model.fixed or 'ep=1'}"
    )
    first = on("first", production, f"{virtual} --save {tmp_path}/saves --save-interval 1")
    assert "validation lm loss" in first[-1]
    assert on("fewer", (model.ranks * model.fewer, ""), virtual) == first
    assert on("pipelined", pipelined, virtual) == first

    (ordinary,) = on("ordinary", production, f"--deterministic-mode --load {tmp_path}/saves --ckpt-step 1")
    assert ordinary["state"] != first[1]["state"]
    assert ordinary["lm loss"] == pytest.approx(first[1]["lm loss"], rel=model.tolerance / 10)
    assert ordinary["grad-norm"] == pytest.approx(first[1]["grad-norm"], rel=model.tolerance)

    each = f"{DROPOUT} --reference-layout {model.fixed}" if model.fixed else f"{DROPOUT} --layout-invariant"
    assert on("each", production, each) == on("each-pipelined", pipelined, each)


def test_deepseek_resumes_on_fewer_ranks_and_on_a_pipeline(tmp_path, device):
    def resumes(flag):
        flags = f"{MODELS['deepseek'].flags} {SHARDED} {RESHARDABLE} {flag} --train-iters 3"
        saves = tmp_path / flag.split()[0] / "saves"
        whole = run(saves.parent, "whole", 4, f"{flags} --save {saves} --save-interval 1")
        for name, ranks, layout in [("dp2", 2, ""), ("dp2-pp2", 4, PP2)]:
            yield (
                run(saves.parent, name, ranks, f"{flags} {layout} --load {saves} --ckpt-step 1") == whole[1:]
            )

    assert list(resumes("--reference-layout current")) == [True, True]
    assert list(resumes("--deterministic-collectives")) == [False, False]
