"""Symmetric memory is used only where it gives the bits of the sums that are sent, and then by every rank."""

import contextlib
import datetime
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_det.collectives import nodes, schedule, symmetric_memory
from megatron_det.collectives.settings import NODE_VARIABLE, SCRATCH_VARIABLE, SYMMETRIC_VARIABLE
from megatron_det.compat import nvml
from megatron_det.compat.torch import symmetric
from megatron_det.compat.torch.c10d import public
from megatron_det.numerics.ordered_sum import ordered_sum_with_torch
from megatron_det.testing import run_on_ranks

from . import modelled
from .reference import expected_sum, operands, raw

RANKS, SHARE = 4, 70_001


def _kernel(change):
    def peer_sum(row, distances, out, average, programs):
        ordered_sum_with_torch(change(modelled.rows_at(row, distances, len(out))), out, average=average)

    return mock.patch.object(symmetric_memory, "peer_sum", peer_sum)


def _torchs(name, **how):
    return mock.patch.object(torch._C._distributed_c10d._SymmetricMemory, name, **how)


def _stale():
    seen = []
    return _kernel(lambda rows: (seen.append(rows), seen[0].clone())[1])


#: What is wrong on one rank, and what that rank is told.
FAULTS = {
    "another order": (lambda: _kernel(lambda rows: rows.roll(1, 0)), "other bits"),
    "flushed subnormals": (lambda: _kernel(lambda rows: rows * (rows.abs() > 1e-38)), "other bits"),
    "stale reads": (_stale, "other bits"),
    "no compiler": (lambda: _kernel(lambda rows: 1 / 0), "division by zero"),
    "no memory": (lambda: _torchs("empty_strided_p2p", side_effect=RuntimeError("out of memory")), "out of"),
    "another backend": (lambda: _torchs("get_backend", return_value="NVSHMEM"), "NVSHMEM"),
    "no NVLink": (lambda: mock.patch.object(nvml, "_library", lambda: modelled.NVML(link=5)), ""),
    "no NVML": (lambda: mock.patch.object(nvml, "_library", side_effect=OSError), ""),
    "a shared GPU": (lambda: mock.patch.object(symmetric, "gpu_uuid", lambda _: mock.Mock(int=1 << 100)), ""),
    "another container": (lambda: mock.patch.dict(os.environ, TMPDIR="/"), ""),
    "another number of rendezvous": (lambda: mock.patch.object(symmetric, "made", 99), ""),
    # The last, since no rank tries again after it.
    "a failed rendezvous": (
        lambda: _torchs("rendezvous", side_effect=RuntimeError("no handle")),
        "no handle",
    ),
}


def _sums(gpu, kinds=((torch.float32, "SUM"),), **env):
    """On a new group: whether sums of several windows are right, whether they used the memory, and any warning."""
    group, rank, right = modelled.new_group(**env), dist.get_rank(), True
    group.communicator.transport.gather_bytes = 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dtype, reduction in kinds:
            rows, op = operands(RANKS, RANKS * SHARE + 2, dtype), getattr(dist.ReduceOp, reduction)
            expected, whole = expected_sum(rows, reduction == "AVG"), rows[rank].clone()
            public("reduce_scatter")(share := whole.new_empty(SHARE), whole[:-2], op, group)
            scattered = gpu.counts.pop("peer sums", 0)
            dist.all_reduce(whole, op, group)
            right &= raw(whole) == raw(expected) and raw(share) == raw(expected[:-2].view(RANKS, -1)[rank])
    used = bool(gpu.counts.pop("peer sums", 0))
    dist.destroy_process_group(group)
    return right, used, " ".join(str(each.message) for each in caught), bool(scattered)


