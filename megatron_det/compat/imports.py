"""Patching a module that the program may or may not import, without importing it."""

import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from megatron_det.compat.patches import Patches


def when_imported(patches: Patches, name: str, then: Callable[[ModuleType], None]) -> None:
    """Call `then(module)` now, or as soon as that module has been imported."""
    if module := sys.modules.get(name):
        then(module)
        return
    sys.meta_path.insert(0, finder := _Finder(name, then, patches))
    patches.on_undo(lambda: sys.meta_path.remove(finder))


class _Finder:
    def __init__(self, name: str, then: Callable[[ModuleType], None], patches: Patches) -> None:
        self._name, self._then, self._patches, self._is_asking = name, then, patches, False

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != self._name or self._is_asking:
            return None
        with Patches() as patches:
            patches.set(self, "_is_asking", True)
            spec: Any = importlib.util.find_spec(name)
        if spec and spec.loader:

            @self._patches.around(spec.loader, "exec_module")
            def exec_module(execute: Any, module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve other modules too
                    self._then(module)

        return spec
