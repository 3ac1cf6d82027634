"""Any PyTorch program: its process groups, and its optimizers' steps until a trainer that we know takes over."""

from collections.abc import Callable
from typing import Any

import torch

from megatron_det import determinism
from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.compat.torch import programs
from megatron_det.errors import DeterminismError
from megatron_det.runtime import placement, request, setup
from megatron_det.runtime.program import Program
from megatron_det.runtime.recorder import Recorder
from megatron_det.runtime.run import Run


def install(run: Run, program: Program, patches: Patches) -> None:
    def init_process_group(call: Callable[[], Any], given: dict[str, Any]) -> None:
        program.before_groups()
        given["backend"] = _backend(run, given.get("backend"))
        call()
        program.after_groups()
        if run.settings.guarantee:
            determinism.check_ranks_agree()

    def new_group(call: Callable[[], Any], given: dict[str, Any]) -> Any:
        """Those that a trainer names a backend for only move data."""
        if run.settings.fixed_order and given.get("backend") and not program.has_a_trainer:
            given["backend"] = _backend(run, given["backend"])
        return call()

    def construct(call: Callable[[], Any], given: dict[str, Any]) -> None:
        request.override(given, run.settings)
        call()

    patches.wrap(torch.distributed, "init_process_group", init_process_group)
    patches.wrap(torch.distributed, "new_group", new_group)
    patches.wrap(Recorder, "__init__", construct)
    run.probing.watch(patches)
    run.spot_checking.watch(run.settings, lambda: run.is_configured, patches)
    patches.on_undo(program.hooks.undo)
    _watch(run, program, program.hooks)


def _watch(run: Run, program: Program, hooks: Patches) -> None:
    from megatron.core.transformer.module import MegatronModule

    def enter(call: Callable[[], Any], given: dict[str, Any]) -> Any:
        program.on_a_recorder(given["self"])
        return call()

    settings = run.settings
    if settings.guarantee:
        programs.after_construction(hooks, MegatronModule, program.on_a_module)
    if settings.guarantee or settings.wants_steps:
        hooks.wrap(Recorder, "__enter__", enter)
        programs.after_construction(hooks, torch.optim.Optimizer, program.on_an_optimizer)
        programs.after_steps(hooks, program.after_a_step)
    if settings.run_dir:
        programs.before_backward(hooks, program.on_a_loss)
    if settings.traces:
        programs.before_module_calls(program.until_traced, program.before_a_call)


def _backend(run: Run, asked: str | None) -> str | None:
    asked = asked and asked.lower()
    natives = {
        part.strip().rpartition(":")[2] for part in (asked or "nccl").split(",")
    }  # as in cpu:gloo,cuda:nccl
    if not natives <= {"nccl", "gloo"}:
        if run.settings.fixed_order and not (asked or "").startswith(("det_nccl", "det_gloo", "fake")):
            raise DeterminismError(
                f"The script asks for the backend {asked!r}, whose sums {run.settings.guarantee.flag} cannot "
                "order. Have it ask for nccl or gloo."
            )
        return asked
    # Under another launcher each rank may see only its own GPU, so the script's choice stands there.
    needs_gloo = not stack.gpu_in_use() or (
        placement.started_by_us() and placement.native_backend() == "gloo"
    )
    if natives == {"gloo"} or needs_gloo:
        return setup.backend(run.settings, "gloo")
    if run.settings.fixed_order:
        return setup.backend(run.settings, "nccl_with_host" if "gloo" in natives else "nccl")
    return asked or "nccl"
