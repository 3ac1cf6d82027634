"""With no fault, checks change no bit of Megatron's own loop."""

import pytest

from megatron_det.checkpoints import metadata_file, save_folder

from ..trainer.runs import steps
from ..transformer_engine import recipes
from ..transformer_engine.captured import with_graphs
from ..transformer_engine.recipes import DEEPSEEK, EP, EXPERTS, GQA, LLAMA, OVERLAP, TP_SP, VPP

pytestmark = [pytest.mark.only_in("te"), pytest.mark.needs("transformer_engine")]

COMMON = (
    "--hidden-dropout 0.1 --attention-dropout 0.1 --train-iters 3 --global-batch-size 4 --deterministic-mode"
)
FP8 = "--seq-length 32 --max-position-embeddings 32 --fp8-format hybrid --fp8-recipe"
MIXTRAL = f"{LLAMA} {GQA} {EXPERTS} --moe-aux-loss-coeff 0.01"
GRAPHS = "--cuda-graph-warmup-steps 1 --cuda-graph-impl"
JOBS = {
    "llama": (4, f"{LLAMA} {GQA} {FP8} delayed --num-layers 4 {VPP} {OVERLAP} --log-interval 2"),
    "mixtral": (
        4,
        f"{MIXTRAL} {FP8} tensorwise {EP} {OVERLAP} --overlap-moe-expert-parallel-comm --delay-wgrad-compute",
    ),
    "deepseek": (
        4,
        f"{DEEPSEEK} {FP8} tensorwise --qk-head-dim 16 --qk-pos-emb-head-dim 16 --v-head-dim 16 {EP} {TP_SP} {OVERLAP} "
        "--expert-tensor-parallel-size 1 --reference-layout current",
    ),
    "context": (
        4,
        f"{LLAMA} {FP8} tensorwise --fp8-param-gather --context-parallel-size 2 {OVERLAP} --num-layers 1",
    ),
    "graphs-local": (1, f"{LLAMA} {GRAPHS} local"),
    "graphs-engine": (
        1,
        f"{MIXTRAL} {GRAPHS} transformer_engine --cuda-graph-modules attn moe_router moe_preprocess",
    ),
    "graphs-whole": (
        2,
        f"{LLAMA} --deterministic-collectives --no-check-for-nan-in-loss-and-grad {GRAPHS} full_iteration",
    ),
}


@pytest.mark.parametrize("name", JOBS)
def test_the_record_equals_that_of_a_run_without_checks(name, tmp_path):
    ranks, flags = JOBS[name]
    for interval in (0, 1):
        folder = tmp_path / str(interval)
        more = f"--spot-check {interval} --run-dir {folder}" + f" --save {folder}/saved --save-interval 2" * (
            name == "llama"
        )
        recipes.launch(ranks, f"{COMMON} {flags} {more}", before=with_graphs if "graphs" in name else None)
    assert steps(tmp_path / "0") == steps(tmp_path / "1") and len(steps(tmp_path / "1")) == 3
    if name == "llama":
        assert metadata_file.read(save_folder.step_folder(folder / "saved", 2))["spot_check_passed"] is True
