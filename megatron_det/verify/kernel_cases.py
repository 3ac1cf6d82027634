"""Replaying one of the manifest's cases in this process."""

import dataclasses
import functools
import importlib.util
import os
import time
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from megatron_det.compat import probes
from megatron_det.compat.patches import Patches
from megatron_det.kernels import manifest, signatures, triton_hooks
from megatron_det.kernels.entry import Case, Mode
from megatron_det.kernels.inputs import Setting, load
from megatron_det.launch import launcher

SAME, DIFFERS, ERROR, SKIPPED = "same", "differs", "error", "skipped"

_SETTINGS = {
    Mode.GPU: Setting("cuda", "bfloat16", 512),
    Mode.CPU: Setting("cpu", "bfloat16", 32),
    Mode.INTERPRETER: Setting("cpu", "float32", 16),  # it has no arithmetic for bf16
}


@dataclasses.dataclass(frozen=True)
class Result:
    """`launched` has the full names of the Triton kernels that ran."""

    id: str
    outcome: str
    detail: str = ""
    seconds: float = 0.0
    launched: tuple[str, ...] = ()


def why_not(case: Case, mode: Mode) -> str:
    """Why the case cannot run here, or nothing. It imports none of the packages in question."""
    if mode not in case.modes:
        return (
            "needs a GPU"
            if Mode.GPU in case.modes and Mode.CPU not in case.modes
            else "launches no Triton kernel"
        )
    for package in (*case.needs, *["triton"] * case.triton):
        if not _is_present(package):
            return f"needs {package}"
    return "" if signatures.is_installed(case) else f"not in megatron-core {probes.megatron_version()}"


def _is_present(package: str) -> bool:
    try:
        return bool(probes.apex_version() if package == "apex" else importlib.util.find_spec(package))
    except ModuleNotFoundError:  # the parent of a dotted name
        return False


def replay(case: Case, mode: Mode, runs: int) -> Result:
    """The process must be in deterministic mode, as a worker is."""
    from megatron_det.compat.torch import compiled
    from megatron_det.kernels.replaying.comparison import BitMismatch
    from megatron_det.kernels.replaying.replay import assert_replays
    from megatron_det.kernels.replaying.stressors import STRESSORS, poisoned_memory

    start, launched = time.perf_counter(), set[str]()
    stressors = STRESSORS if mode is Mode.GPU else [poisoned_memory]  # one thread has nothing to race
    try:
        if mode is Mode.GPU:
            compiled.start_afresh()
        function, args, kwargs = build(case, _SETTINGS[mode])
        with triton_hooks.launches(lambda kernel: launched.add(f"{kernel.__module__}.{kernel.__name__}")):
            values = assert_replays(function, args, kwargs, runs=runs, stressors=stressors)
        flaw = _flaw(case, (args, kwargs), values, launched)
        outcome, detail = (ERROR, flaw) if flaw else (SAME, "")
    except BitMismatch as mismatch:
        outcome, detail = DIFFERS, str(mismatch.differences[0])
    except Exception as error:
        traceback.print_exc()
        place = traceback.extract_tb(error.__traceback__)[-1]
        outcome = ERROR
        detail = f"{type(error).__name__} at {os.path.basename(place.filename)}:{place.lineno}: {error}"[
            :2000
        ]
    return Result(case.id, outcome, detail, round(time.perf_counter() - start, 2), tuple(sorted(launched)))


def build(case: Case, setting: Setting) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    import torch

    if case.needs:
        _join_groups()
    torch.manual_seed(0)
    target = case.adapt(load(case.target)) if case.adapt else load(case.target)
    args, kwargs = setting.make(case.args), setting.make(dict(case.kwargs))
    if case.forward is None:
        return target, args, kwargs
    return (
        target(*args, **kwargs).to(setting.device, getattr(torch, setting.half)),
        setting.make(case.forward),
        {},
    )


def _flaw(case: Case, inputs: Any, values: dict[str, Any], launched: set[str]) -> str:
    """What would make equal bytes prove nothing."""
    from megatron_det.compat.torch import compiled
    from megatron_det.kernels.replaying.comparison import leaves

    if compiled.is_compiled(load(case.target)):
        if not compiled.graph_count():
            return "nothing was compiled, so the function ran eagerly"
    elif case.triton and not launched:
        return "no Triton kernel was launched, so a fallback ran"
    wants_gradients = any(getattr(value, "requires_grad", False) for _, value in leaves(inputs, ""))
    if wants_gradients and not any(name.endswith("grad") for name in values):
        return "an input asks for a gradient, and backward gave none"
    for name, value in values.items():
        if hasattr(value, "isnan") and value.isnan().any():
            return f"{name} has NaN, which hides a difference"
    return ""


@functools.cache
def _join_groups() -> None:
    """Megatron's layers look up process groups and a seeded tracker, even on one rank."""
    import torch.distributed as dist
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    from megatron_det.process_groups import ProcessGroupCollection

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    ProcessGroupCollection.from_layout()
    model_parallel_cuda_manual_seed(0)


def replay_in_worker(case_id: str, mode: Mode, runs: int) -> tuple[Result, bool]:
    """The result, and whether it has left this process unfit for another case."""
    _prepare_worker(mode)
    return replay(manifest.cases()[case_id], mode, runs), _is_broken(mode)


@functools.cache
def _prepare_worker(mode: Mode) -> None:
    from megatron_det.determinism import enable_deterministic_mode

    warnings.simplefilter("ignore")
    enable_deterministic_mode()
    launcher.join(None)  # a rank of a job takes its own GPU
    if mode is Mode.INTERPRETER:
        triton_hooks.interpret(Patches())


def _is_broken(mode: Mode) -> bool:
    """After an illegal access, every later call on the device fails too."""
    import torch

    try:
        if mode is Mode.GPU:
            torch.zeros(1, device="cuda").item()
    except RuntimeError:
        return True
    return False
