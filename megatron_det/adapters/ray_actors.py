"""Ranks that are Ray's actors. The driver is attached, and passes that on to each worker that imports Megatron."""

import builtins
import os
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

from megatron_det.compat.imports import when_imported
from megatron_det.compat.patches import Call, Given, Patches
from megatron_det.runtime import request_variable

_HOOK = "worker_process_setup_hook"


def install(in_a_worker: Callable[[], None], on_connecting: Callable[[], None], patches: Patches) -> None:
    """`in_a_worker` is pickled."""

    def init(call: Call, given: Given) -> Any:
        runtime_env = dict(given.get("runtime_env") or {})
        names: Sequence[str] = request_variable.VARIABLE, request_variable.RUN_DIR, request_variable.JITTER
        ours = {name: os.environ[name] for name in names if name in os.environ}
        theirs = runtime_env.get(_HOOK)

        def set_up() -> None:
            os.environ.update(ours)
            before_megatron_is_imported(in_a_worker)
            if theirs:
                (pkgutil.resolve_name(theirs) if isinstance(theirs, str) else theirs)()

        given["runtime_env"] = runtime_env | {_HOOK: set_up}
        on_connecting()
        return call()

    when_imported(patches, "ray", lambda ray: patches.wrap(ray, "init", init))


def before_megatron_is_imported(then: Callable[[], None]) -> None:
    """So an inference engine's workers are left alone. A finder would be too late: the import is then under way."""
    original, is_due = builtins.__import__, True

    def noticing(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        nonlocal is_due
        if is_due and not level and name.partition(".")[0] in ("megatron", "transformer_engine"):
            is_due = False
            if builtins.__import__ is noticing:
                builtins.__import__ = original
            then()
        return original(name, globals, locals, fromlist, level)

    builtins.__import__ = noticing
