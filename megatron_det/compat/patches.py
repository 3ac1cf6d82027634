"""Attribute patches that can be undone."""

from typing import Any, Self

_ABSENT = object()


class Patches:
    """A set of replaced attributes. `undo` restores them, last first; so does leaving a `with` block."""

    def __init__(self) -> None:
        self._replaced: list[tuple[object, str, Any]] = []

    def set(self, owner: object, name: str, value: Any) -> None:
        # vars(), not getattr: an inherited attribute is restored by deleting ours.
        self._replaced.append((owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, value)

    def undo(self) -> None:
        while self._replaced:
            owner, name, previous = self._replaced.pop()
            if previous is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)

    def forget(self) -> None:
        """Leave every attribute as it is now."""
        self._replaced.clear()

    def __bool__(self) -> bool:
        return bool(self._replaced)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.undo()
