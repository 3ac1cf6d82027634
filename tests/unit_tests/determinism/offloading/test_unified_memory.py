"""CUDA's unified memory, as far as a CPU can see it."""

import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError
from megatron_det.offloading import unified_memory
from megatron_det.rules.job import Job
from megatron_det.runtime import switches
from megatron_det.testing import run_on_ranks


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


def _moves_on_a_mock_gpu():
    from megatron.core.inference import unified_memory as megatrons

    calls, library = [], types.SimpleNamespace()
    for name in ("managed_prefetch", "managed_advise_preferred_location"):
        setattr(
            library,
            name,
            lambda _, size, device, *__, name=name: calls.append((name, size.value, device)) or 0,
        )
    with Patches() as mocks:
        mocks.set(stack, "gpu_in_use", lambda: True)
        mocks.set(torch.cuda, "current_device", lambda: 3)
        mocks.set(torch.cuda, "current_stream", lambda: types.SimpleNamespace(cuda_stream=0))
        mocks.set(megatrons, "_get_ctypes_lib", lambda: library)
        tensor = torch.ones(8).as_subclass(type("OnTheGpu", (torch.Tensor,), {"is_cuda": True}))
        unified_memory.keep_on_host(tensor)
        unified_memory.move(tensor[:2], to_device=True)
    return calls


def test_pages_move_through_megatrons_own_functions():
    advice, out, back = run_on_ranks(_moves_on_a_mock_gpu, 1)[0]
    assert advice == ("managed_advise_preferred_location", 32, -1)
    assert (out, back) == (("managed_prefetch", 32, -1), ("managed_prefetch", 8, 3))


def test_what_has_a_pool_of_its_own_is_turned_off():
    job = Job.of({"cuda_graph_impl": "local", "nccl_ub": True})
    assert not switches.before_validation(job, gpu=True)
    found = switches.before_validation(job.changed({"offload_to_host": True}), gpu=True)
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
