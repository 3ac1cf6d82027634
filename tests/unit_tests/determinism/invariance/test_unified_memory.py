"""`--unified-memory`, as far as a CPU can see it."""

import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError
from megatron_det.rules.job import Job
from megatron_det.runtime import switches, unified_memory
from megatron_det.testing import run_on_ranks

from ..trainer.runs import steps, train


def _calls_on_a_mock_gpu():
    from megatron.core.inference import unified_memory as megatrons

    calls = []
    with Patches() as mocks:
        mocks.set(stack, "gpu_in_use", lambda: True)
        mocks.set(torch.cuda, "current_device", lambda: 3)
        for name in ("_cuda_beginAllocateToPool", "_cuda_endAllocateToPool", "_cuda_releasePool"):
            assert hasattr(torch._C, name)
            mocks.set(torch._C, name, lambda *args, name=name: calls.append((name, *args)))
        mocks.set(megatrons, "compile_allocator", lambda: None)
        with pytest.raises(InputError, match="CUDA_HOME"):
            unified_memory.allocate_there(Patches())
        mocks.set(megatrons, "create_unified_mempool", lambda: types.SimpleNamespace(id=7))
        with Patches() as patches:
            unified_memory.allocate_there(patches)
            calls.append("the run")
    return calls


def test_megatrons_pool_serves_the_whole_run_and_is_given_back():
    begin, run, end, release = run_on_ranks(_calls_on_a_mock_gpu, 1)[0]
    assert (begin, run) == (("_cuda_beginAllocateToPool", 3, 7), "the run")
    assert (end, release) == (("_cuda_endAllocateToPool", 3, 7), ("_cuda_releasePool", 3, 7))


def _resumed_with_the_flag(folder):
    events, flags = [], "--num-layers 1 --train-iters 2 --reference-layout dp=2"
    Patches().wrap(unified_memory, "allocate_there", lambda call, _: events.append("pool") or call())
    torch.nn.modules.module.register_module_parameter_registration_hook(lambda *_: events.append("weight"))
    train(f"{flags} --save {folder}/saves --save-interval 1 --run-dir {folder}/job")
    without, events[:] = set(events), []
    said = train(f"{flags} --load {folder}/saves --ckpt-step 1 --run-dir {folder}/replay --unified-memory")
    return without, events[:2], said


def test_it_acts_before_the_first_weight_and_is_no_change_to_a_resume(tmp_path):
    assert run_on_ranks(_resumed_with_the_flag, 1, tmp_path) == [({"weight"}, ["pool", "weight"], [])]
    assert steps(tmp_path / "replay") == steps(tmp_path / "job")[1:]


def test_what_has_a_pool_of_its_own_is_turned_off():
    job = Job.of({"cuda_graph_impl": "local", "nccl_ub": True})
    assert not switches.before_validation(job, gpu=True)
    found = switches.before_validation(job.changed({"unified_memory": True}), gpu=True)
    assert found == {"cuda_graph_impl": "none", "nccl_ub": False}


def _more_than_the_gpu_has():
    count = torch.cuda.get_device_properties(0).total_memory // 2**30 + 1

    def ends():
        tensors = [torch.full([2**30], i, dtype=torch.uint8, device="cuda") for i in range(count)]
        return [each[-1].item() for each in tensors]

    with pytest.raises(torch.OutOfMemoryError):
        ends()
    torch.cuda.empty_cache()
    with Patches() as patches, ThreadPoolExecutor(1) as thread:
        unified_memory.allocate_there(patches)
        return thread.submit(ends).result() == list(range(count))


@pytest.mark.gpu
def test_another_thread_can_hold_more_than_the_gpu_has():
    assert run_on_ranks(_more_than_the_gpu_has, 1, timeout=600) == [True]