def _cases():
    gpu, rank = modelled.install(), dist.get_rank()
    symmetric._TIMEOUT = datetime.timedelta(seconds=10)
    kinds = [(torch.float32, "AVG"), (torch.bfloat16, "AVG"), (torch.float16, "SUM"), (torch.float64, "SUM")]
    found = {"one node": _sums(gpu, kinds), "two nodes": _sums(gpu, kinds, **{NODE_VARIABLE: "2"})}
    with (
        mock.patch("socket.gethostname", lambda: f"host{rank}"),
        mock.patch.object(nvml, "_library", lambda: modelled.NVML((7, 1, 3), link=5)),
    ):
        found["a domain of hosts"] = _sums(gpu)
    found["off"] = _sums(gpu, **{SYMMETRIC_VARIABLE: "0"})
    with mock.patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS="1" if rank == 1 else "8"):
        found["one queue"] = _sums(gpu, **{SCRATCH_VARIABLE: "4"})
    for name, (fault, _) in FAULTS.items():
        if name == "a failed rendezvous":
            symmetric._TIMEOUT = datetime.timedelta(seconds=0.5)
        symmetric.made = 0
        with fault() if rank == 1 else contextlib.nullcontext():
            found[name] = _sums(gpu)
    return found | {"after a failed rendezvous": _sums(gpu)}


@pytest.fixture(scope="module")
def ranks():
    return run_on_ranks(_cases, RANKS, env={SCRATCH_VARIABLE: "1"}, timeout=200)


@pytest.mark.parametrize("name", ["one node", "two nodes", "a domain of hosts"])
def test_ranks_that_share_nvlink_read_each_others_memory_and_get_the_specified_bits(ranks, name):
    assert [each[name] for each in ranks] == [(True, True, "", True)] * RANKS


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_on_one_rank_makes_all_send_their_sums_and_changes_no_bit(ranks, name):
    assert [each[name][:2] for each in ranks] == [(True, False)] * RANKS
    warning = ranks[1][name][2]
    assert FAULTS[name][1] in warning and bool(warning) == bool(FAULTS[name][1])


@pytest.mark.parametrize("name", ["off", "after a failed rendezvous"])
def test_it_is_not_tried(ranks, name):
    assert [each[name] for each in ranks] == [(True, False, "", False)] * RANKS


def test_if_any_rank_has_one_queue_then_all_send_what_could_be_deferred(ranks):
    assert [each["one queue"] for each in ranks] == [(True, True, "", False)] * RANKS


DOMAIN = "07" + "00" * 15


@pytest.mark.parametrize(
    ("fabrics", "env", "expected"),
    [
        ([(7, 1, 3)] * 4, {}, f"{DOMAIN}.1"),
        ([(7, 1, 3)] * 4, {"NCCL_MNNVL_CLIQUE_ID": "5"}, f"{DOMAIN}.5"),
        ([(7, 1, 3)] * 4, {"NCCL_MNNVL_CLIQUE_ID": "-2"}, "host"),
        ([(7, 1, 3)] * 4, {"NCCL_MNNVL_ENABLE": "0"}, "host"),
        ([(7, 1, 3)] * 4, {"NCCL_P2P_DISABLE": "1"}, "host"),
        ([(7, 1, 3), (7, 2, 3)], {}, "host"),
        ([(7, 1, 3), (7, 1, 2)], {}, "host"),
        ([(0, 0, 3)] * 8, {}, "host"),
    ],
)
def test_a_node_is_an_nvlink_domain_where_nccl_would_use_one(fabrics, env, expected):
    with (
        mock.patch.dict(os.environ, env, NCCL_HOSTID="host"),
        mock.patch.object(nvml, "_library", lambda: modelled.NVML(*fabrics)),
    ):
        assert (nodes.node_of(0, None, over_nvlink=True), nodes.node_of(0, None)) == (expected, "host")


@pytest.mark.parametrize(
    ("size", "node", "expected"),
    [(72, 72, (72,)), (64, 8, (8, 4, 2)), (128, 64, (64, 2)), (144, 72, (8, 2, 9)), (6, 3, (1, 6))],
)
def test_memory_is_shared_by_the_largest_subtree_of_the_order_that_lies_in_a_domain(size, node, expected):
    assert schedule.shared_radices([rank // node for rank in range(size)]) == expected
