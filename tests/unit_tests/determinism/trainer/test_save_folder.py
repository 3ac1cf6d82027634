"""No run of the built-in trainer loses a checkpoint."""

import contextlib
import errno
import resource
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch.distributed as dist

from megatron_det.checkpoints import save_folder
from megatron_det.checkpoints.save_folder import TRACKER
from megatron_det.errors import InputError
from megatron_det.rules.job import Job
from megatron_det.testing import run_on_ranks

from .runs import arguments, contents, steps, train

T = "--num-layers 1 --hidden-size 16 --seq-length 8 --global-batch-size 6 --deterministic-mode --train-iters 4"


def _train_all(launches):
    return [train(f"{T} {flags}") for flags in launches]


@pytest.fixture
def saves(tmp_path, monkeypatch):
    """What the rule sees of checkpoints at steps 2 and 4."""
    monkeypatch.chdir(tmp_path)
    for step in (2, 4):
        (folder := save_folder.step_folder(tmp_path / "ck", step)).mkdir(parents=True)
        (folder / ".metadata").touch()
        (folder / "__0_0.distcp").touch()
    (tmp_path / "ck" / TRACKER).write_text("4")
    (tmp_path / "link").symlink_to("ck")
    return tmp_path / "ck"


@pytest.mark.parametrize(
    ("tracker", "flags", "message"),
    [
        (None, "--save ck --load ck", f"write 4 into its {TRACKER}"),
        (None, "--save ck", "would overwrite"),
        ("2", "--save ck --load link", "up to iter_0000004"),
        ("4", "--save link --load ck --ckpt-step 2", "starts after step 2"),
        ("4", "--save ck --load ck/iter_0000002", "starts after step 2"),
        ("4", "--save ck/iter_0000002/more --load ck", "inside the checkpoint"),
        ("4", "--save ck --load ck --run-dir ck/iter_0000006", "inside the checkpoint"),
        ("4", "--load ck --tensorboard-dir link/iter_0000004", "inside the checkpoint"),
    ],
)
def test_a_run_that_would_overwrite_a_checkpoint_is_refused(saves, tracker, flags, message):
    (saves / TRACKER).write_text(tracker) if tracker else (saves / TRACKER).unlink()
    with pytest.raises(InputError, match=message):
        save_folder.to_load(Job.of(vars(arguments(flags))))


def test_what_a_save_left_when_it_was_cut_short_is_no_checkpoint(saves):
    resumable = arguments("--save ck --load ck --run-dir ck")
    (saves / TRACKER).write_text("2")
    save_folder.begin_save(saves, 4)
    assert save_folder.to_load(Job.of(vars(resumable))).name == "iter_0000002"
    save_folder.end_save(saves, 4)
    with pytest.raises(InputError, match="would overwrite"):
        save_folder.to_load(Job.of(vars(resumable)))
    (saves / "iter_0000004/.metadata").unlink()
    assert save_folder.to_load(Job.of(vars(resumable))).name == "iter_0000002"


HOLDER = """
import sys
from megatron_det.checkpoints.save_folder import held
with held(sys.argv[1]):
    print(flush=True)
    sys.stdin.read()
"""


@contextlib.contextmanager
def another_job(folder):
    """It holds the folder, and is killed at the end."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, folder], **pipes) as job:
        assert job.stdout.readline()
        yield
        job.kill()


def test_a_folder_that_is_in_use_or_unwritable_is_refused_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    flags = f"--run-dir {tmp_path}/run --save {tmp_path}"
    with another_job(tmp_path / "ck"):
        for busy, unwritable in run_on_ranks(_train_all, 3, [f"{flags}/ck", f"{flags}/file/ck"]):
            assert "another job is saving there" in busy and "cannot be written" in unwritable
    assert not (tmp_path / "run").exists()
    with save_folder.held(tmp_path / "ck"):  # the killed job has left no lock
        pass


@contextlib.contextmanager
def _full_disk(rank):
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100 if dist.get_rank() == rank else soft, hard))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def _saves_that_fail(folder):
    flags = f"{T} --num-layers 3 --pipeline-model-parallel-size 3 --save {folder} --load {folder} --exit-interval 1"
    train(flags)
    before, errors = contents(folder), []
    no_space = OSError(errno.ENOSPC, "No space left on device")
    for fault in (
        _full_disk(0),
        _full_disk(2),
        mock.patch("megatron.core.dist_checkpointing.serialization.save_config", side_effect=no_space),
    ):
        with fault:
            errors.append(train(flags))
        assert contents(folder) == before
        dist.barrier()
    assert train(flags) == []
    return errors


def test_a_full_disk_ends_every_rank_with_one_message_and_keeps_the_earlier_checkpoint(tmp_path):
    first, *others = run_on_ranks(_saves_that_fail, 3, tmp_path, timeout=120)
    assert others == [first, first]
    for error in first:
        assert error.startswith("cannot save step 2") and "free space" in error and "\n" not in error
    assert save_folder.latest(tmp_path).name == "iter_0000002"


def _stopped_before_the_tracker(folder):
    flags = f"{T} --save {folder}/ck --load {folder}/ck --save-interval 2 --run-dir {folder}/run"
    stop = mock.patch("megatron_det.trainer.checkpoints.write_atomically", side_effect=KeyboardInterrupt)
    with stop, contextlib.suppress(KeyboardInterrupt):
        train(flags)
    assert (folder / "ck/iter_0000002/.metadata").exists() and not (folder / "ck" / TRACKER).exists()
    assert train(flags) == []
    shutil.copytree(folder / "ck", folder / "copy")
    (folder / "copy" / TRACKER).unlink()
    return train(f"{T} --seed 5 --save {folder}/copy --load {folder}/copy")


def test_a_job_that_stopped_inside_its_save_goes_on_and_a_lost_tracker_is_refused(tmp_path):
    assert "would overwrite" in run_on_ranks(_stopped_before_the_tracker, 1, tmp_path)[0]
    assert len(steps(tmp_path / "run")) == 4
