"""A resume is exact, or says why not."""

import dataclasses
import json
import shutil

import pytest
import torch.distributed as dist

from megatron_det.records.run import load_run
from megatron_det.testing import RankError, run_on_ranks

from ..trainer.runs import steps, train
from .test_examples import _attached, needs_training

SMALL = "--deterministic-mode --num-layers 1 --global-batch-size 2"


def edited(saves, copy, **entries):
    """A copy of the checkpoints, with other entries in the metadata."""
    (path,) = shutil.copytree(saves, copy).glob("iter*/megatron_det.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))
    return copy


def _resume_the_trainer(folder):
    text = "".join(f"line {number}\n" for number in range(99))
    (folder / "a.txt").write_text(text)
    (folder / "moved.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    flags, saves = f"{SMALL} --train-iters 3 --data-path {folder}/a.txt", folder / "saves"
    train(f"{flags} --save {saves} --exit-interval 2")
    changes = {
        "longer": "--train-iters 4 --log-interval 2 --init-method-std 0.5",
        "moved": f"--data-path {folder}/moved.txt",
        "rates": "--lr 0.5 --clip-grad 0.1 --hidden-dropout 0.5",
        "decay": "--lr-decay-style linear --train-iters 4",
        "digest": f"--load {edited(saves, folder / 'digest', state='0' * 16)}",
        "aux": f"--load {edited(saves, folder / 'aux', **{'aux-state': '0' * 16})}",
        "malformed": f"--load {edited(saves, folder / 'malformed', derived=[1])}",
    }
    said = {name: train(f"{flags} --load {saves} {change}") for name, change in changes.items()}
    (folder / "a.txt").write_text(text.replace("line 7", "lime 7"))
    return {**said, "edited": train(f"{flags} --load {saves}")}


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    return run_on_ranks(_resume_the_trainer, 1, tmp_path_factory.mktemp("trainer"))[0]


def test_what_changes_no_bit_gets_no_warning(said):
    assert said["longer"] == said["moved"] == []


@pytest.mark.parametrize(
    ("case", "phrases"),
    [
        ("rates", ["lr was 0.001 and is 0.5", "clip_grad was 1.0 and is 0.1", "hidden_dropout was 0.0"]),
        ("decay", ["lr_decay_style was constant and is linear", "train_iters was 3 and is 4"]),
        ("aux", ["a step counter or the loss scale was not restored"]),
        ("edited", ["the training data is not the same"]),
    ],
)
def test_the_trainer_names_what_changed(said, case, phrases):
    (warning,) = said[case]
    assert all(phrase in warning for phrase in phrases), warning


def test_the_trainer_refuses_a_state_that_is_not_the_saved_one(said):
    assert "was saved with the digest 0000000000000000" in said["digest"]
    assert "megatron_det.json is corrupt" in said["malformed"]


def _script(flags):
    from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset

    MockGPTLowLevelDataset.size = 3
    return _attached(f"{SMALL} {flags}")[0]


def script(flags, ranks=1):
    return run_on_ranks(_script, ranks, flags, backend=None, timeout=90)[0]


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("script")
    script(f"--save {folder} --save-interval 2 --exit-interval 2")
    return folder


@needs_training
def test_a_longer_run_is_told_of_its_shuffle_only_if_that_changes(saves):
    flags = f"--load {saves} --override-opt-param-scheduler --exit-interval 3"
    assert script(f"{flags} --train-iters 5") == []
    (warning,) = script(f"{flags} --train-iters 4000 --clip-grad 0.5")
    for phrase in ("train_iters was 4 and is 4000", "number of epochs", "clip_grad was 1.0 and is 0.5"):
        assert phrase in warning


@needs_training
def test_the_record_has_the_values_that_megatron_takes_from_the_checkpoint(saves, tmp_path):
    flags = "--use-checkpoint-opt-param-scheduler --lr-decay-style cosine --lr-decay-iters 9 --adam-beta2 0.5"
    (warning,) = script(f"--load {saves} {flags} --run-dir {tmp_path}")
    assert "adam_beta2 is 0.999 and not 0.5" in warning and "lr" not in warning
    arguments = load_run(tmp_path).header["arguments"]
    assert [arguments[name] for name in ("lr_decay_style", "lr_decay_iters", "adam_beta2")] == [
        "constant",
        4,
        0.999,
    ]


@needs_training
def test_a_scripts_state_is_checked_if_all_of_it_was_loaded(saves, tmp_path):
    load = f"--load {edited(saves, tmp_path / 'other', state='0' * 16)} --exit-interval 3"
    with pytest.raises(RankError, match="was saved with the digest 0000000000000000"):
        script(load)
    (warning,) = script(f"{load} --no-load-optim --no-load-rng")
    assert "--no-load-optim" in warning and "--no-load-rng" in warning and "digest" not in warning
    assert script(f"{load} --finetune") == []


def _with_a_flag_of_its_own(flags):
    from megatron_det.compat.megatron import scripts
    from megatron_det.compat.patches import Patches

    def add_flag(parser):
        parser.add_argument("--mixture-file")
        return parser

    def parse_args(call, given):
        given["extra_args_provider"] = add_flag
        return call()

    scripts.hook(Patches(), "parse_args", parse_args, module="arguments")
    return _script(flags)


@needs_training
def test_files_are_known_by_their_content_and_a_scripts_own_flags_count(tmp_path):
    def run(flags):
        flags += f" --mixture-file {tmp_path}/a --save {tmp_path}/ck --load {tmp_path}/ck --save-interval 1"
        return run_on_ranks(_with_a_flag_of_its_own, 1, f"{flags} --exit-interval 1", backend=None)[0]

    for name in "abc":
        (tmp_path / name).write_text("same")
    run(f"--merge-file {tmp_path}/a --tokenizer-model {tmp_path}/b")
    (tmp_path / "a").write_text("other")
    megatrons, own = run(f"--merge-file {tmp_path}/a --tokenizer-model {tmp_path}/c")
    assert megatrons.endswith(": the file that merge_file names is not the same.")
    assert "may change the bits: mixture_file content was" in own


@needs_training
def test_a_checkpoint_without_our_metadata_is_not_passed_in_silence(saves, tmp_path):
    next(shutil.copytree(saves, tmp_path / "bare").glob("iter*/megatron_det.json")).unlink()
    (warning,) = script(f"--load {tmp_path}/bare --exit-interval 3")
    assert "has no megatron_det.json" in warning


def _with_one_stream_for_all(flags):
    """Key the streams as Megatron did before 0.21: data-parallel ranks are replicas."""
    from megatron_det.compat.megatron import scripts
    from megatron_det.compat.patches import Patches

    def get_rng_state(call, given):
        return dataclasses.replace(call(), global_shape=(1,), global_offset=(0,), replica_id=dist.get_rank())

    scripts.hook(Patches(), "get_rng_state", get_rng_state, module="checkpointing")
    return _script(flags)


@needs_training
def test_each_rank_resumes_its_own_random_streams(tmp_path):
    def run(flags):
        flags += " --num-experts 4 --expert-model-parallel-size 2 --moe-router-force-load-balancing"
        flags += " --disable-bias-linear --global-batch-size 4 --train-iters 3"
        return run_on_ranks(_with_one_stream_for_all, 2, flags, backend=None, timeout=90)[0]

    saves = tmp_path / "saves"
    run(f"--save {saves} --save-interval 2 --run-dir {tmp_path}/straight")
    shutil.rmtree(saves / "iter_0000003")
    assert "bits will change" not in str(run(f"--load {saves} --ckpt-step 2 --run-dir {tmp_path}/resumed"))
    assert steps(tmp_path / "resumed") == steps(tmp_path / "straight")[2:]

    without = edited(saves, tmp_path / "without", random_streams=False)
    run(f"--load {without} --ckpt-step 2 --run-dir {tmp_path}/control")
    assert steps(tmp_path / "control")[0]["lm loss"] != steps(tmp_path / "resumed")[0]["lm loss"]

    path = saves / "iter_0000002/megatron_det_rng/rank-1.pt"
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(RankError, match=r"rank-1\.pt is missing or corrupt"):
        run(f"--load {saves} --ckpt-step 2")
