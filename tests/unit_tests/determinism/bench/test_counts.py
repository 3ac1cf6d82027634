"""What a step's sums launch, send and hold, counted under `det_nccl`'s own code."""

import contextlib
import io
import json
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_det.bench import fake_nccl
from megatron_det.bench.streams import FakeGPU
from megatron_det.cli import bench
from megatron_det.collectives import transports, work
from megatron_det.collectives.settings import SCRATCH_VARIABLE
from megatron_det.compat.patches import Patches
from megatron_det.compat.torch.c10d import public
from megatron_det.errors import InputError
from megatron_det.testing import run_on_ranks

pytestmark = pytest.mark.only_in("oldest")

OVERLAP = "--use-distributed-optimizer --overlap-grad-reduce"
JOBS = {"llama-8b": OVERLAP, "gpt-8b": f"{OVERLAP} --recipe gpt-8b", "one bucket": ""}
SMALL = f"{OVERLAP} --recipe gpt-8b --num-layers 4 --hidden-size 2048 --vocab-size 1024 --ddp-bucket-size 16000000"


def _count(flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert bench.main(["counts", "--json", "--ranks-per-node", "8", "64", *flags.split()]) == 0
    return json.loads(output.getvalue())


def _kept_by_the_allocator(flags):
    with mock.patch.object(transports, "_borrowed", lambda vector: vector.view(torch.uint8)):
        return _count(flags)


def counted(flags, count=_count, **env):
    return run_on_ranks(count, 1, flags, backend=None, env={SCRATCH_VARIABLE: "", **env})[0]


@pytest.mark.parametrize("job", JOBS)
def test_a_step_of_8_billion_parameters_at_dp_64_stays_within_its_counts_which_the_docs_give(job):
    report = counted(JOBS[job])
    assert report["data_parallel_size"] == 64 and 8e9 < report["parameters"] < 8.1e9
    assert len(report["results"]) == 4
    for row in report["results"]:
        assert row["sends_and_receives"] <= 3000 and 0 < row["kernels"] <= 1000 and not row["host_waits"]
        assert 0 < row["device_bytes"] <= report["scratch_bytes"]
        if not row["symmetric_memory"]:  # Every fp32 gradient but this rank's share leaves it once.
            assert row["bytes_sent"] == pytest.approx(4 * report["parameters"] * 63 / 64, rel=1e-3)
    (line,) = re.findall(rf"\| `?{job}\b.*", (Path(__file__).parents[4] / "docs/figures.md").read_text())
    sent, shared, sent_in_a_domain, shared_in_a_domain = (
        f"{row['sends_and_receives']:,} / {row['kernels']:,} / {row['device_bytes'] / 2**20:,.0f}"
        for row in report["results"]
    )
    assert sent == sent_in_a_domain and line.endswith(f"| {sent} | {shared} | {shared_in_a_domain} |")


def test_sums_on_the_gradient_grid_stay_within_them_too():
    row = counted(f"{OVERLAP} --reference-layout current")["results"][0]
    assert row["sends_and_receives"] <= 3000 and row["kernels"] <= 1000 and not row["host_waits"]
    assert row["device_bytes"] <= 1 << 30 and row["bytes_sent"] > 4 * 8.1e9  # Nodes exchange int64.


@pytest.mark.parametrize("ranks", [8, 64])
def test_device_memory_stays_within_the_scratch_that_was_set(ranks):
    report = counted(f"{SMALL} --world-size {ranks}", **{SCRATCH_VARIABLE: "64"})
    assert report["largest_bucket_bytes"] > 64 << 20
    assert all(16 << 20 < row["device_bytes"] <= 64 << 20 for row in report["results"])


def test_it_would_not_if_the_allocator_kept_what_nccl_sends():
    report = counted(SMALL, _kept_by_the_allocator, **{SCRATCH_VARIABLE: "64"})
    assert report["results"][0]["device_bytes"] > (64 << 20) + 2 * report["largest_bucket_bytes"]


@pytest.mark.parametrize("flags", ["--layout-invariant", "--reference-layout dp=128"])
def test_sums_that_it_would_not_count_are_refused(flags):
    with pytest.raises(InputError, match="not counted"):
        _count(flags)


def _activations_held():
    """The peak, in inputs, of deferred reduce-scatters whose inputs are dropped once they have been waited for."""
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"], gpu = "1", FakeGPU()
    fake_nccl.install(gpu, Patches())
    dist.init_process_group(fake_nccl.BACKEND, store=dist.HashStore(), rank=0, world_size=3)
    for patch in (contextlib.nullcontext(), mock.patch.object(work.StreamWork, "take_held", lambda self: [])):
        with patch, gpu.watching():
            for _ in range(8):
                share, whole = (torch.empty(count << 18, device="meta") for count in (1, 3))
                public("reduce_scatter")(share, whole, async_op=True).wait()
        yield gpu.current_stream().peak / whole.nbytes


def _peaks():
    return list(_activations_held())


def test_a_deferred_sum_lets_go_of_its_input_when_it_is_waited_for():
    ((peak, without),) = run_on_ranks(_peaks, 1, backend=None)
    assert peak <= 3 and without >= 8
