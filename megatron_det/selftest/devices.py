"""What a worker does besides training: it looks at its machine, tries sums and kernels, and measures."""

import contextlib
import dataclasses
import importlib
import importlib.util
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from megatron_det.bench import collectives, jobs, plan, summary
from megatron_det.collectives import check_order
from megatron_det.compat import probes, stack
from megatron_det.determinism import enable_deterministic_mode
from megatron_det.errors import DeterminismWarning
from megatron_det.guarantee import Guarantee
from megatron_det.kernels import manifest
from megatron_det.kernels.entry import Mode
from megatron_det.launch import processes
from megatron_det.numerics import digest, fixed_point, host_loops
from megatron_det.numerics.ordered_sum import ordered_sum
from megatron_det.records import fingerprint
from megatron_det.runtime import placement, setup
from megatron_det.runtime.settings import RunSettings
from megatron_det.selftest import models
from megatron_det.selftest.team import Failed
from megatron_det.verify import kernel_workers

Join = Callable[[str], None]

_MODE = RunSettings(guarantee=Guarantee.MODE)
_MESSAGES = {"cpu": (1 << 20,), "cuda": (1 << 20, 1 << 28)}
_RECIPES = {
    "cpu": "--num-layers 1 --hidden-size 128 --seq-length 64 --micro-batch-size 2",
    "cuda": "--num-layers 2",  # each variant holds a model on every GPU
}
_ROUNDS = {"cpu": 3, "cuda": 6}


def survey(join: Join) -> dict[str, Any]:
    """Raises `DeterminismError` on every rank if one breaks a rule, or has other settings."""
    join("gloo")  # so that the ranks can meet when NCCL's settings are the problem
    enable_deterministic_mode()
    return {
        "platform": {**fingerprint.take(), "c_loops": bool(host_loops())},
        "backend": placement.native_backend(),
        "lacking": lacking(dist.get_world_size()),
    }


def lacking(ranks: int) -> dict[str, str]:
    """For each feature that cannot run here, the reason."""
    gpu, found = stack.gpu_in_use(), {}
    if not gpu:
        found = dict.fromkeys((models.GRAPHS, models.DEEP_EP), "needs a GPU")
    elif importlib.util.find_spec("deep_ep") is None:
        found[models.DEEP_EP] = "needs deep_ep"
    elif models.expert_parallel_size(ranks) not in (2, 4, 8) or placement.ranks_outnumber_gpus():
        found[models.DEEP_EP] = "needs 2, 4 or a multiple of 8 ranks, each with a GPU of its own"
    if not (version := probes.transformer_engine_version()) or not (gpu or stack.uses_stand_ins()):
        reason = f"Transformer Engine {version} needs a GPU" if version else "needs Transformer Engine"
        return dict.fromkeys((models.ENGINE, models.FP8, models.GRAPHS, models.DEEP_EP), reason) | found
    if gpu:
        has_fp8, reason = importlib.import_module("transformer_engine.pytorch.fp8").check_fp8_support()
        found |= {} if has_fp8 else {models.FP8: reason}
    return found


