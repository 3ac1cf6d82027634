"""One clear message when Transformer Engine cannot load, or Apex's fused weight gradients are missing."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from megatron_det.compat import probes
from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError

FUSION_NEEDS_APEX = (
    "On a GPU, gradient-accumulation fusion needs Apex's fused_weight_gradient_mlp_cuda, which is missing or "
    "cannot load. Build Apex with APEX_CPP_EXT=1 APEX_CUDA_EXT=1, or pass --no-gradient-accumulation-fusion."
)
_LOAD_ENGINE = """
import sys
from megatron_det.cpu import startup
try:
    if sys.argv[1:]:
        startup.prepare()
    import transformer_engine.pytorch
except Exception as error:
    raise SystemExit(" ".join(str(error.__cause__ or error).split()))
"""


def _cannot_load(cause: object) -> str:
    return (
        f"Transformer Engine is installed but cannot load: {cause}. Install a build for this torch, CUDA and "
        "cuBLAS, or uninstall it and pass --transformer-impl local."
    )


@contextlib.contextmanager
def explaining_engine_failure() -> Iterator[None]:
    """Megatron does without Transformer Engine after an ImportError, but lets the loader's errors through."""
    try:
        yield
    except (OSError, RuntimeError, AssertionError) as error:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(module.partition(".")[0] == "transformer_engine" for module in modules):
            raise InputError(_cannot_load(error)) from error
        raise


def engine_problem(*, stand_ins: bool) -> str | None:
    """Why an installed Transformer Engine does not load. Another process tries, since a failure can crash."""
    if probes.transformer_engine_version() is None:
        return None
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", _LOAD_ENGINE, *["stand-ins"] * stand_ins]
    done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode == 0:
        return None
    lines = done.stderr.strip().splitlines()
    return _cannot_load(lines[-1] if lines else f"its import ended with status {done.returncode}")


def fused_accumulation_is_installed() -> bool:
    name = "fused_weight_gradient_mlp_cuda"
    return name in sys.modules or importlib.util.find_spec(name) is not None


def explain_missing_apex(patches: Patches) -> None:
    """From 0.16 to 0.21, Megatron's own error is a traceback, and names no flag that avoids it.

    Only a model with Megatron's own linear layers needs Apex, so the settings alone cannot tell.
    """
    from megatron.core.tensor_parallel import layers

    if layers._grad_accum_fusion_available:
        return

    @patches.around(layers.ColumnParallelLinear, "__init__")
    def explained(build: Any, *args: Any, **kwargs: Any) -> None:
        try:
            build(*args, **kwargs)
        except RuntimeError as error:
            if "fused_weight_gradient_mlp_cuda" in str(error):
                raise InputError(FUSION_NEEDS_APEX) from error
            raise
