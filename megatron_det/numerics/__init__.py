"""Our own arithmetic, as pure functions: the ordered sum, the digest, fixed point and seeds."""

import functools
import importlib.util


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
