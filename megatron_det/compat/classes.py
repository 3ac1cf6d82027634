"""Recognising others' classes by name, without importing them."""

import functools
import gc
from typing import Any

# What it holds is newer than our last `freeze`, so only the program's own `gc.freeze` can hide that.
_NEWER: list[list[Any]] = [[]]


def is_a(value: object, *class_names: str) -> bool:
    """Whether `value` is an instance of a class with one of these names."""
    return not _class_names(type(value)).isdisjoint(class_names)  # type: ignore[arg-type]


def freeze() -> None:
    """`gc.freeze`, after imports that have built nothing which `alive` must find."""
    gc.freeze()
    _NEWER[0] = []


def alive(*kinds: type) -> list[Any]:
    """This process's instances of them. By type: `isinstance` would ask proxies and lazy modules for their class."""
    objects = gc.get_objects()
    if not any(each is _NEWER[0] for each in objects):
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    types = {id(each): each for each in map(type, objects)}
    wanted = {key for key, each in types.items() if any(kind in each.__mro__ for kind in kinds)}
    return [each for each in objects if id(type(each)) in wanted]


@functools.lru_cache(maxsize=4096)
def _class_names(kind: type) -> frozenset[str]:
    return frozenset(cls.__name__ for cls in kind.__mro__)
