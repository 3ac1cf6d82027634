"""The published ms-swift, unpatched, on a tiny model with attention dropout."""

import dataclasses
import json
import re
import shutil

import pytest

from megatron_det.records.run import load_run

from ..trainer.runs import contents, steps
from . import swift_model
from .manual import recipe
from .server import serving

pytestmark = pytest.mark.needs("swift")

SFT, CURRENT = re.search(r"run (-m \S+) \$ARGS (.*) --run-dir", recipe("swift")).groups()
IMPORTS = ("swift.megatron.pipelines.train.sft", "swift.megatron.trainers.base")
COMMON = """--model model --model_type qwen2 --template chatml --dataset data.jsonl --check_model false
--attention_backend auto --micro_batch_size 1 --global_batch_size 8 --train_iters 4 --lr 1e-3 --max_length 160
--dataloader_num_workers 0 --split_dataset_ratio 0.4 --eval_steps 2 --eval_iters 1 --save_safetensors false
--dataloader_multiprocessing_context fork"""
KINDS = {
    "full": ("--packing true", "--mcore_model"),
    "lora": ("--tuner_type lora --lora_dropout 0.1", "--mcore_adapter"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swift")
    swift_model.write_conversations(folder / "data.jsonl")
    return folder


@pytest.fixture(scope="module")
def call(folder):
    caches = {"HF_HOME": str(folder / "cache"), "MODELSCOPE_CACHE": str(folder / "cache")}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in caches.items():
            patch.setenv(name, value)
        with serving() as serve:
            made = serve(folder, IMPORTS, "torchrun", 1, swift_model.__file__, "model")
            assert made.status == 0, str(made)
            yield lambda words, flags, **env: serve(
                folder, IMPORTS, *words.split(), *SFT.split(), *COMMON.split(), *flags.split(), **env
            )


@dataclasses.dataclass
class Job:
    flags: str
    resume: str
    name: str


@pytest.fixture(scope="module", params=KINDS)
def job(request, call):
    """On 4 ranks, with a checkpoint after step 2."""
    job = Job(*KINDS[request.param], request.param)
    places = f"--output_dir {job.name} --add_version false --save_steps 2 --run-dir {job.name}-run"
    ended = call("run --nproc 4", f"{job.flags} {CURRENT} {places}")
    assert ended.status == 0 and "turns off cross_entropy_loss_fusion" in ended.err, str(ended)
    return job


def test_the_record_has_the_losses_that_it_logged_and_its_arguments(job, folder):
    run = load_run(folder / f"{job.name}-run")
    logged = [json.loads(line) for line in (folder / job.name / "logging.jsonl").read_text().splitlines()]
    assert run.finished and run.steps[1]["loss"] == pytest.approx(logged[0]["loss"], 1e-6)
    assert run.steps[2]["validation loss"] == pytest.approx(logged[1]["eval_loss"], 1e-6)
    assert (run.header["arguments"]["tuner_type"], run.header["arguments"]["world_size"]) == (job.name, 4)


def test_one_process_continues_four_ranks_with_the_same_bits(job, call, folder):
    def continued(name, guarantee):
        resume = f"{job.resume} {job.name}/checkpoint-2 --finetune false --run-dir {job.name}-{name}"
        ended = call("run --nproc 1", f"{job.flags} {resume} {guarantee} --job-dir none")
        assert ended.status == 0, str(ended)
        return steps(folder / f"{job.name}-{name}"), ended.err

    whole, (lines, said) = steps(folder / f"{job.name}-run"), continued("one", CURRENT)
    assert lines == whole[2:] and "DeterminismWarning: The" not in said, said
    lines, said = continued("other", "--deterministic-collectives")
    assert lines[0]["state"] != whole[2]["state"] and "The bits will change" in said


def verdict(call, options, flags, **env):
    ended = call(f"verify --json {options}", flags, **env)
    assert ended.out.startswith("{"), str(ended)
    return ended.status, json.loads(ended.out)


def test_verify_repeats_it_and_leaves_its_folder_alone(job, call, folder):
    before = contents(folder / job.name)
    status, report = verdict(
        call, "--nproc 3", f"{job.flags} {THREE} --output_dir {job.name} --add_version false"
    )
    assert (status, report["verdict"]) == (0, "identical") and {"loss", "data"} <= {*report["metrics"]}
    assert contents(folder / job.name) == before


THREE = "--global_batch_size 6 --deterministic-collectives"


def test_verify_resumes_it(job, call):
    status, report = verdict(call, "--nproc 3 --resume-at 2", f"{job.flags} {THREE}")
    assert (status, report["verdict"], report["steps"]["count"]) == (0, "identical", 4)


@pytest.mark.parametrize("kind", KINDS)
def test_verify_finds_a_racing_kernel_and_a_resume_that_forgets(call, kind):
    flags = f"{KINDS[kind][0]} --cross_entropy_loss_fusion false --train_iters 2 --trace"
    flags += " --global_batch_size 1 --eval_iters 0"
    status, report = verdict(call, "--nproc 1", flags, FAULT="racing kernel")
    assert (status, report["same_data"], report["first_difference"]["step"]) == (1, True, 1)
    status, report = verdict(call, "--nproc 1 --resume-at 1", flags, FAULT="state outside the checkpoint")
    assert (status, report["same_data"], report["first_difference"]["step"]) == (1, True, 2)


def test_it_trains_with_tensor_parallelism_as_without(call, folder):
    flags = f'{CURRENT} --train_iters 1 --megatron_extra_kwargs {{"attention_dropout":0}}'
    for size in (1, 2):
        ended = call(f"run --nproc {size}", f"{flags} --tensor_model_parallel_size {size} --run-dir tp{size}")
        assert ended.status == 0, str(ended)
    one, two = (steps(folder / f"tp{size}")[0] for size in (1, 2))
    assert two["data"] == one["data"] and two["grad-norm"] == pytest.approx(one["grad-norm"], 2e-2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--deterministic-mode --cross_entropy_loss_fusion true", "Pass --cross_entropy_loss_fusion false."),
        (f"{CURRENT} --streaming true", "With --streaming True"),
        ("--deterministic-mode --output_dir kept --add_version false", "would save over"),
    ],
)
def test_a_refusal_comes_before_the_first_step_in_its_own_spelling(call, folder, flags, message):
    (folder / "kept/checkpoint-4").mkdir(parents=True, exist_ok=True)
    shutil.rmtree(folder / "refused", ignore_errors=True)
    ended = call("run --nproc 1", f"{flags} --run-dir refused")
    assert ended.status == 2 and message in ended.err, str(ended)
    assert not (folder / "refused/steps.jsonl").exists()


def test_check_says_that_it_cannot_read_its_command_line(call):
    ended = call("check", "--deterministic-mode")
    assert ended.status == 2 and "cannot read" in ended.err and "verify" in ended.err, str(ended)
