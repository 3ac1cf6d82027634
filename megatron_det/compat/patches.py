"""Attribute patches that can be undone."""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, Self, TypeVar

_ABSENT = object()

F = TypeVar("F", bound=Callable[..., Any])
Call = Callable[[], Any]
Given = dict[str, Any]
Hook = Callable[[Call, Given], Any]
"""Takes a function that makes the original call, and that call's arguments by name, which it may change."""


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

    def around(self, owner: object, name: str) -> Callable[[F], F]:
        """A decorator for a function that takes the place of this one attribute, and gets the original first."""
        original = getattr(owner, name)
        is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)

        def install(function: F) -> F:
            @functools.wraps(original)
            def patched(*args: Any, **kwargs: Any) -> Any:
                return function(original, *args, **kwargs)

            self.set(owner, name, staticmethod(patched) if is_static else patched)
            return function

        return install

    def wrap(self, owner: object, name: str, around: Hook) -> None:
        """Put `around` in place of a class's or module's function, and of each import of a module's by name."""
        original = getattr(owner, name)
        signature = inspect.signature(original)

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            return around(lambda: original(*call.args, **call.kwargs), call.arguments)

        if not inspect.ismodule(owner):
            self.set(owner, name, hooked)
            return
        for loaded in list(sys.modules.values()):
            if issubclass(type(loaded), types.ModuleType) and vars(loaded).get(name) is original:
                self.set(loaded, name, hooked)

    def set_item(self, mapping: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        previous = mapping.get(key, _ABSENT)
        mapping[key] = value
        self._undoers.append(
            lambda: mapping.pop(key, None) if previous is _ABSENT else mapping.update({key: previous})
        )

    def keep(self, handle: Any) -> None:
        """Take charge of one of torch's hook handles."""
        self._undoers.append(handle.remove)

    def enter(self, context: contextlib.AbstractContextManager[Any]) -> None:
        """Stay inside `context` until `undo`."""
        context.__enter__()
        self._undoers.append(lambda: context.__exit__(None, None, None))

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


class SharedPatches:
    """Patches that stay for as long as they have `users`, who may come and go in any order."""

    def __init__(self, install: Callable[[Patches], object]) -> None:
        self._install, self._patches = install, Patches()
        self.users: list[Any] = []

    @contextlib.contextmanager
    def used_by(self, user: object) -> Iterator[None]:
        if not self.users:
            self._install(self._patches)
        self.users.append(user)
        try:
            yield
        finally:
            self.users.remove(user)
            if not self.users:
                self._patches.undo()
