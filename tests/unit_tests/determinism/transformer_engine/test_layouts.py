"""Layout invariance on Transformer Engine's layers, whose kernels add weight gradients straight into main_grad."""

import pytest

from megatron_det.records.run import load_run

from ..trainer.runs import steps
from .recipes import GQA, LLAMA, OVERLAP, VPP, launch

MODEL = f"{LLAMA} {GQA} --num-layers 4 --train-iters 2 --hidden-dropout 0.1 --attention-dropout 0.1"


def test_the_llama_recipe_gives_one_result_over_dp_and_pp(tmp_path, device):
    def run(name, ranks, flags):
        launch(ranks, f"{MODEL} {flags} --run-dir {tmp_path / name}")
        return steps(tmp_path / name)

    alone = run("alone", 1, "--layout-invariant")
    assert load_run(tmp_path / "alone").header["arguments"]["gradient_accumulation_fusion"]
    assert run("dp3", 3, f"--layout-invariant {OVERLAP}") == alone
    assert run("pp2", 2, f"--layout-invariant {VPP}") == alone
    plain = "--deterministic-collectives --hidden-dropout 0 --attention-dropout 0 --train-iters 1"
    (one,), (three,) = run("plain", 1, plain), run("plain-dp3", 3, plain)
    assert one["state"] != three["state"] and one["grad-norm"] == pytest.approx(three["grad-norm"], rel=1e-3)
