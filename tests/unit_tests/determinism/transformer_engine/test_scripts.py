"""Layout invariance and evaluation with Transformer Engine's layers, through Megatron's own loop."""

import pytest

from ..invariance import drawn_jobs
from ..invariance.scripts import launch, logged
from ..trainer.runs import PP2, TP2, steps
from .recipes import ENGINE, EP, EXPERTS, FP8, LLAMA


def test_a_replay_logs_the_mtp_loss_and_the_attention_logit_that_the_job_did(tmp_path, device):
    flags = (
        f"{ENGINE} {LLAMA} --mtp-num-layers 1 --log-max-attention-logit --train-iters 2 --sequence-parallel"
    )
    flags += " --reference-layout dp=3,tp=2"
    job = logged(tmp_path / "job", 4, f"{flags} {TP2} {PP2}")
    assert logged(tmp_path / "replay", 1, flags) == job
    assert job[0]["mtp_1 loss"] == job[0]["board: mtp_1 loss"] == pytest.approx(job[0]["lm loss"], rel=0.05)
    assert job[0]["max_attention_logit"] > 0


@pytest.mark.parametrize("activation", ["", "--swiglu"])
def test_grouped_experts_of_an_odd_width(activation, tmp_path, device):
    flags = f"{ENGINE} {EXPERTS} --moe-ffn-hidden-size 37 --disable-bias-linear {activation} --train-iters 2"
    flags += " --global-batch-size 4 --seq-length 11 --layout-invariant"
    assert logged(tmp_path / "ep2", 2, f"{flags} {EP}") == logged(tmp_path / "ep1", 1, flags)


@pytest.mark.parametrize(
    "model", [f"{FP8} delayed", f"{LLAMA} --qk-clip --qk-clip-threshold 0.001"], ids=["fp8-scales", "qk-clip"]
)
def test_evaluating_leaves_the_models_statistics_as_they_were(model, tmp_path, device):
    def trained(name, flags):
        launch(1, f"{ENGINE} {model} --eval-iters 4 {flags} --run-dir {tmp_path / name}")
        return [(line["state"], line["aux-state"]) for line in steps(tmp_path / name)]

    seldom = trained("seldom", "--deterministic-mode --eval-interval 100")
    assert trained("often", "--deterministic-mode --eval-interval 1") == seldom
    assert trained("control", "--eval-interval 1") != trained("plain", "--eval-interval 100")


# 10 saves below the reference TP size on several replicas. 11 has no expert on the first stage.
@pytest.mark.parametrize("seed", drawn_jobs.seeds(10, 11))
def test_a_drawn_job_has_the_same_bits_on_any_layout(seed, tmp_path, device):
    drawn_jobs.compare(drawn_jobs.draw(seed, engine=True), tmp_path)
