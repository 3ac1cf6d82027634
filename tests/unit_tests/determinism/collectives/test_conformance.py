"""One table, on every backend, at every size."""

import collections

import pytest
import torch
import torch.distributed as dist

from megatron_det import register_backends
from megatron_det.collectives import check_order
from megatron_det.testing import run_on_ranks
from megatron_det.testing.native_sums import record_native_sums

from . import strict
from .reference import OVER_NCCL
from .table import OTHERS, SUMS, run_table

ROWS = [*SUMS, *OTHERS]
SIZES = range(1, 9)


def _run(cases, device):
    """Each group is the last ranks of the world, so that a rank in the group is not the global one."""
    register_backends()
    strict.register()
    device = torch.device("cuda", torch.cuda.current_device()) if device == "cuda" else torch.device(device)
    world, results = dist.get_world_size(), {}
    for name, size in cases:
        group = dist.new_group(range(world - size, world), backend=name)
        if dist.get_rank() >= world - size:
            if name == "det_nccl":
                group.communicator.alone = False  # One GPU is enough to run NCCL itself.
            with record_native_sums() as sums:
                results[name, size] = run_table(group, device, native=name == "gloo")
            results[name, size]["native sums"] = [found.site for found in sums]
            if device.type == "cuda":
                group.communicator.settings = type(group.communicator.settings)()
                results[name, size]["order"] = list(check_order(group, device).failures)
            # Each gloo group has a thread that wakes 100 times a second, even when idle.
            dist.barrier(group)
            dist.destroy_process_group(group)
    return results


def _failures(cases, device):
    """(backend, row) -> [(size, what failed)], over all ranks."""
    failures = collections.defaultdict(list)
    ranks = max(size for _, size in cases)
    for results in run_on_ranks(_run, ranks, cases, device, env=OVER_NCCL, timeout=540):
        for (name, size), rows in results.items():
            for row, failed in rows.items():
                failures[name, row] += [(size, case) for case in failed]
    return dict(failures)


@pytest.fixture(scope="module")
def failures():
    backends = ["det_gloo"] if torch.cuda.device_count() else ["det_gloo", "det_strict"]
    return _failures([(name, size) for size in reversed(SIZES) for name in backends] + [("gloo", 5)], "cpu")


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("backend", ["det_gloo", "det_strict"])
def test_each_entry_point_gives_the_specified_bits_at_one_to_eight_ranks(failures, backend, row):
    if backend == "det_strict" and torch.cuda.device_count():
        pytest.skip("with a GPU, the strict transport takes CUDA tensors")
    assert failures[backend, row] == []


@pytest.mark.parametrize("row", SUMS)
def test_native_gloo_fails_each_sum_of_the_table(failures, row):
    assert failures["gloo", row]


def test_only_the_native_backend_makes_native_sums(failures):
    assert failures["gloo", "native sums"]
    assert not failures["det_gloo", "native sums"]


@pytest.mark.gpu
def test_the_table_holds_for_cuda_tensors_on_ranks_that_share_a_gpu():
    failures = _failures([("det_gloo", 3), ("det_strict", 3)], "cuda")
    assert {row: failed for row, failed in failures.items() if failed} == {}
    assert len(failures) == 2 * (len(ROWS) + 2)


@pytest.mark.gpu
def test_the_table_holds_on_nccl():
    sizes = range(min(max(torch.cuda.device_count(), 4), 8), 0, -1)
    failures = _failures([("det_nccl", size) for size in sizes], "cuda")
    assert {row: failed for row, failed in failures.items() if failed} == {}
    assert len(failures) == len(ROWS) + 2
