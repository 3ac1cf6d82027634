"""Names that load on first use. A package lists them once, as the imports that only a type checker runs."""

import importlib
import re
from pathlib import Path
from typing import Any


class Homes(dict[str, str]):
    """For each name that `file` imports as `from HOME import NAME as NAME` under `TYPE_CHECKING`, its home."""

    def __init__(self, package: str, file: str) -> None:
        found = re.findall(r"^ +from (\S+) import (\w+) as \2$", Path(file).read_text("utf-8"), re.MULTILINE)
        super().__init__(sorted((name, home) for home, name in found))
        self._package = package

    def load(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"module {self._package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(self[name]), name)
