"""Attribute patches that can be undone."""

from collections.abc import Callable, MutableMapping
from typing import Any, Self

_ABSENT = object()


class Patches:
    """A set of replaced attributes. `undo` restores them, last first; so does leaving a `with` block."""

    def __init__(self) -> None:
        self._undoers: list[Callable[[], object]] = []

    def set(self, owner: object, name: str, value: Any) -> None:
        # vars(), not getattr: an inherited attribute is restored by deleting ours.
        previous = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self._undoers.append(
            lambda: delattr(owner, name) if previous is _ABSENT else setattr(owner, name, previous)
        )

    def set_item(self, mapping: MutableMapping[str, Any], key: str, value: Any) -> None:
        previous = mapping.get(key, _ABSENT)
        mapping[key] = value
        self._undoers.append(
            lambda: mapping.pop(key, None) if previous is _ABSENT else mapping.update({key: previous})
        )

    def keep(self, handle: Any) -> None:
        """Take charge of one of torch's hook handles."""
        self._undoers.append(handle.remove)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undoers.append(action)

    def undo(self) -> None:
        while self._undoers:
            self._undoers.pop()()

    def forget(self) -> None:
        """Leave every attribute as it is now."""
        self._undoers.clear()

    def __bool__(self) -> bool:
        return bool(self._undoers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.undo()
