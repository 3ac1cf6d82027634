"""The example script, on packed sequences whose number follows the data. SHAPES names a folder for kernels' shapes."""

import collections
import os
import pickle
import runpy
from functools import partial
from pathlib import Path

import torch
import transformer_engine_torch as tex
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.training import pretrain
from megatron.training.losses import language_model_loss
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_det.compat.patches import Patches
from megatron_det.invariance.hooks.threads import Threads


def forward_step(batches, model):
    batch, group = next(batches), parallel_state.get_context_parallel_group()
    length = batch["tokens"].shape[1]
    ends = [[0, length], [0, 8, length], [0, 8, 24, length]][int(batch["labels"].sum()) % 3]
    ends = torch.tensor(ends, dtype=torch.int32).cuda()
    own = tex.thd_get_partitioned_indices(ends, length, group.size(), group.rank())
    batch = {name: tensor.cuda().index_select(1, own) for name, tensor in batch.items()}
    packed = PackedSeqParams("thd", ends, ends, ends, ends, length, length)
    tokens, positions, mask = batch["tokens"], batch["position_ids"], batch["loss_mask"]
    losses = model(tokens, positions, None, labels=batch["labels"], loss_mask=mask, packed_seq_params=packed)
    return losses, partial(language_model_loss, mask)


class Shapes(TorchDispatchMode):
    """Of every product, softmax and norm. The stand-ins for GEMMs and attention are made of those."""

    seen = collections.Counter()  # noqa: RUF012

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(word in func.__name__ for word in ("mm", "softmax", "logsumexp", "rsqrt")):
            self.seen[
                func.__name__, *((a.shape, a.stride()) for a in args if isinstance(a, torch.Tensor))
            ] += 1
        return func(*args, **kwargs or {})


def watched(work, index):
    with Shapes():
        return work(index)


if __name__ == "__main__":
    with Patches() as patches:
        patches.set(
            __import__("megatron.training").training,
            "pretrain",
            lambda config, data, kind, _: pretrain(config, data, kind, forward_step),
        )
        if folder := os.environ.get("SHAPES"):
            from megatron.training import training

            patches.around(Threads, "run")(
                lambda run, own, work, *more: run(own, partial(watched, work), *more)
            )
            patches.wrap(training, "train_step", lambda call, _: watched(lambda _: call(), 0))
        runpy.run_path(str(Path(__file__).parents[4] / "examples/pretrain_script.py"), run_name="__main__")
    if folder:
        Path(folder, os.environ["RANK"]).write_bytes(pickle.dumps(Shapes.seen))
