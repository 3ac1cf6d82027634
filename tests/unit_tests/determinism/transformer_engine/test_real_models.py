"""Real models' features under both forms of layout invariance, through a script on megatron.training."""

import dataclasses

import pytest

from megatron_det.testing import RankError

from ..trainer.runs import DROPOUT, PP2, steps
from .recipes import DEEPSEEK, EP, EXPERTS, FP8, GQA, LLAMA, OVERLAP, SHARDED, TP_SP, launch

RESHARDABLE = "--dist-ckpt-optim-fully-reshardable"
EVALUATION = "--eval-iters 2 --eval-interval 2"
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
DELTA_NET = (
    "--linear-key-head-dim 8 --linear-value-head-dim 8 --linear-num-key-heads 2 --linear-num-value-heads 2"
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


MODELS = {
    "deepseek": Model(f"{DEEPSEEK} {EP} --global-batch-size 8", ranks=2, dp=2, fewer=1, fixed="ep=2"),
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
    "blockwise": Model(f"{FP8} blockwise --num-layers 2", tolerance=0.1),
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
    said, _ = launch(ranks, f"--train-iters 2 {DROPOUT} {flags} --run-dir {folder / name}")
    assert not [text for text in said if "bits will change" in text and NO_DROPOUT not in flags]
    return steps(folder / name)


@pytest.mark.parametrize("name", MODELS)
def test_three_layouts_give_one_result_which_is_megatrons_to_rounding(name, tmp_path, device):
    model = MODELS[name]
    layouts = {
        "production": (model.ranks * model.dp, f"{OVERLAP} {RESHARDABLE}"),
        "fewer": (model.ranks * model.fewer, ""),
        "pipelined": (model.ranks * 2, model.pipeline),
    }
    size = model.dp * (model.ranks if "ep" in model.fixed else 1)
    forms = {
        "virtual": f"--reference-layout dp={size},{model.fixed or 'ep=1'}",
        "each": f"--reference-layout {model.fixed}" if model.fixed else "--layout-invariant",
    }
    results = {}
    for form, flag in forms.items():
        for layout, (ranks, flags) in layouts.items():
            save = f"--save {tmp_path}/saves --save-interval 1" * (not results)
            found = run(
                tmp_path, f"{form}-{layout}", ranks, f"{model.flags} {EVALUATION} {flag} {flags} {save}"
            )
            assert results.setdefault(form, found) == found, (form, layout)
    assert results["virtual"][-1]["state"] != results["each"][-1]["state"]
    assert results["virtual"][-1]["grad-norm"] == pytest.approx(results["each"][-1]["grad-norm"], rel=0.02)

    ranks, flags = layouts["production"]
    flags = f"{model.flags} {flags} --load {tmp_path}/saves --ckpt-step 1 {NO_DROPOUT}"
    (ours,) = run(tmp_path, "ours", ranks, f"{flags} --layout-invariant")
    (ordinary,) = run(tmp_path, "ordinary", ranks, f"{flags} --deterministic-mode")
    assert ours["lm loss"] == pytest.approx(ordinary["lm loss"], rel=model.tolerance / 10)
    assert ours["grad-norm"] == pytest.approx(ordinary["grad-norm"], rel=model.tolerance)


def test_deepseek_resumes_on_fewer_ranks_and_on_a_pipeline(tmp_path, device):
    def resumes(flag):
        flags = f"{MODELS['deepseek'].flags} {SHARDED} {RESHARDABLE} {flag} --train-iters 3"
        saves = tmp_path / flag.split()[0] / "saves"
        whole = run(saves.parent, "whole", 4, f"{flags} --save {saves} --save-interval 1")
        for name, ranks, layout in [("dp2", 2, ""), ("dp2-pp2", 4, PP2)]:
            launch(
                ranks,
                f"{DROPOUT} {flags} {layout} --load {saves} --ckpt-step 1 --run-dir {saves.parent / name}",
            )
            yield steps(saves.parent / name) == whole[1:]

    assert list(resumes("--reference-layout current")) == [True, True]
    assert list(resumes("--deterministic-collectives")) == [False, False]


@pytest.mark.parametrize("stored", [SHARDED, f"{SHARDED} --ckpt-format torch"])
def test_a_format_that_is_tied_to_its_layout_warns_and_refuses_only_another_pipeline(
    stored, tmp_path, device
):
    flags = f"{LLAMA} --reference-layout current --train-iters 2 {stored}"
    said, _ = launch(3, f"{flags} --save {tmp_path}/saves --save-interval 1 --run-dir {tmp_path}/whole")
    assert any("cannot be resumed under another pipeline size" in text for text in said)
    flags += f" --load {tmp_path}/saves --ckpt-step 1"
    launch(2, f"{flags} --run-dir {tmp_path}/fewer")
    assert steps(tmp_path / "fewer") == steps(tmp_path / "whole")[1:]
    with pytest.raises(RankError, match=r"ties it to its layout.*pipeline_model_parallel_size was 1"):
        launch(2, f"{flags} {PP2}")
