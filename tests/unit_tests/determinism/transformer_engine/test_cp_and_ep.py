"""Any job under `--reference-layout current` is continued by fewer ranks, through Megatron's own loop."""

import collections
import json
import pickle
import shutil
from pathlib import Path

import pytest

from megatron_det.testing import RankError

from ..invariance import drawn_jobs
from ..invariance.scripts import launch, logged
from ..trace import faults
from ..trainer.runs import DROPOUT, TP2, steps
from .recipes import DEEPSEEK, ENGINE, EP, EXPERTS, FP8, LLAMA, SHARDED
from .test_production_recipes import FLEX, MAMBA, NVFP4

CP2, CP4 = "--context-parallel-size 2", "--context-parallel-size 4"
SMALL = f"{ENGINE} {DROPOUT} --train-iters 2 --global-batch-size 4 --reference-layout current"
JOB = (
    f"{SMALL} {DEEPSEEK} --moe-router-load-balancing-type seq_aux_loss global_aux_loss --moe-aux-loss-coeff 0.1 0.1 "
    f"--eval-iters 1 --eval-interval 2 {TP2} --sequence-parallel {CP2} {EP} {SHARDED} --trace-steps 2"
)
PACKED = str(Path(__file__).with_name("packed_script.py"))


def saving(folder):
    return f"--save {folder}/saves --save-interval 1"


def loading(folder):
    return f"--load {folder}/saves --ckpt-step 1"


@pytest.fixture(scope="module")
def job(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("job")
    return folder, logged(folder, 8, f"{JOB} {saving(folder)}")


@pytest.mark.parametrize(("ranks", "more"), [(4, ""), (2, ""), (1, ""), (1, "--offload-to-host")])
def test_the_jobs_own_flags_continue_it_on_fewer_ranks(job, ranks, more, tmp_path):
    folder, lines = job
    assert logged(tmp_path, ranks, f"{JOB} {loading(folder)} {more}") == lines[1:]
    assert {"mtp_1 loss", "global_load_balancing_loss", "validation lm loss", "data"} <= lines[1].keys()
    compared = str(faults.compare(folder / "record", tmp_path / "record"))
    assert "traces agree" in compared, compared


def test_a_replay_stops_at_a_step_that_is_not_the_jobs(job, tmp_path):
    """The first version's `current` named no CP size, and its checkpoints are continued all the same."""
    shutil.copytree(job[0], tmp_path, dirs_exist_ok=True)
    path = tmp_path / "saves/iter_0000001/megatron_det.json"
    metadata = json.loads(path.read_text())
    assert metadata["settings"]["reference_layout"] == "dp=2,tp=2,ep=2,cp=2"
    metadata["settings"]["reference_layout"], metadata["job"]["run_dir"] = (
        "dp=2,tp=2,ep=2",
        f"{tmp_path}/record",
    )
    path.write_text(json.dumps(metadata))
    record, state = tmp_path / "record/steps.jsonl", job[1][1]["state"]
    record.write_text(record.read_text().replace(state, "0" * 16))
    with pytest.raises(RankError, match=f"Step 2 does not reproduce the job.*{state}"):
        launch(1, f"{JOB.replace('--trace-steps 2', '')} {loading(tmp_path)}")


def test_packed_sequences_in_each_form_of_attention_get_the_jobs_bits_and_shapes(tmp_path, device):
    flags = (
        f"{SMALL} {LLAMA} {EXPERTS} --seq-length 32 --max-position-embeddings 32 --global-batch-size 2 --num-layers 2 "
        "--cp-comm-type p2p a2a --calculate-per-token-loss"
    )

    def run(name, ranks, more):
        (shapes := tmp_path / name / "shapes").mkdir(parents=True)
        lines = logged(tmp_path / name, ranks, f"{flags} {more}", script=PACKED, env={"SHAPES": str(shapes)})
        return lines, sum(
            (pickle.loads(each.read_bytes()) for each in shapes.iterdir()), collections.Counter()
        )

    lines, shapes = run("job", 4, f"{CP4} {EP}")
    assert run("replay", 1, "--reference-layout dp=1,cp=4,ep=2") == (lines, shapes) and len(shapes) > 10
    control, others = run("control", 1, "--reference-layout dp=1,cp=2,ep=2")
    assert control[0]["state"] != lines[0]["state"] and others.keys() != shapes.keys()
    assert control[0]["lm loss"] == pytest.approx(lines[0]["lm loss"], rel=0.02)


def test_gathered_and_hierarchical_attention_are_continued_on_two_ranks(tmp_path, device):
    flags = (
        f"{SMALL} {LLAMA} {CP4} --cp-comm-type all_gather a2a+p2p --hierarchical-context-parallel-sizes 2 2"
    )
    flags += " --global-batch-size 1"
    lines = logged(tmp_path / "job", 4, f"{flags} {saving(tmp_path)}")
    assert logged(tmp_path / "replay", 2, f"{flags} {loading(tmp_path)}") == lines[1:]


BELOW_THE_TP_SIZE = {
    "fp8": f"{FP8} tensorwise --fp8-param-gather {SHARDED}",
    "nvfp4": f"{LLAMA} {NVFP4} --num-layers 1 --hidden-size 64 --seq-length 64 --max-position-embeddings 64",
    "mamba-with-deep-ep-and-its-own-expert-tp": (
        f"{LLAMA} {EXPERTS} {MAMBA} --hybrid-layer-pattern M*E- {EP} --expert-tensor-parallel-size 1 {FLEX} deepep "
        "--te-rng-tracker"
    ),
}


@pytest.mark.parametrize("model", BELOW_THE_TP_SIZE.values(), ids=BELOW_THE_TP_SIZE)
def test_one_process_continues_a_tensor_parallel_job(model, tmp_path, device):
    flags = f"{SMALL} {model} {TP2} --sequence-parallel --global-batch-size 2"
    launch(2, f"{flags} {saving(tmp_path)} --run-dir {tmp_path}/job")
    for name, more in (("replay", ""), ("offloaded", "--offload-to-host")):
        assert not launch(1, f"{flags} {loading(tmp_path)} --run-dir {tmp_path}/{name} {more}")
        assert steps(tmp_path / name) == steps(tmp_path / "job")[1:]


# 1006 has experts that a rank keeps for its replica and never runs, on a pipeline.
@pytest.mark.parametrize("seed", drawn_jobs.seeds(1006, first=drawn_jobs.WITH_CP_AND_EP))
def test_a_drawn_job_has_the_same_bits_below_its_cp_and_ep_sizes(seed, tmp_path, device):
    drawn_jobs.compare(drawn_jobs.draw(seed, engine=True), tmp_path)
