"""What decides a run's bits besides its arguments: versions, device, threads and variables."""

import platform
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from megatron_det.version import __version__

# Kept for the reader. None of them does any arithmetic.
_INFORMATIVE = {"megatron_det", "python", "system"}
# They choose the host's kernels, which a GPU run does not train with.
_HOST_ONLY = {"cpu", "instruction_set", "threads", "onednn"}


def take() -> dict[str, Any]:
    """This process's fingerprint, as JSON values. It imports torch."""
    import numpy
    import torch

    from megatron_det.compat import probes
    from megatron_det.compat.cpu import portable_cpu
    from megatron_det.compat.stack import gpu_in_use, uses_stand_ins
    from megatron_det.rules.environment import numerics_environment

    found: dict[str, Any] = {
        "megatron_det": __version__,
        "python": platform.python_version(),
        "system": platform.system(),
        "machine": platform.machine(),
        "torch": str(torch.__version__),
        "megatron_core": probes.megatron_version(),
        "numpy": numpy.__version__,
        **probes.library_versions(),
        "device": torch.cuda.get_device_name() if gpu_in_use() else "cpu",
        "cpu": _cpu_model(),
        "instruction_set": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "onednn": bool(torch.backends.mkldnn.enabled),
        "portable_cpu": portable_cpu.is_enabled(),
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "environment": numerics_environment(),
    }
    if uses_stand_ins():
        found["kernels"] = "stand-ins"
    if gpu_in_use():
        found["gpu"] = {
            "runtime": torch.version.hip or torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
            "capability": "{}.{}".format(*torch.cuda.get_device_capability()),
            "multiprocessors": torch.cuda.get_device_properties().multi_processor_count,
            "fp32_matmul": torch.backends.cuda.matmul.fp32_precision,
        }
    return found


def differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Each entry that differs, with both values. Nested entries have dotted names; absent ones are None."""
    left, right = dict(_flatten(a)), dict(_flatten(b))
    names = sorted(left.keys() | right.keys())
    return {name: (left.get(name), right.get(name)) for name in names if left.get(name) != right.get(name)}


def changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A phrase for each difference that can change bits, such as "torch was 2.11.0 and is 2.13.0"."""
    ignored = _INFORMATIVE | (_HOST_ONLY if "gpu" in then and "gpu" in now else set())
    if then.get("portable_cpu") and now.get("portable_cpu"):
        ignored.add("cpu")
    return [
        f"{name} was {show(old)} and is {show(new)}"
        for name, (old, new) in differences(then, now).items()
        if name not in ignored
    ]


def show(value: Any) -> str:
    return "unset" if value is None else str(value)


def _flatten(entries: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in entries.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _cpu_model() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, None) or platform.processor() or platform.machine()
