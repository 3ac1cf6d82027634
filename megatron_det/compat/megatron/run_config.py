"""The run config of `megatron.training`. From 0.21 on, it and not the arguments says where a run writes.

A script builds it from its arguments, and may change it.
"""

import importlib
from collections.abc import Callable
from typing import Any

from megatron_det.compat.megatron import scripts
from megatron_det.compat.patches import Patches


def _global_vars() -> Any:
    return importlib.import_module("megatron.training.global_vars")


def sections() -> list[Any]:
    """Its parts, whose fields are named as the arguments. There are none until it is set."""
    config = getattr(_global_vars(), "_GLOBAL_RUN_CONFIG", None)
    return [part for part in getattr(config, "__dict__", {}).values() if hasattr(part, "__dict__")]


def when_set(patches: Patches, then: Callable[[], object]) -> None:
    def around(call: Callable[[], Any], _: dict[str, Any]) -> None:
        call()
        then()

    if hasattr(_global_vars(), "set_run_config"):
        scripts.hook(patches, "set_run_config", around, module="global_vars")
