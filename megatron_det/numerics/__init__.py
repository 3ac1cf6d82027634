"""Our own arithmetic, as pure functions: the ordered sum, the digest, fixed point and seeds."""

import functools
import importlib.util
from typing import Any


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def host_loops() -> Any:
    """The module built from `_host_loops.c`, or None if the install found no C compiler. The bits are the same."""
    name = f"{__name__}._host_loops"
    return importlib.util.find_spec(name) and importlib.import_module(name)
