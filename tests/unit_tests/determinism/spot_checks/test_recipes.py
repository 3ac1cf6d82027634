"""With no fault, checks change no bit of Megatron's own loop."""

import pytest

from ..trainer.runs import steps
from ..transformer_engine import recipes
from ..transformer_engine.recipes import DEEPSEEK, EP, EXPERTS, GQA, LLAMA, OVERLAP, TP_SP, VPP

pytestmark = [pytest.mark.only_in("te"), pytest.mark.needs("transformer_engine")]

COMMON = "--hidden-dropout 0.1 --attention-dropout 0.1 --train-iters 3 --global-batch-size 4 --log-interval 2"
FP8 = "--seq-length 32 --max-position-embeddings 32 --fp8-format hybrid --fp8-recipe"
MIXTRAL = f"{LLAMA} {GQA} {EXPERTS} --moe-aux-loss-coeff 0.01"
JOBS = {
    "llama": (4, f"{LLAMA} {GQA} {FP8} delayed --num-layers 4 {VPP} {OVERLAP} --deterministic-mode"),
    "mixtral": (
        4,
        f"{MIXTRAL} {EP} {OVERLAP} --overlap-moe-expert-parallel-comm --delay-wgrad-compute --deterministic-mode",
    ),
    "deepseek": (4, f"{DEEPSEEK} {EP} {TP_SP} {OVERLAP} --expert-tensor-parallel-size 1 --reference-layout current"),
    "context": (4, f"{LLAMA} {FP8} tensorwise --fp8-param-gather --context-parallel-size 2 {OVERLAP} --deterministic-mode"),
}


@pytest.mark.parametrize("name", JOBS)
def test_the_record_equals_that_of_a_run_without_checks(name, tmp_path, capfd):
    ranks, flags = JOBS[name]
    for interval in (0, 1):
        recipes.launch(ranks, f"{COMMON} {flags} --spot-check {interval} --run-dir {tmp_path / str(interval)}")
    assert steps(tmp_path / "0") == steps(tmp_path / "1") and len(steps(tmp_path / "1")) == 3