@contextlib.contextmanager
def _without_a_fallback() -> Iterator[None]:
    """A kernel that fails its own check gives way to a slower path, with a warning. That path would pass for it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DeterminismWarning)
        yield
    if said := [str(each.message) for each in caught if each.category is DeterminismWarning]:
        raise Failed("\n".join(said))


@_without_a_fallback()
def sums(join: Join) -> str:
    setup.prepare_environment(_MODE)
    join("fixed-order")
    if not (order := check_order(None, stack.device())).holds:
        raise Failed(f"{dist.get_backend()}: {order}\n" + "\n".join(order.failures[1:]))
    return f"{dist.get_backend()}: {order}"


@_without_a_fallback()
def arithmetic(join: Join) -> None:
    """A wrong kernel can repeat. So compare ours, on this rank's device, with plain arithmetic on the host."""
    setup.prepare_environment(_MODE)  # now, or it would be too late for a job in this process
    join("gloo")
    device, exponent = stack.device(), 20
    rows = torch.randn(3, 100_003, generator=torch.Generator().manual_seed(0))
    integers = np.rint(rows.double().numpy() * 2**exponent).astype(np.int64)
    wrong = []

    parts = [(rows[0], 0), (rows[1].bfloat16(), 4099), (rows[2, :7], 0)]
    expected = torch.zeros(len(parts), dtype=torch.int64)
    for slot, part in enumerate(parts):
        words, first = digest.as_words(*part)
        digest.add_with_torch(
            words, first, *digest.device_keys(first + len(words), words.device), expected, slot
        )
    digests = [value & digest.MASK for value in expected.tolist()]
    there = [(tensor.to(device), offset) for tensor, offset in parts]
    wrong += ["the digest"] * ([digest.digest(*part) for part in there] != digests)
    wrong += ["the digest of many tensors"] * (digest.digest_all(there) != digests)

    total, out = torch.zeros_like(rows[0], dtype=torch.int64, device=device), rows[0].to(device, copy=True)
    peak = fixed_point.sum_rows(rows.to(device), out, exponent)
    exact = torch.from_numpy(integers.sum(0))
    wrong += ["the sum on the grid"] * (not torch.equal(out.cpu(), exact.float() / 2**exponent))
    for row in rows.to(device):
        fixed_point.accumulate(total, row, exponent, peak)
    wrong += ["the accumulation on the grid"] * (not torch.equal(total.cpu(), exact))

    high, low = fixed_point.sum_squares(list(rows.to(device)), 16, device).tolist()
    squares = np.rint(np.square(rows.numpy() * np.float32(2**16))).astype(np.int64)
    wrong += ["the sum of squares"] * ((high << fixed_point.LIMB_BITS) + low != int(squares.sum()))

    ordered_sum(rows.to(device, copy=True), out)
    wrong += ["the ordered sum"] * (not torch.equal(out.cpu(), rows[0] + rows[1] + rows[2]))
    if wrong:
        raise Failed(f"wrong on {device.type}: {', '.join(wrong)}")


def kernels(join: Join, timeout: float) -> list[dict[str, Any]]:
    """This rank's share of the manifest's cases."""
    rank, ranks, gpu = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), stack.gpu_in_use()
    results = kernel_workers.replay_all(
        list(manifest.cases().values())[rank::ranks],
        Mode.GPU if gpu else Mode.CPU,
        timeout=timeout,
        start_method=processes.FRESH if gpu else "fork",
    )
    return [dataclasses.asdict(result) for result in results]


def cost_of_sums(join: Join) -> list[dict[str, Any]]:
    """Native NCCL is left to choose its algorithm, so the process must be one that has not had the mode."""
    join("native")
    torch.set_num_threads(1)
    native = str(dist.get_backend())
    device = stack.device() if native == "nccl" else torch.device("cpu")
    return [
        {
            "what": f"{found.operation} of {found.bytes >> 20} MiB",
            "variant": f"det_{native}",
            "against": native,
            "seconds": found.seconds[collectives.OURS],
            "ratio": found.ratio[collectives.OURS],
        }
        for found in collectives.measure(_MESSAGES[device.type], torch.float32, device, 6)
    ]


def cost_of_steps(join: Join) -> list[dict[str, Any]]:
    """Rank 0 gets the figures. Each variant inherits from this process, which must not have had the mode."""
    device, ranks = "cuda" if stack.gpu_in_use() else "cpu", int(os.environ["WORLD_SIZE"])
    variants = plan.choose_variants(
        list(Guarantee)[1:], trace=False, portable_cpu=False, reference_layout="current"
    )
    recipes = {
        name: [plan.trainer_flags(name, _RECIPES[device].split(), each, device, ranks) for each in variants]
        for name in plan.DEFAULT_RECIPES
    }
    chosen = plan.Plan(
        variants, recipes, ranks, _ROUNDS[device], warmup=2 if device == "cuda" else 1, profile_rounds=0
    )
    samples = jobs.run(chosen, None)
    return [
        {
            "what": f"a step of {row.recipe}",
            "variant": row.variant,
            "against": "plain Megatron",
            "seconds": row.seconds,
            "ratio": row.ratio and row.ratio.value,
            "low": row.ratio and row.ratio.low,
            "high": row.ratio and row.ratio.high,
        }
        for row in (summary.summarise(chosen, samples, summary.DEFAULT_LIMIT, 0) if samples else ())
    ]
