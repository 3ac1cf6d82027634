"""Stopping a launch of `verify` or `test` before it changes or removes a file that is older than the command."""

import ctypes
import functools
import glob
import os
import re
import shlex
import stat
import struct
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError
from megatron_det.runtime import native_writers
from megatron_det.runtime.request_variable import Request

# Devices, and the caches that libraries keep for themselves.
_NOT_KEPT = re.compile(r"^/(dev|proc|sys|tmp/ray)/|/(__pycache__|\.cache|\.triton|torchinductor_[^/]*)/")
_CACHES = (
    *("XDG_CACHE_HOME", "PYTHONPYCACHEPREFIX", "HF_HOME", "HF_DATASETS_CACHE", "MPLCONFIGDIR"),
    *("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR"),
)
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME = -100, 0x100, 0x800

patches = Patches()


def python_path(env: Mapping[str, str]) -> str:
    """The PYTHONPATH under which each Python process of a launch installs the guard as it starts."""
    path = [str(Path(__file__).absolute().with_name("startup")), env.get("PYTHONPATH")]
    return os.pathsep.join(filter(None, path))


def install_if_requested() -> None:
    """For the rest of the process, and its forks: Python cannot remove an audit hook."""
    if began := Request.current().began:
        _install(began)


@functools.cache
def _install(began: int) -> None:
    guard = _Guard(began)
    sys.addaudithook(guard.audit)
    native_writers.before_writing(guard.check_write, patches)


class _Guard:
    def __init__(self, began: int) -> None:
        self._began = began
        self._caches = [os.path.realpath(path) for name in _CACHES if (path := os.environ.get(name))]

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC) and not args[2] & os.O_EXCL:
                self.check_write(args[0])
        elif event == "os.truncate":
            self.check_write(args[0])
        elif event in ("os.remove", "shutil.rmtree"):
            self._check_tree(_named(*args), "remove")
        elif event == "os.rename":
            self._check_tree(_named(args[0], args[2]), "move")
            self._check_tree(_named(args[1], args[3]), "replace")
        elif event == "os.system":
            self._check_command(["sh", "-c", args[0]], "")
        elif event == "subprocess.Popen":
            self._check_command(args[1], os.fsdecode(args[2] or ""))

    def check_write(self, file: Any) -> None:
        """An empty file, such as a lock, has nothing to lose."""
        if isinstance(file, str | bytes | os.PathLike) and not _NOT_KEPT.search(
            os.path.abspath(_named(file))
        ):
            path = os.path.realpath(_named(file))
            if os.path.isfile(path) and os.path.getsize(path):
                self._check(path, "write over")

    def _check_tree(self, path: str, action: str) -> None:
        """All of it first, so that no checkpoint is left half removed."""
        if os.path.islink(path) or not os.path.isdir(path):
            self._check(path, action)
            return
        for folder, _, names in os.walk(path):
            for name in names:
                self._check(os.path.join(folder, name), action)

    def _check_command(self, argv: Any, directory: str) -> None:
        for action, word in _targets([os.fsdecode(each) for each in argv] if isinstance(argv, list) else []):
            for path in glob.glob(os.path.join(glob.escape(directory), os.path.expandvars(word))):
                self.check_write(path) if action == "write over" else self._check_tree(path, action)

    def _check(self, path: str, action: str) -> None:
        path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        if _NOT_KEPT.search(path) or any(path.startswith(each + os.sep) for each in self._caches):
            return
        if (made := _made_at(path)) is not None and made < self._began:
            raise InputError(
                f"the program would {action} {path}, which was there before this launch. The file is as it was. "
                "Give the program another place for its output, or move that file away."
            )


def _named(path: Any, directory: int | None = None) -> str:
    """`directory` is the descriptor that a relative path starts from."""
    return os.path.join("" if directory in (None, -1) else f"/proc/self/fd/{directory}", os.fsdecode(path))


def _made_at(path: str) -> int | None:
    """The birth of a file or link, or its last change where the file system keeps none."""
    try:
        found = os.lstat(path)
    except OSError:
        return None
    if not (stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode)):
        return None
    statx, fields = getattr(ctypes.CDLL(None), "statx", None), ctypes.create_string_buffer(256)
    if statx and statx(_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, fields) == 0:
        mask, seconds, nanoseconds = struct.unpack_from("I76xqI", fields)
        if mask & _STATX_BTIME:
            return seconds * 10**9 + nanoseconds
    return found.st_ctime_ns


def _targets(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """What a command of rm, mv, cp or tee, or a shell line with those or with `>`, would change."""
    name, operands = os.path.basename(words[0] if words else ""), [w for w in words[1:] if w[:1] != "-"]
    if name in ("sh", "bash") and words[1:2] == ["-c"] and operands:
        yield from _targets_of_a_line(operands[0])
    elif name in ("rm", "tee"):
        yield from (("remove" if name == "rm" else "write over", each) for each in operands)
    elif name in ("mv", "cp") and operands:
        *sources, last = operands
        yield from (("move", each) for each in sources if name == "mv")
        yield "write over", last
        yield from (("replace", os.path.join(last, os.path.basename(each))) for each in sources)


def _targets_of_a_line(line: str) -> Iterator[tuple[str, str]]:
    lexer = shlex.shlex(line.replace("\n", ";"), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words, command = iter([*lexer, ";"]), list[str]()
    except ValueError:  # the shell will say what is wrong with it
        return
    for word in words:
        if word in (">", ">>", "&>"):
            yield "write over", next(words)
        elif word in (";", "&&", "||", "|", "&"):
            yield from _targets(command)
            command = []
        else:
            command.append(word)
