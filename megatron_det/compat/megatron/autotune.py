"""Megatron's own switch for Triton's autotuners."""

import importlib

from megatron_det.compat import stack


def pin_triton_kernels() -> None:
    """Have Megatron choose Triton configurations by a fixed rule, and not by timing them.

    `megatron.core.tuning` (0.21; absent in 0.16.1) is installed by `megatron.training` alone, so a custom
    trainer would go without it. A policy that is already installed is kept. To undo this, call its `install`
    with another policy.
    """
    if not stack.gpu_in_use():
        return
    try:
        tuning = importlib.import_module("megatron.core.tuning")
    except ImportError:
        return
    if tuning.active_policy() is None:
        tuning.install(deterministic=True)
