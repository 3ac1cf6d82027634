"""One table, on every backend, at every size."""

import collections
import os

import pytest
import torch
import torch.distributed as dist

from megatron_det import register_backends
from megatron_det.collectives import check_order
from megatron_det.collectives.settings import NODE_VARIABLE
from megatron_det.testing import run_on_ranks
from megatron_det.testing.native_sums import record_native_sums

from . import strict
from .reference import OVER_NCCL
from .table import OTHERS, SUMS, run_table

ROWS = [*SUMS, *OTHERS]
SIZES = range(1, 9)
#: Ranks, ranks on a node, and the levels that follow. Groups end at rank 11, so the nodes of 8 are uneven.
NODES = [(12, 8, (4, 3)), (8, 4, (4, 2)), (6, 2, (2, 3)), (6, 3, (6,)), (4, 1, (4,))]


def _run(cases, device):
    """Each group is the last ranks of the world, so that a rank in the group is not the global one."""
    register_backends()
    strict.register()
    device = torch.device("cuda", torch.cuda.current_device()) if device == "cuda" else torch.device(device)
    world, results = dist.get_world_size(), {}
    for name, size, node, radices in cases:
        os.environ[NODE_VARIABLE] = str(node or world)
        group = dist.new_group(range(world - size, world), backend=name)
        if dist.get_rank() >= world - size:
            assert not radices or group.communicator.transport.radices == radices
            if name == "det_nccl":
                group.communicator.alone = False  # One GPU is enough to run NCCL itself.
            with record_native_sums() as sums:
                results[name, size, node] = run_table(group, device, native=name == "gloo")
            results[name, size, node]["native sums"] = [found.site for found in sums]
            if device.type == "cuda":
                group.communicator.settings = type(group.communicator.settings)()
                results[name, size, node]["order"] = list(check_order(group, device).failures)
            # Each gloo group has a thread that wakes 100 times a second, even when idle.
            dist.barrier(group)
            dist.destroy_process_group(group)
    return results


def _failures(cases, device):
    """(backend, row) -> [(size, ranks on a node, what failed)], over all ranks."""
    failures = collections.defaultdict(list)
    cases = [(*case, None, None)[:4] for case in cases]
    ranks = max(case[1] for case in cases)
    for results in run_on_ranks(
        _run, ranks, cases, device, env={**OVER_NCCL, "NCCL_ALGO": "Ring"}, timeout=540
    ):
        for (name, size, node), rows in results.items():
            for row, failed in rows.items():
                failures[name, row] += [(size, node, case) for case in failed]
    return dict(failures)


@pytest.fixture(scope="module")
def failures():
    backends = ["det_gloo"] if torch.cuda.device_count() else ["det_gloo", "det_strict"]
    # Some sizes run on nodes only. A flat group differs from the next in nothing but its number of rows.
    layouts = NODES + [(size,) for size in reversed(SIZES) if size not in {size for size, *_ in NODES}]
    # To keep the suite short, each backend leaves out one layout with levels.
    spared = [("det_strict", *NODES[0]), ("det_gloo", *NODES[2])]
    cases = [(name, *layout) for layout in layouts for name in backends if (name, *layout) not in spared]
    return _failures([*cases, ("gloo", 5)], "cpu")


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("backend", ["det_gloo", "det_strict"])
def test_each_entry_point_gives_the_specified_bits_at_one_to_twelve_ranks(failures, backend, row):
    if backend == "det_strict" and torch.cuda.device_count():
        pytest.skip("with a GPU, the strict transport takes CUDA tensors")
    assert failures[backend, row] == []


@pytest.mark.parametrize("row", SUMS)
def test_native_gloo_fails_each_sum_of_the_table(failures, row):
    assert failures["gloo", row]


def test_only_the_native_backend_makes_native_sums(failures):
    assert failures["gloo", "native sums"]
    assert not failures["det_gloo", "native sums"] and not failures.get(("det_strict", "native sums"))


@pytest.mark.gpu
def test_the_table_holds_for_cuda_tensors_on_ranks_that_share_a_gpu():
    failures = _failures([("det_gloo", 3), ("det_strict", 3)], "cuda")
    assert {row: failed for row, failed in failures.items() if failed} == {}
    assert len(failures) == 2 * (len(ROWS) + 2)


@pytest.mark.gpu
def test_the_table_holds_on_nccl():
    sizes = range(min(max(torch.cuda.device_count(), 4), 8), 0, -1)
    failures = _failures([("det_nccl", 4, 2), *[("det_nccl", size) for size in sizes]], "cuda")
    assert {row: failed for row, failed in failures.items() if failed} == {}
    assert len(failures) == len(ROWS) + 2
