"""Recognising others' classes by name, without importing them."""

import functools


def is_a(value: object, *class_names: str) -> bool:
    """Whether `value` is an instance of a class with one of these names."""
    return not _class_names(type(value)).isdisjoint(class_names)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=4096)
def _class_names(kind: type) -> frozenset[str]:
    return frozenset(cls.__name__ for cls in kind.__mro__)
