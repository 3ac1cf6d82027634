"""Megatron-Bridge's config, at the moment when a job takes it. Written for Bridge 0.6."""

from collections.abc import Callable
from typing import Any

from megatron_det.compat.imports import when_imported
from megatron_det.compat.patches import Patches


def when_set(patches: Patches, see: Callable[[Any], None]) -> None:
    """Call `see(config)` before a job's state takes it: after validation, and before anything is written."""

    def patch(module: Any) -> None:
        original = module.GlobalState.cfg

        def take(state: Any, config: Any) -> None:
            if config is not None:
                see(config)
            original.fset(state, config)

        patches.set(module.GlobalState, "cfg", original.setter(take))

    when_imported(patches, "megatron.bridge.training.state", patch)
