"""One rank's part of the benchmark: its step times, its memory and its profile."""

import argparse
import contextlib
import functools
import gc
import itertools
import logging
import os
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.bench.interleaving import Interleaving
from megatron_det.bench.leaderboard import STEP
from megatron_det.bench.memory import host_allocations
from megatron_det.bench.plan import Plan
from megatron_det.bench.ranges import Ranges
from megatron_det.collectives import scratch, shared_memory
from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.records import microbatches
from megatron_det.runtime.setup import Recording
from megatron_det.trainer.trainer import Trainer


def measure(
    args: argparse.Namespace, plan: Plan, interleaving: Interleaving, label: str, run_dir: Path
) -> dict[str, Any]:
    """Train on `args`, between the other variants' steps. `label` starts each NVTX range's name."""
    logging.getLogger("megatron").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    with contextlib.ExitStack() as exits:
        trainer = Trainer(argparse.Namespace(**vars(args) | {"run_dir": str(run_dir)}))
        exits.callback(trainer.close)
        if trainer.run.settings.guarantee:
            trainer.start()
        recording = trainer.run.recording

        def step() -> None:
            metrics = trainer.step()
            if recording:
                trainer.run.step(trainer.iteration, metrics)
            wait_for_the_device()

        for _ in range(plan.warmup):
            step()
        seconds, profiles = [], []
        with Ranges(f"[{label}] ") as ranges, _phases(trainer, recording, ranges, settle=False):
            for _ in interleaving.rounds(plan.rounds):
                start = time.perf_counter()
                with ranges.named(STEP):
                    step()
                seconds.append(time.perf_counter() - start)
        with Ranges("") as ranges, _phases(trainer, recording, ranges, settle=True) as phases:
            for _ in interleaving.rounds(plan.profile_rounds):
                profiler = _profiler() if dist.get_rank() == 0 else contextlib.nullcontext()
                with profiler as profile, ranges.named(STEP):
                    step()
                profiles.append(profile)
        held = memory(step)
    return {
        "seconds": seconds,
        "parameters": sum(parameter.numel() for chunk in trainer.model for parameter in chunk.parameters()),
        "tokens": args.global_batch_size * args.seq_length,
        "profiles": [_costs(profile, {STEP, *phases}) for profile in profiles if profile],
        **held,
    }


def wait_for_the_device() -> None:
    if stack.gpu_in_use():
        torch.cuda.synchronize()


@contextlib.contextmanager
def _phases(
    trainer: Trainer, recording: Recording | None, ranges: Ranges, *, settle: bool
) -> Iterator[list[str]]:
    """Put a range around each part of the step. With `settle`, it lasts until the device has done that part."""
    places = {
        "forward and backward": (trainer, "_forward_backward"),
        "gradient reduction": (trainer.config, "finalize_model_grads_func"),
        "optimizer": (trainer.optimizer, "step"),
        "parameter norm": (trainer, "_params_norm"),
        "record": (recording, "step"),
        "spot check": (trainer.run.spot_checking if trainer.run.settings.spot_check else None, "step"),
        "data digest": (recording and microbatches.Sum, "add"),
    }
    wait = wait_for_the_device if settle else lambda: None

    def ranged(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        wait()
        with ranges.named(name):
            result = function(*args, **kwargs)
            wait()
        return result

    with Patches() as patches:
        for name, (owner, attribute) in places.items():
            if owner is not None:
                patches.around(owner, attribute)(functools.partial(ranged, name))
        yield list(places)


def memory(step: Callable[[], None]) -> dict[str, int]:
    """The bytes of tensors on this rank's device, apart from the collectives' scratch, whose size is capped."""
    before = _held()
    if stack.gpu_in_use():
        torch.cuda.reset_peak_memory_stats()
        step()
        peak = torch.cuda.max_memory_allocated()
    else:
        with _without_stderr():  # the allocator remarks on each block that is older than the count
            peak = max(itertools.accumulate(host_allocations(step), initial=before))
    with_scratch = _held()
    scratch.release()
    held = _held()
    return {
        "held_bytes": held,
        "peak_bytes": peak - (with_scratch - held),
        "scratch_bytes": with_scratch - held + shared_memory.held_bytes(),
    }


def _held() -> int:
    gc.collect()
    if stack.gpu_in_use():
        return torch.cuda.memory_allocated()
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
    return sum(
        {each.data_ptr(): each.nbytes() for each in map(torch.Tensor.untyped_storage, tensors)}.values()
    )


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _profiler() -> Any:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints a line at each start and stop
    kinds = torch.profiler.ProfilerActivity
    return torch.profiler.profile(activities=[kinds.CPU, *[kinds.CUDA] * stack.gpu_in_use()])


def _costs(profile: Any, phases: set[str]) -> list[tuple[str, str, float, int]]:
    """Kind, name, seconds and calls. A range includes what it encloses, and an op does not."""
    gpu, costs = stack.gpu_in_use(), []
    for event in profile.key_averages():
        on_host = event.device_type == torch.autograd.DeviceType.CPU
        if event.is_user_annotation:
            # A backend's own range lasts while a message is in flight, which overlaps other work.
            if not on_host or event.key.startswith(("gloo:", "nccl:")):
                continue
            # Backward's kernels are launched by another thread, so a phase goes by the host's clock.
            kind = "range"
            spent = event.device_time_total if gpu and event.key not in phases else event.cpu_time_total
        elif on_host:
            kind, spent = "op", event.self_device_time_total if gpu else event.self_cpu_time_total
        else:
            kind, spent = "kernel", event.self_device_time_total
        costs.append((kind, event.key, spent / 1e6, event.count))
    return costs
