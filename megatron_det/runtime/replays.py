"""A layout-invariant launch that continues a job: what it will cost, and whether its steps are the job's."""

import dataclasses
import os
import sys
import time
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.checkpoints import metadata_file, resume
from megatron_det.checkpoints.continuity import State
from megatron_det.checkpoints.every_rank import on_every_rank, on_rank_zero
from megatron_det.compat import stack
from megatron_det.errors import DeterminismError, InputError
from megatron_det.invariance import launches
from megatron_det.invariance.costs import Measured
from megatron_det.invariance.hooks import language_models
from megatron_det.invariance.reference import Launch, ReferenceLayout
from megatron_det.model_state.shards import owned_shards
from megatron_det.records.compare import line_differences
from megatron_det.records.metrics import DIGESTS, STATE
from megatron_det.records.run import load_run
from megatron_det.records.steps import Line
from megatron_det.rules.job import Job
from megatron_det.runtime.request_variable import Request
from megatron_det.text import count_of

NONE = "none"
# What else a line has may follow the steps at which a launch logs.
_CHECKED = ("data", "lm loss", "grad-norm", *DIGESTS)


class Replay:
    """Every rank makes each call. A checkpoint's metadata has the entry `job`, from `entry`."""

    def __init__(self, job: Job) -> None:
        self._job, self._layout, self._launch = (
            job,
            ReferenceLayout.parse(job.reference_layout),
            Launch.of(job),
        )
        source = metadata_file.to_resume(job)
        self._then: Mapping[str, Any] = source[1] if source else {}
        self._entry = self._then["job"] if isinstance(self._then.get("job"), dict) else {}
        self._folder, self._last = "", 0
        self._steps: Mapping[int, Line] = {}
        self._seconds, self._clock = 0.0, 0.0

    def announce(self) -> None:
        """Before the model is built, which a replay that cannot fit never comes to."""
        job, measured = self._job, Measured.of(self._entry.get("measured"))
        if self._is_one and measured:
            placement, stages = self._layout.placement(self._launch), job.pipeline_model_parallel_size
            state = measured.state_bytes(
                placement, self._launch, stages, sharded=job.use_distributed_optimizer
            )
            activations = measured.activation_bytes * len(placement.running(0))
            on_host = bool(job.settings.get("offload_to_host")) or not stack.gpu_in_use()
            room = min(on_every_rank(lambda: _room(on_host=on_host), "cannot read the memory's size"))
            if state > room:
                or_offload = ", or pass --offload-to-host" * (not on_host)
                raise DeterminismError(
                    f"This replay needs {_size(state)} on each rank for weights, gradients and the optimizer, and a "
                    f"rank has {_size(room)}. Use more ranks, with --use-distributed-optimizer{or_offload}."
                )
            more = f" and {_size(activations)} for activations" if activations else ", besides activations"
            seconds = measured.device_seconds / job.world_size
            _say(
                f"This replay will need about {_size(state)} on each rank for its state{more}."
                + " Most of that stays on the host." * (on_host and stack.gpu_in_use())
                + f" At the job's speed, a step will take about {seconds:.3g} s." * bool(seconds)
            )

    def built(self, model: Any) -> None:
        if not self._is_one:
            in_shards = type(language_models.roots_of(model[0])[0]).__module__.startswith("megatron.core.")
            ranks = launches.fewest_ranks(self._job, self._layout, in_shards=in_shards)
            _say(f"{count_of(ranks, 'rank')} can replay this job.")

    def find_the_record(self, step: int, *, is_exact: bool) -> None:
        """Before the launch's own record begins. `is_exact` is whether the resume has found nothing changed."""
        named = self._job.settings.get("job_dir")
        is_due = self._is_one and is_exact and not Request.current().prefix  # `verify` does its own comparing
        folder = named or (self._entry.get("run_dir") if is_due else None)
        if not isinstance(folder, str) or folder == NONE:
            return

        def read() -> int:
            try:
                steps = load_run(folder).steps
            except InputError:
                if named:
                    raise
                return 0
            if named and max(steps, default=0) <= step:
                raise InputError(f"--job-dir {folder} has no step after {step}, so nothing could be checked.")
            is_the_job = steps.get(step, {}).get(STATE) in (None, self._then.get(STATE))
            self._steps = steps if named or is_the_job else {}
            return max(self._steps, default=0)

        self._folder, self._last = folder, on_rank_zero(read, f"cannot read {folder}")
        if self._last > step:
            _say(f"Steps {step + 1} to {self._last} will be checked against {folder}.")

    def checks(self, step: int) -> bool:
        return step <= self._last

    def step(self, step: int, line: Line, state: State) -> None:
        """`line` is that of the launch's own record, or empty."""
        now, before = time.monotonic(), self._clock
        self._clock = now
        if before:
            self._seconds = min(self._seconds or now - before, now - before)
        if not self.checks(step):
            return
        recorded = on_rank_zero(lambda: self._steps.get(step, {}), f"cannot read {self._folder}")
        if STATE in recorded and STATE not in line:
            line = line | resume.digests(state.model, state.optimizer)
        checked = {name: line[name] for name in _CHECKED if name in line}
        if difference := next(line_differences(step, recorded, checked), None):
            raise DeterminismError(
                f"Step {step} does not reproduce the job in {self._folder}, in {difference}. Use the job's code, flags "
                f"and platform, or pass --job-dir {NONE} to go on with other bits."
            )

    def entry(self, state: State) -> dict[str, Any]:
        """What a later launch should know of this one."""
        held = on_every_rank(lambda: _held(state), "cannot measure the model")
        dense, experts, owned, weights, gradients, optimizer, _ = map(sum, zip(*held, strict=True))
        launch, count = self._launch, max(dense + experts, 1)
        ranks = launch.tp * launch.cp * launch.dp
        measured = Measured(
            dense=dense * launch.tp / ranks,
            experts=experts * launch.expert_shards / ranks,
            weight_bytes=weights / count,
            gradient_bytes=gradients / count,
            optimizer_bytes=optimizer / max(owned, 1),
            activation_bytes=max(each[-1] for each in held) / len(self._layout.placement(launch).running(0)),
            device_seconds=self._seconds * len(held),
        )
        folder = self._job.run_dir and os.path.abspath(self._job.run_dir)
        return {"ranks": len(held), "run_dir": folder, "measured": dataclasses.asdict(measured)}

    @property
    def _is_one(self) -> bool:
        return self._entry.get("ranks", self._job.world_size) != self._job.world_size


