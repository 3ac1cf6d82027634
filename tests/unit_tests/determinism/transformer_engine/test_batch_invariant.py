"""Megatron's batch-invariant mode: its own Python and its ordered sums, over stand-ins for four Triton kernels."""

import functools

import pytest
import torch

from megatron_det.compat.patches import Patches

from ..trainer.runs import steps
from .recipes import LLAMA, launch

MODE = "--batch-invariant-mode --attention-backend flash --flash-attention-version 3"
SMALL = f"{LLAMA} --train-iters 2 --hidden-dropout 0.1 --make-vocab-size-divisible-by 8"


def _fold(parts, output=None):
    total = functools.reduce(torch.add, parts.float()).to(parts.dtype)
    return total if output is None else output.copy_(total)


def _row_sums(x, parts, rows, stride, width, **_):
    """From the last column to the first, as torch's own sum does not."""
    parts.copy_(x.float().unflatten(1, (-1, width)).flip(-1).cumsum(-1)[..., -1].T)


def _rounding_each_sum():
    from megatron.core.ops.collectives import ordered_reduce

    def fold(_, given):
        return _fold(functools.reduce(torch.add, given["parts"])[None], given.get("output"))

    _stand_in()
    Patches().wrap(ordered_reduce, "ordered_fold", fold)


def _stand_in():
    from megatron.core.ops.collectives import ordered_reduce
    from megatron.core.ops.loss import vocab_sum
    from megatron.core.transformer import utils
    from megatron.core.transformer.custom_layers import batch_invariant_kernels as kernels

    if torch.cuda.device_count():
        return
    patches = Patches()
    patches.wrap(ordered_reduce, "ordered_fold", lambda _, given: _fold(**given))
    patches.set(vocab_sum, "_row_shard_sum_kernel", type("", (), {"__getitem__": lambda *_: _row_sums})())
    patches.set(kernels, "log_softmax", lambda x, dim: x - x.logsumexp(dim, keepdim=True))
    patches.set(kernels, "mean_dim", lambda x, dim, keepdim: x.sum(dim, keepdim) / x.size(dim))
    patches.wrap(utils, "set_attention_backend", lambda *_: None)  # FlashAttention has no stand-in


def run(folder, name, ranks, flags, before=_stand_in):
    said, sums = launch(ranks, f"{SMALL} {flags} --run-dir {folder / name}", before=before)
    assert not sums and not [text for text in said if "not yet verified with Megatron's batch" in text]
    return steps(folder / name)


def test_one_process_replays_its_ordered_tensor_parallel_sums(tmp_path, device):
    tp = "--tensor-model-parallel-size 4 --global-batch-size 2"
    job = run(tmp_path, "job", 4, f"{MODE} {tp} --reference-layout current")
    replay = "--global-batch-size 2 --reference-layout dp=1,tp=4"
    assert run(tmp_path, "replay", 1, f"{MODE} {replay}") == job
    assert run(tmp_path, "plain", 1, replay)[0]["grad-norm"] == pytest.approx(job[0]["grad-norm"], 2e-2)
    assert run(tmp_path, "control", 1, f"{MODE} {replay}", _rounding_each_sum)[0]["state"] != job[0]["state"]


def test_it_keeps_the_order_of_the_gradients_sums(tmp_path, device):
    flags, buckets = f"{MODE} --deterministic-collectives", "--overlap-grad-reduce --ddp-bucket-size 2000"
    saves = f"{tmp_path}/saves"
    lines = run(tmp_path, "one", 3, f"{flags} --save {saves} --save-interval 1")
    assert run(tmp_path, "other", 3, f"{flags} {buckets}") == lines
    assert run(tmp_path, "resumed", 3, f"{flags} --load {saves} --ckpt-step 1") == lines[1:]
    launch(3, f"{SMALL} {MODE} --deterministic-mode {buckets} --run-dir {tmp_path}/native", before=_stand_in)
    assert steps(tmp_path / "native")[-1]["state"] != lines[-1]["state"]
