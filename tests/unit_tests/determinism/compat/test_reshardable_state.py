"""The distributed optimizer's state, in the form that any layout can load."""

from megatron_det.testing import run_on_ranks

from ..trainer.runs import SHARDED, steps, train


def _save_and_resume(folder):
    flags = f"--deterministic-mode --num-layers 1 --train-iters 2 {SHARDED}"
    flags += " --overlap-grad-reduce --ddp-bucket-size 1000"
    train(f"{flags} --run-dir {folder}/whole --save {folder}/saves --save-interval 1")
    return train(f"{flags} --run-dir {folder}/resumed --load {folder}/saves --ckpt-step 1")


def test_buckets_with_padding_are_saved_in_place(tmp_path):
    assert run_on_ranks(_save_and_resume, 3, tmp_path)[0] == []
    assert steps(tmp_path / "resumed") == steps(tmp_path / "whole")[1:]
