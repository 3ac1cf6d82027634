"""The table notices planted faults, and the absence of each patch that its rows need."""

import time
import traceback

import pytest

from megatron_det.collectives import Observer, observe
from megatron_det.compat.megatron.faults import fsdp_buffers
from megatron_det.compat.patches import Patches
from megatron_det.testing import run_on_ranks

from .rows import examine, make_step, reference_key, run_alone
from .table import RANKS

ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": ""}
SPLIT = ("llama", "tp4-sp", "native")
BIASED = ("moe-biased", "ep2-dp2", "native")
FSDP = ("llama", "megatron-fsdp4", "native")
TORCH_FSDP = ("llama", "torch-fsdp4", "native")


def upstream(owner, name):
    """Take one of our patches out, for a `with` block."""
    patches = Patches()
    patches.set(owner, name, getattr(owner, name).__wrapped__)
    return patches


def plant_each(references):
    from megatron.core.models.backends import WrappedTorchNorm
    from torch.distributed.device_mesh import DeviceMesh

    def outcome(row, spoil):
        weights, *results = references[reference_key(row)]
        spoil(step := make_step(row, weights))
        return examine(step, *results)

    def crash(row, owner, name):
        with upstream(owner, name):
            try:
                make_step(row, references[reference_key(row)][0])()
            except Exception:
                return traceback.format_exc()
        return ""

    def unmark(step):
        for parameter in step.chunks[0].parameters():
            parameter.sequence_parallel = False

    return {
        "unsummed norms": outcome(SPLIT, unmark).errors,
        "no reset": outcome(BIASED, lambda step: setattr(step, "build", lambda: None)).mismatch,
        "norm": crash(SPLIT, WrappedTorchNorm, "__new__"),
        "mesh": crash(TORCH_FSDP, DeviceMesh, "from_group"),
        "premul": crash(FSDP, fsdp_buffers(), "gradient_reduce_preprocessing"),
    }


@pytest.fixture(scope="module")
def references():
    return run_on_ranks(run_alone, 1, [reference_key(SPLIT), reference_key(BIASED)], env=ON_THE_CPU)[0]


@pytest.fixture(scope="module")
def planted(references):
    return run_on_ranks(plant_each, RANKS, references, env=ON_THE_CPU)[0]


def test_gradients_that_repeat_and_are_wrong_fail_against_one_rank(planted):
    wrong = {name for name, error in planted["unsummed norms"].items() if error > 1e-4}
    assert wrong and all("layernorm" in name for name in wrong)


def test_state_that_is_not_reset_fails_the_replay(planted):
    assert "differs from run 1" in planted["no reset"]


@pytest.mark.parametrize(
    ("patch", "error"),
    [
        ("norm", "sequence parallel not supported"),
        ("mesh", "cuda"),
        ("premul", "PREMUL_SUM"),
    ],
)
def test_a_step_fails_without(planted, patch, error):
    assert error.lower() in planted[patch].lower(), planted[patch]


class SlowGathers(Observer):
    running = 0

    def issued(self, operation):
        self.running += 1

    def started(self, operation):
        time.sleep(0.2)

    def finished(self, operation):
        self.running -= 1


def running_gathers(step):
    """How many are still writing to FSDP's buffers when the call that issued them returns."""
    fsdp = step.chunks[0].module
    weight = next(tensor for name, tensor in fsdp.raw_param.items() if "linear_qkv" in name)
    with observe(gathers := SlowGathers()):
        fsdp.all_gather_pipeline.all_gather_params([weight])
        count = gathers.running
    fsdp.all_gather_pipeline.reset()
    return count


def gather_with_and_without(weights):
    step = make_step((*FSDP[:2], "fixed-order"), weights)
    patched = running_gathers(step)
    with upstream(fsdp_buffers(), "_coalescing_manager"):
        return patched, running_gathers(step)


def test_fsdp_leaves_no_gather_running_on_gloo_only_with_its_patch(references):
    weights = references[reference_key(FSDP)][0]
    for patched, unpatched in run_on_ranks(gather_with_and_without, RANKS, weights, env=ON_THE_CPU):
        assert patched == 0 < unpatched
