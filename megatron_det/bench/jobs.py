"""Starting one job for each variant.

Determinism is a property of a process: cuBLAS, NCCL and Transformer Engine read their variables once. So each
variant has processes of its own, and default mode's never see a setting of ours.
"""

import ctypes
import datetime
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from megatron_det.bench.interleaving import Interleaving
from megatron_det.bench.plan import Plan
from megatron_det.compat import classes, stack
from megatron_det.cpu import startup
from megatron_det.launch import launcher
from megatron_det.launch.local_ranks import start_ranks
from megatron_det.runtime import setup
from megatron_det.runtime.settings import RunSettings

# A job waits for all the others' steps. A rank that fails is noticed by the launcher, not by this.
_PATIENCE = datetime.timedelta(hours=1)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h

Samples = dict[str, list[list[dict[str, Any]]]]
"""What `measure` returned, by recipe, variant and rank."""


def run(plan: Plan, run_dir: str | None) -> Samples | None:
    """Carry out the plan. Under torchrun or Slurm every rank calls this, and rank 0 gets the samples."""
    outer = None
    if launcher.is_one_rank_of_a_job():
        launcher.adopt_slurm_variables()
        outer = dict(os.environ)
    # CUDA does not survive a fork, and the portable profile must be chosen before torch's first kernel.
    fresh = stack.gpu_in_use() or any(variant.portable_cpu for variant in plan.variants)
    if not fresh:
        startup.preload()
    with tempfile.TemporaryDirectory(prefix="megatron-det-bench-") as scratch:
        count = len(plan.variants) * (1 if outer else plan.ranks)
        call = (plan, Path(run_dir or scratch), outer)
        return start_ranks(_worker, call, count, start_method="spawn" if fresh else "fork")[0]


def _worker(plan: Plan, folder: Path, outer: dict[str, str] | None) -> Samples | None:
    local, job = divmod(int(os.environ["RANK"]), len(plan.variants))
    if outer:
        os.environ.clear()
        os.environ.update(outer)
    else:
        os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(local)))
        os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(plan.ranks)))
    rank, variant = int(os.environ["RANK"]), plan.variants[job]
    settings = RunSettings(guarantee=variant.guarantee, portable_cpu=variant.portable_cpu)
    setup.prepare_environment(settings)
    launcher.join(None)

    import torch
    import torch.distributed as dist

    # Default mode would take every core for each rank. torchrun gives it one, as deterministic mode does.
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1").split(",")[0]))

    leads = rank == job == 0
    store = dist.TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=leads and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
        timeout=_PATIENCE,
        wait_for_workers=False,
    )
    ours = dist.PrefixStore(f"megatron_det/bench/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    setup.init_process_group(
        settings, store=dist.PrefixStore(f"job/{job}", ours), rank=rank, world_size=plan.ranks
    )

    from megatron_det.bench.measure import measure
    from megatron_det.bench.script import measure_script

    _steady_the_process()
    interleaving, samples = Interleaving(ours, job, len(plan.variants), plan.ranks), {}
    for recipe, flags in plan.recipes.items():
        run_dir = folder / recipe / variant.name
        if plan.script:
            samples[recipe] = measure_script(plan, variant, interleaving, run_dir)
        else:
            samples[recipe] = measure(flags[job], plan, interleaving, f"{recipe} {variant.name}", run_dir)
    ours.set(f"samples/{job}/{rank}", json.dumps(samples))
    if not leads:
        return None
    jobs = [
        [json.loads(ours.get(f"samples/{j}/{r}")) for r in range(plan.ranks)]
        for j in range(len(plan.variants))
    ]
    return {recipe: [[each[recipe] for each in ranks] for ranks in jobs] for recipe in plan.recipes}


def _steady_the_process() -> None:
    """Remove, from every variant, two costs that fall on a process by chance."""
    # A full collection over the imported modules is a long pause.
    classes.freeze()
    # How much freed memory glibc hands back, to be faulted in again, depends on where the heap's blocks happen
    # to lie. That moves a process's every step by up to 10% on the CPU, so no number of rounds averages it out.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_MMAP_MAX, 0)
