"""Saving one module's calls at one step, for `--capture`, and reading them. docs/formats.md has the format."""

import functools
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from megatron_det.compat.cpu import portable_cpu
from megatron_det.compat.megatron import random_state
from megatron_det.compat.torch import module_calls
from megatron_det.errors import InputError, other_format
from megatron_det.files import replacing
from megatron_det.model_state import step_points
from megatron_det.trace.calls import Calls, Site, tensors_in
from megatron_det.trace.stored_objects import Writer, store_tensor
from megatron_det.trace.targets import Look

FORMAT, FORMAT_VERSION = "megatron-det capture", 1
VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "NVTE_ALLOW_NONDETERMINISTIC_ALGO")


class Capture(Look):
    flag = "--capture"

    def __init__(self, target: str) -> None:
        super().__init__(target)
        self._modules: dict[Site, dict[str, Any]] = {}

    def around(self, site: Site, calls: Calls, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        module, device = site.module, "cuda" if torch.cuda.is_initialized() else "cpu"
        saved: dict[str, Any] = {
            "microbatch": calls.microbatch,
            "inputs": Writer()((args, kwargs, _carried(module))),
            "random": random_state.as_data(),
            "grad_enabled": torch.is_grad_enabled(),
            "autocast": torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None,
            "gradients": {},
        }
        result = call(*args, **kwargs)
        outputs = tensors_in(result)
        saved["outputs"] = [store_tensor(each) for each in outputs]
        for index, output in enumerate(outputs):
            if output.grad_fn is not None:
                keep = functools.partial(_keep_gradient, saved["gradients"], index, output.output_nr)
                output.grad_fn.register_prehook(keep)
        if site not in self._modules:  # after the call, when an overlapped gather of the weights has ended
            self._modules[site] = {
                "object": Writer()(module),
                "had_hooks": any(map(module_calls.has_hooks, module.modules())),
                "calls": [],
            }
        self._modules[site]["calls"].append(saved)
        return result

    def end_step(self, trace_file: Path | None) -> None:
        kinds = {
            kind for site in self._modules for part in site.module.modules() for kind in type(part).__mro__
        }
        uses_megatron = any(kind.__module__.startswith("megatron.") for kind in kinds)
        modules, self._modules = list(self._modules.values()), {}
        if trace_file is None or not modules:
            return
        content = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            **self.target._asdict(),
            "megatron": uses_megatron,
            "platform": platform(),
            "threads": torch.get_num_threads(),
            "portable_cpu": portable_cpu.is_enabled(),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "tf32": torch.backends.cuda.matmul.fp32_precision,
            "variables": {name: os.environ[name] for name in VARIABLES if name in os.environ},
            "modules": modules,
        }
        path = trace_file.parents[2] / "captures" / f"step-{self.target.step}-{trace_file.stem}.pt"
        with replacing(path) as file:
            torch.save(content, file)


def _carried(module: nn.Module) -> dict[str, dict[str, Tensor]]:
    """What may change between calls: each submodule's buffers, and what it received from the stage before."""
    return {
        name: {
            k: v
            for k, v in (*part._buffers.items(), ("input_tensor", step_points.received_by(part)))
            if v is not None
        }
        for name, part in module.named_modules()
    }


def _keep_gradient(kept: dict[int, Any], index: int, slot: int, gradients: Any) -> None:
    if gradients[slot] is not None:
        kept[index] = store_tensor(gradients[slot])


def platform() -> str:
    cpu = f"CPU with {torch.backends.cpu.get_cpu_capability()}"
    return (
        f"{torch.cuda.get_device_name() if torch.cuda.is_initialized() else cpu}, torch {torch.__version__}"
    )


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            is_whole = archive.testzip() is None  # torch does not read the checksums that it writes
        content = torch.load(path, map_location="cpu", weights_only=True) if is_whole else None
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}. Give a file from a run's captures folder."
        ) from None
    except Exception:  # the unpickler raises many kinds
        content = None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise InputError(f"{path} is damaged, or is not a capture. Give a file that --capture wrote.")
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise other_format(path, version, FORMAT_VERSION)
    return content