def _held(state: State) -> tuple[int, ...]:
    """This rank's dense, expert and optimized elements; its weights', gradients' and optimizer's bytes; the rest."""
    shards = owned_shards(state.model, state.optimizer)
    parameters: list[Any] = [shard.of.parameter for shard in shards]
    experts = sum(shard.of.parameter.numel() for shard in shards if shard.of.is_expert)
    weights = sum(each.numel() * each.element_size() for each in parameters)
    gradients = sum(each.main_grad.nbytes for each in parameters if hasattr(each, "main_grad"))
    kept = (tensor for shard in shards for role, tensor in shard.tensors().items() if role != "param")
    optimizer = sum(each.nbytes for each in kept if each.device.type == stack.device().type)
    rest = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() if stack.gpu_in_use() else 0
    dense = sum(each.numel() for each in parameters) - experts
    return dense, experts, sum(shard.numel for shard in shards), weights, gradients, optimizer, rest


def _room(*, on_host: bool) -> int:
    if not on_host:
        return torch.cuda.get_device_properties(stack.device()).total_memory
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // neighbours


def _size(count: float) -> str:
    return f"{count / 2**30:.3g} GiB" if count >= 2**30 else f"{count / 2**20:.3g} MiB"


def _say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, file=sys.stderr, flush=True)
