"""`--offload-to-host` keeps a replay near the size of one of its job's ranks, and changes no bit."""

import torch

from megatron_det.compat.patches import Patches
from megatron_det.offloading import activations, unified_memory
from megatron_det.offloading.activations import Activations
from megatron_det.testing import run_on_ranks

from ..trainer.runs import DROPOUT, PP2, SHARDED, TP2, steps, train, train_each
from . import accounting

MODEL = (
    f"--num-layers 2 --hidden-size 32 --seq-length 32 --global-batch-size 2 --bf16 {DROPOUT} --sequence-parallel "
    f"--num-experts 4 --moe-token-dispatcher-type alltoall --disable-bias-linear {SHARDED} --train-iters 2 "
    "--micro-batch-size 1 --reference-layout dp=2,tp=2,ep=2"
)
JOB, FLAG = f"{MODEL} {TP2} --expert-model-parallel-size 2", "--offload-to-host"


def _job(folder):
    train(f"{JOB} {PP2} --save {folder}/saves --save-interval 1 --run-dir {folder}/job")
    return accounting.count(f"{JOB} {PP2}").peak


def _replays(folder):
    counts = [accounting.count(f"{MODEL} {flag}") for flag in ("", FLAG)]
    replay = f"{JOB} --load {folder}/saves --ckpt-step 1 {FLAG}"
    said = train_each({"offloaded": replay, "recomputed": f"{replay} --recompute-activations"}, folder)
    Patches().set(activations, "to_host", torch.zeros_like)
    return counts, said, train(replay)


def test_one_process_has_the_jobs_bits_within_the_memory_of_one_of_its_eight_ranks(tmp_path):
    rank = max(run_on_ranks(_job, 8, tmp_path))
    (((plain, offloaded), said, with_a_bad_copy),) = run_on_ranks(_replays, 1, tmp_path)
    assert offloaded.peak <= 1.5 * rank < plain.peak / 3
    assert offloaded.moved and not offloaded.products_on_host
    assert said["offloaded"] == []
    assert steps(tmp_path / "offloaded") == steps(tmp_path / "recomputed") == steps(tmp_path / "job")[1:]
    assert "Step 2 does not reproduce the job" in with_a_bad_copy


def _first_events():
    events = []
    Patches().wrap(unified_memory, "allocate_there", lambda call, _: events.append("pool") or call())
    torch.nn.modules.module.register_module_parameter_registration_hook(lambda *_: events.append("weight"))
    train(f"--num-layers 1 --train-iters 1 --deterministic-mode {FLAG}")
    return events[:2]


def test_the_pool_serves_the_first_weight():
    assert run_on_ranks(_first_events, 1) == [["pool", "weight"]]


class _Keeping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, seen, *tensors):
        ctx.seen = seen
        ctx.save_for_backward(*tensors)
        return tensors[0].clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.seen += ctx.saved_tensors
        return None, *(None for _ in ctx.seen)


def test_saved_tensors_come_back_as_they_were_and_those_still_in_use_stay():
    weight, buffer, marked = torch.nn.Parameter(torch.ones(2)), torch.zeros(2), torch.ones(2)
    marked.main_grad, whole, seen, copied = "kept", torch.arange(24.0).view(4, 6), [], []
    output = _Keeping.apply(seen, weight, marked, None, buffer, whole.t()[1::2], whole[2])
    del whole
    with Patches() as patches:
        patches.wrap(
            activations, "to_host", lambda call, given: copied.append(given["tensor"].nbytes) or call()
        )
        (saved := Activations()).take([output])
        saved.offload()
    buffer.data.fill_(7)
    output.sum().backward()
    assert copied == [96] and seen[0] is weight and seen[1] is marked and seen[2] is None
    assert seen[3].tolist() == [7, 7]
    columns, row = seen[4:]
    assert (columns.stride(), columns.storage_offset(), row.tolist()[0]) == ((2, 6), 1, 12)
    assert torch.equal(columns, torch.arange(24.0).view(4, 6).t()[1::2])
    assert columns.untyped_storage() is row.untyped_storage()
