"""Any TP and EP size on Transformer Engine's layers, through a script on megatron.training."""

import pytest

from ..trainer.runs import DROPOUT, PP2, TP2, steps
from .recipes import DEEPSEEK, EP, LLAMA, OVERLAP, SHARDED, launch

TP4 = "--tensor-model-parallel-size 4"
ODD = "--hidden-size 24 --ffn-hidden-size 44 --seq-length 12 --global-batch-size 4 --clip-grad 0.5"
# Megatron's warm-up of SwiGLU needs an even width.
TIED_LLAMA = LLAMA.replace("--untie-embeddings-and-output-weights", "") + " --ffn-hidden-size 88"


def run(folder, name, ranks, flags):
    said, _ = launch(
        ranks, f"{DROPOUT} --sequence-parallel --train-iters 2 {flags} --run-dir {folder / name}"
    )
    assert not [text for text in said if "bits will change" in text]
    return steps(folder / name)


@pytest.mark.parametrize("model", ["", TIED_LLAMA], ids=["gpt", "llama-bf16"])
def test_tp4s_bits_on_smaller_sizes(model, tmp_path, device):
    flags = f"{ODD} {model} --reference-layout tp=4"
    first = run(tmp_path, "tp4", 4, f"{flags} {TP4}")
    assert run(tmp_path, "tp1", 1, flags) == first
    assert run(tmp_path, "tp2", 4, f"{flags} {TP2} {PP2 if model else OVERLAP}") == first


def test_deepseek_on_eight_ranks_is_continued_by_one_process(tmp_path, device):
    flags = f"{DEEPSEEK} --global-batch-size 4 --dist-ckpt-optim-fully-reshardable"
    saving = f"--reference-layout dp=2,tp=2 --save {tmp_path}/saves --save-interval 1"
    whole = run(tmp_path, "whole", 8, f"{flags} {TP2} {PP2} {EP} {SHARDED} {saving}")
    assert (
        run(tmp_path, "continued", 1, f"{flags} --layout-invariant --load {tmp_path}/saves --ckpt-step 1")
        == whole[1:]
    )
    assert run(tmp_path, "afresh", 1, f"{flags} --reference-layout dp=2,tp=2") == whole
    assert run(tmp_path, "control", 1, f"{flags} --reference-layout dp=2")[0]["state"] != whole[0]["state"]
