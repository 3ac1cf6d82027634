"""Having a launch of `compare` import a repository's modules from the copy of one of its commits.

They may be installed as editable, or be on any path that the program adds. Every Python process of a launch
imports this as it starts, so it imports almost nothing.
"""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from typing import Any

from megatron_det.runtime.request_variable import Request


def in_the_copy(path: str, repository: str, copy: str) -> str:
    """`path`, or its counterpart if it is in the repository."""
    inside = os.path.relpath(os.path.realpath(path), repository)
    is_outside = inside.partition(os.sep)[0] == os.pardir or "site-packages" in inside.split(os.sep)
    return path if is_outside else os.path.normpath(os.path.join(copy, inside))


def install_if_requested() -> None:
    if (commit := Request.current().commit) and not any(isinstance(each, _Finder) for each in sys.meta_path):
        sys.meta_path.insert(0, _Finder(*commit))


class _Finder:
    def __init__(self, repository: str, copy: str) -> None:
        self._repository, self._copy = repository, copy

    def _moved(self, path: str) -> str:
        return in_the_copy(path, self._repository, self._copy)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if name.partition(".")[0] == __name__.partition(".")[0]:  # the probe is the same for both versions
            return None
        folders = [self._moved(each) for each in (sys.path if path is None else path)]
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            is_by_path = finder is importlib.machinery.PathFinder
            spec = finder.find_spec(name, folders if is_by_path or path is not None else None, target)
            if (
                spec
                and spec.has_location
                and spec.origin
                and (moved := self._moved(spec.origin)) != spec.origin
            ):
                spec = importlib.util.spec_from_file_location(name, moved) if os.path.exists(moved) else None
            if spec:
                return spec
        return None
