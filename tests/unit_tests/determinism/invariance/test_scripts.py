"""What layout invariance promises, through Megatron's own loop, logs and checkpoints."""

import json

import pytest

from megatron_det.testing import RankError

from ..integrations.test_examples import needs_training
from ..trainer.runs import PP2, SHARDED, TP2, steps
from . import drawn_jobs
from .scripts import launch, logged

pytestmark = needs_training

SMALL = "--num-layers 2 --global-batch-size 8 --train-iters 3"
MOE = f"{SMALL} --num-experts 4 --disable-bias-linear --moe-token-dispatcher-type alltoall"
EP2 = "--expert-model-parallel-size 2"
LOSSES = (
    "--moe-z-loss-coeff 0.001 --moe-router-load-balancing-type aux_loss global_aux_loss "
    "--moe-aux-loss-coeff 0.1 0.1"
)


def saving(folder):
    return f"--save {folder}/saves --save-interval 1"


def loading(folder, step=1):
    return f"--load {folder}/saves --ckpt-step {step}"


def test_an_moe_job_on_eight_ranks_is_continued_by_one_process(tmp_path):
    flags = f"{MOE} {LOSSES} --sequence-parallel"
    job = f"{flags} {TP2} {PP2} {EP2} {SHARDED} --reference-layout tp=2 {saving(tmp_path)}"
    whole = logged(tmp_path / "whole", 8, job)
    assert logged(tmp_path / "continued", 1, f"{flags} --layout-invariant {loading(tmp_path)}") == whole[1:]
    path = tmp_path / "saves/iter_0000001/megatron_det.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"state": "0" * 16}))
    with pytest.raises(RankError, match="was saved with the digest"):  # no layout excuses another state
        launch(1, f"{flags} --layout-invariant {loading(tmp_path)}")
    control = logged(tmp_path / "control", 1, f"{flags} --layout-invariant --exit-interval 1")
    assert control[0]["state"] != whole[0]["state"]


@pytest.mark.parametrize(
    ("before", "after"),
    [((2, EP2), (1, "")), ((1, SHARDED), (2, f"{EP2} {SHARDED}")), ((2, f"{EP2} {SHARDED}"), (1, ""))],
    ids=["to-ep1", "to-ep2", "to-the-plain-optimizer"],
)
def test_the_optimizer_and_its_loss_scale_load_at_another_ep_size(before, after, tmp_path):
    flags = f"{MOE} --layout-invariant --fp16 --initial-loss-scale 64 --loss-scale-window 1"
    whole = logged(tmp_path / "whole", before[0], f"{flags} {before[1]} {saving(tmp_path)}")
    assert logged(tmp_path / "moved", after[0], f"{flags} {after[1]} {loading(tmp_path)}") == whole[1:]
    assert [line["loss-scale"] for line in whole] == [128, 256, 512]


@pytest.mark.parametrize("optimizer", [SHARDED, "--bf16"])
def test_a_first_stage_without_experts_saves_their_count_of_steps(optimizer, tmp_path):
    flags = (
        f"{MOE} --moe-layer-freq [0,1] --global-batch-size 4 --train-iters 2 --layout-invariant {optimizer}"
    )
    whole = logged(tmp_path / "whole", 4, f"{flags} {PP2} {EP2} {saving(tmp_path)}")
    assert logged(tmp_path / "moved", 2, f"{flags} {EP2} {loading(tmp_path)}") == whole[1:]


def test_a_format_that_ties_the_checkpoint_to_its_layout_is_refused(tmp_path):
    with pytest.raises(RankError, match="Pass --ckpt-format torch_dist"):
        launch(1, f"{SMALL} --layout-invariant --ckpt-format torch {saving(tmp_path)}")
    launch(2, f"{SMALL} --deterministic-collectives {TP2} {SHARDED} {saving(tmp_path)} --exit-interval 1")
    with pytest.raises(RankError, match=r"ties it to its layout.*tensor_model_parallel_size was 2"):
        launch(1, f"{SMALL} --reference-layout tp=2 {SHARDED} {loading(tmp_path)}")


@pytest.mark.parametrize("defaults", [{"layout_invariant": True}, {"reference_layout": "dp=2"}], ids=str)
def test_a_scripts_defaults_install_invariance(defaults, tmp_path):
    def saved(name, ranks, flags="", **options):
        launch(ranks, f"{SMALL} {flags} --save {tmp_path / name} --save-interval 9", **options)
        metadata = json.loads((tmp_path / name / "iter_0000003/megatron_det.json").read_text())
        return metadata["state"], metadata["settings"]["reference_layout"]

    flag = "--reference-layout dp=2" if "reference_layout" in defaults else "--layout-invariant"
    assert saved("defaults", 2, defaults=defaults) == saved("flag", 1, flag)


def test_a_replay_logs_and_records_the_auxiliary_losses_that_the_job_did(tmp_path):
    flags = f"{MOE} {LOSSES} --sequence-parallel --moe-per-layer-logging --train-iters 2"
    flags += " --hidden-dropout 0 --attention-dropout 0"
    job = logged(tmp_path / "job", 4, f"{flags} {TP2} --reference-layout dp=2,tp=2 {saving(tmp_path)}")
    assert logged(tmp_path / "replay", 1, f"{flags} --reference-layout dp=2,tp=2") == job
    for name in (name.removeprefix("board: ") for name in job[0] if name.startswith("board: ")):
        assert job[0][name] == pytest.approx(job[0][f"board: {name}"], rel=1e-7)

    # From the same weights, Megatron left alone logs the same values, up to rounding.
    launch(4, f"{flags} {TP2} {loading(tmp_path)} --run-dir {tmp_path}/plain")
    (plain,) = steps(tmp_path / "plain")
    for name in ("z_loss", "load_balancing_loss", "global_load_balancing_loss"):
        assert job[1][name] == pytest.approx(plain[name], rel=1e-5)


def test_evaluating_changes_no_bit_of_training(tmp_path):
    def states(name, flags):
        launch(1, f"{MOE} --moe-input-jitter-eps 0.05 --eval-iters 1 {flags} --run-dir {tmp_path / name}")
        return [line["state"] for line in steps(tmp_path / name)]

    seldom = states("seldom", "--deterministic-mode --eval-interval 100")
    assert states("often", "--deterministic-mode --eval-interval 1") == seldom
    assert states("control", "--eval-interval 1") != states("plain", "--eval-interval 100")


# 196 has a vocabulary whose padding follows the TP size.
@pytest.mark.parametrize("seed", drawn_jobs.seeds(1, 196))
def test_a_drawn_job_has_the_same_bits_on_any_layout(seed, tmp_path):
    drawn_jobs.compare(drawn_jobs.draw(seed, engine=False), tmp_path)
