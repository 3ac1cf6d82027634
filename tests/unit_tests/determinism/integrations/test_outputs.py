"""No output lands on an input, and no script loses a checkpoint."""

import argparse
import os
import runpy
import shutil
import sys

import pytest

from megatron_det.checkpoints import save_folder
from megatron_det.cli import main
from megatron_det.errors import InputError
from megatron_det.rules.job import Job
from megatron_det.runtime.request_variable import Request
from megatron_det.testing import RankError, run_on_ranks

from ..golden.files import lines, write_run
from ..trainer.runs import contents
from .test_examples import SCRIPT, attached, needs_training


@pytest.fixture
def owned(tmp_path, monkeypatch):
    """Two runs, golden values, a checkpoint and a case."""
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        write_run(tmp_path / name, lines(3))
    (tmp_path / "b/steps.jsonl").rename("moved.txt")
    (tmp_path / "b/steps.jsonl").symlink_to("../moved.txt")
    os.mkfifo("pipe")
    for name in ("a/trace/0a/rank-0.bin", "ck/iter_0000002/.metadata", "case/model_config.yaml"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("MODEL_ARGS:\n  --train-iters: 1\n")
    (tmp_path / "ck" / save_folder.TRACKER).write_text("2")
    assert main(["golden", "record", "a", "-o", "golden.json"]) == 0
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        "diff a b --html a/run.json",
        "diff a b --json --html b/../a/steps.jsonl",
        "diff a b --html moved.txt",
        "diff a b --html pipe",
        "diff a b --html ck/iter_0000002/.metadata",
        "golden record a -o a/trace/0a/rank-0.bin",
        "golden record b -o moved.txt",
        f"golden record a -o ck/{save_folder.TRACKER}",
        "golden record golden.json --metric grad-norm -o ./golden.json",
        "test case --nproc 1 --update --golden case/model_config.yaml",
    ],
)
def test_an_output_file_never_lands_on_what_a_user_has(owned, command, capsys):
    before = contents(owned)
    assert main(command.split()) == 2
    assert "Name another file" in "".join(capsys.readouterr())
    assert contents(owned) == before


def test_an_output_file_may_lie_in_a_run_folder_and_replace_itself(owned):
    for _ in range(2):
        assert main(["diff", "a", "b", "--html", "a/page.html"]) == 0
        assert main(["golden", "record", "a", "-o", "a/golden.json"]) == 0


@pytest.mark.parametrize("frequent", ["job/ck", "job", "base"])
def test_non_persistent_checkpoints_may_not_lie_around_the_others(frequent):
    args = argparse.Namespace(
        save="job/ck", load="base", non_persistent_ckpt_type="global", non_persistent_global_ckpt_dir=frequent
    )
    with pytest.raises(InputError, match="Megatron removes"):
        save_folder.refuse_outputs_in_checkpoints(Job.of(vars(args)))


SMALL = "--deterministic-mode --num-layers 1 --save-interval 2"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("script") / "ck"
    attached(1, f"{SMALL} --save {folder}")
    return folder


@needs_training
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--load {ck} --save {ck} --ckpt-step 2 --clip-grad 0.1", "starts after step 2"),
        ("--load {ck} --save {ck} --finetune", "would overwrite"),
        (
            "--save {ck}/new --non-persistent-ckpt-type global --non-persistent-global-ckpt-dir {ck}",
            "removes",
        ),
        ("--save {ck} --seed 5", "would overwrite"),
        ("--save {ck}/latest_checkpointed_iteration.txt/ck", "cannot be written"),
    ],
)
def test_a_script_is_refused_what_the_built_in_trainer_is(saved, tmp_path, flags, message):
    before = contents(ck := shutil.copytree(saved, tmp_path / "ck"))
    with pytest.raises(RankError, match=f"InputError: .*{message}"):
        attached(1, f"{SMALL} {flags.format(ck=ck)} --run-dir {tmp_path}/run")
    assert contents(tmp_path) == before


@needs_training
@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata"])
def test_a_scripts_checkpoint_that_lacks_a_file_gets_one_message(saved, tmp_path, name):
    (shutil.copytree(saved, tmp_path / "ck") / "iter_0000004" / name).unlink()
    with pytest.raises(RankError, match="InputError: Megatron cannot load"):
        attached(1, f"{SMALL} --load {tmp_path}/ck")


def _with_its_own_path(flags, path):
    """A script that sets --save in its run config, and saves once more before it trains."""
    from megatron.training import argument_utils, training

    import megatron_det

    sys.argv = [SCRIPT, *flags.split()]
    megatron_det.attach()
    build, train = argument_utils.pretrain_cfg_container_from_args, training.train

    def config(*args):
        built = build(*args)
        built.checkpoint.save = path
        return built

    def save_and_train(step, model, optimizer, schedule, *args, **kwargs):
        training.save_checkpoint(4, model, None, None, 0)
        return train(step, model, optimizer, schedule, *args, **kwargs)

    argument_utils.pretrain_cfg_container_from_args, training.train = config, save_and_train
    runpy.run_path(SCRIPT, run_name="__main__")


@needs_training
@pytest.mark.parametrize("redirected", [False, True])
def test_a_scripts_own_path_and_own_save_leave_the_loaded_checkpoint_whole(saved, tmp_path, redirected):
    before = contents((ck := shutil.copytree(saved, tmp_path / "ck")) / "iter_0000004")
    env = Request(prefix=str(tmp_path / "first")).environment() if redirected else {}
    flags = f"{SMALL} --load {ck} --train-iters 5 --override-opt-param-scheduler"
    run_on_ranks(_with_its_own_path, 1, flags, str(ck), backend=None, env=env)
    assert contents(ck / "iter_0000004") == before
    assert (ck / "iter_0000005").exists() != redirected
    assert (tmp_path / "first-checkpoints/iter_0000005").exists() == redirected
