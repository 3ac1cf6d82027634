"""Megatron's own switch for Triton's autotuners."""

import functools
import importlib

from megatron_det.compat import stack
from megatron_det.compat.patches import Patches

_unpinned: list[object] = []
"""What an undo has installed, and no user. Megatron cannot go back to having no policy."""


def pin_triton_kernels(patches: Patches) -> None:
    """Have Megatron choose Triton configurations by a fixed rule, and not by timing them.

    `megatron.core.tuning` (0.21; absent in 0.16.1) is installed by `megatron.training` alone, so a custom
    trainer would go without it. A policy that is already installed is kept.
    """
    if not stack.gpu_in_use():
        return
    try:
        tuning = importlib.import_module("megatron.core.tuning")
    except ImportError:
        return

    def unpin(ours: object) -> None:
        if tuning.active_policy() is ours:
            tuning.install({"mode": "auto"})
            _unpinned[:] = [tuning.active_policy()]

    if any(tuning.active_policy() is each for each in (None, *_unpinned)):
        tuning.install(deterministic=True)
        patches.on_undo(functools.partial(unpin, tuning.active_policy()))
