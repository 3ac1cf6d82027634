"""Stopping Python code before it changes a file, starts a program or connects to anything."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from megatron_det.compat.patches import Patches

_EFFECTS = {
    *("os.mkdir", "os.remove", "os.rmdir", "os.rename", "os.link", "os.symlink", "os.truncate"),
    *("shutil.rmtree", "os.system", "os.exec", "os.fork", "os.posix_spawn", "subprocess.Popen"),
    "socket.connect",
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT

_stops: list[Callable[[str], NoReturn]] = []


def install(stop: Callable[[str], NoReturn], patches: Patches) -> None:
    """Call `stop` with the name of such an operation, in its place. It sees what Python audits."""
    _add_the_hook()
    _stops.append(stop)
    patches.on_undo(_stops.pop)


@functools.cache
def _add_the_hook() -> None:
    sys.addaudithook(_audit)  # Python cannot remove one


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if not _stops:
        return
    if event == "open" and args[2] & _WRITING and args[0] != os.devnull:
        _stops[-1](f"writes {args[0]}")
    if event in _EFFECTS and not (event == "os.mkdir" and os.path.isdir(args[0])):
        _stops[-1](f"calls {event}({args[0] if args else ''})")
