import shutil

import pytest
import torch.distributed as dist

from megatron_det.checkpoints import save_folder
from megatron_det.testing import RankError, run_on_ranks

from .runs import DROPOUT, OVERLAP, PP2, SHARDED, VPP, steps, train

BASE = f"--deterministic-mode {DROPOUT} --num-layers 2 --global-batch-size 6 "
BASE += "--lr-decay-style cosine --lr-decay-iters 20"
# Name: ranks, steps, flags.
CASES = {
    "sharded": (3, 20, SHARDED),
    "sharded-overlap-bf16": (3, 4, f"{OVERLAP} --bf16 --deterministic-collectives"),
    "plain": (2, 4, PP2),
    "plain-vpp-bf16": (2, 4, f"{VPP} --bf16 --num-layers 4 --global-batch-size 4"),
    "experts": (2, 4, f"{SHARDED} --num-experts 2 --expert-model-parallel-size 2 --global-batch-size 4"),
}


def _straight_and_resumed(flags, total, folder):
    flags, saves = f"{BASE} {flags} --train-iters {total}", f"--save {folder}/saves --load {folder}/saves"
    return [
        train(f"{flags} --run-dir {folder}/straight"),
        train(f"{flags} --run-dir {folder}/resumed {saves} --exit-interval {total // 2}"),
        train(f"{flags} --run-dir {folder}/resumed {saves}"),
    ]


@pytest.mark.parametrize("case", CASES)
def test_a_restart_changes_no_bit(case, tmp_path):
    ranks, total, flags = CASES[case]
    assert run_on_ranks(_straight_and_resumed, ranks, flags, total, tmp_path)[0] == [[], [], []]
    assert len(steps(tmp_path / "straight")) == total
    assert steps(tmp_path / "resumed") == steps(tmp_path / "straight")


def _die_in_the_second_save(flags):
    import os

    from megatron_det.checkpoints import sharded

    save = sharded.save

    def save_and_die(state, directory):
        save(state, directory)
        if "iter_0000004" in directory.name and dist.get_rank() == 0:
            next(directory.glob("*.distcp")).write_bytes(b"half")
            os.kill(os.getpid(), 9)

    sharded.save = save_and_die
    train(flags)


def test_a_kill_during_a_save_leaves_the_previous_checkpoint_and_the_record(tmp_path):
    flags = f"{BASE} {SHARDED} --train-iters 5"
    resumable = (
        f"{flags} --run-dir {tmp_path}/run --save {tmp_path}/saves --load {tmp_path}/saves --save-interval 2"
    )
    with pytest.raises(RankError, match="SIGKILL"):
        run_on_ranks(_die_in_the_second_save, 3, resumable)
    assert save_folder.latest(tmp_path / "saves").name == "iter_0000002"
    assert len(steps(tmp_path / "run")) == 4
    assert run_on_ranks(_train_all, 3, [resumable, f"{flags} --run-dir {tmp_path}/straight"])[0] == [[], []]
    assert steps(tmp_path / "run") == steps(tmp_path / "straight")


def _train_all(launches):
    return [train(flags) for flags in launches]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    run_on_ranks(train, 1, f"{BASE} --train-iters 3 --exit-interval 2 --save {folder}")
    return folder


def test_a_resume_under_another_layout_says_that_the_bits_will_change(saved):
    (warning,) = run_on_ranks(train, 3, f"{BASE} {SHARDED} --train-iters 3 --load {saved}")[0]
    assert "bits will change" in warning and "data_parallel_size was 1 and is 3" in warning


def test_a_damaged_or_foreign_checkpoint_is_refused(saved, tmp_path):
    def damaged(name, pattern, change):
        shutil.copytree(saved, tmp_path / name)
        path = max((tmp_path / name).glob(pattern), key=lambda path: path.stat().st_size)
        path.write_bytes(change(path.read_bytes()))
        return f"{BASE} --train-iters 3 --load {tmp_path / name} --run-dir {tmp_path}/run"

    def flip(data):
        return data[:9000] + bytes([data[9000] ^ 1]) + data[9001:]

    launches = {
        damaged("flipped", "iter*/*.distcp", flip): "is corrupt",
        damaged("truncated", "iter*/.metadata", lambda data: data[:100]): "is corrupt",
        damaged("note", "iter*/megatron_det.json", lambda data: data[:100]): "is corrupt",
        damaged("tracker", "latest*", lambda data: b""): "is corrupt",
        damaged(
            "platform",
            "iter*/megatron_det.json",
            lambda data: data.replace(b'"format_version": 1', b'"format_version": 9'),
        ): "Upgrade",
        f"{BASE} --load {saved} --num-layers 4": "num_layers 2, not 4",
        f"{BASE} --load {tmp_path}/nowhere": "no checkpoint",
        f"{BASE} --save {saved}": "would overwrite",
    }
    for error, expected in zip(
        run_on_ranks(_train_all, 1, list(launches))[0], launches.values(), strict=True
    ):
        assert expected in error
    assert not (tmp_path / "run").exists()
