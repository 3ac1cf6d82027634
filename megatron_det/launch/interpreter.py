"""Starting and ending a program in this process, as the `python` command does."""

import builtins
import ctypes
import importlib.machinery
import os
import runpy
import signal
import sys
import types
from typing import Any, NoReturn


def run_as_main(script: str, *, is_module: bool) -> None:
    """The script stays `__main__` when it has returned, which it does not under `runpy.run_path`."""
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __cached__=None)
    if is_module:
        runpy._run_module_as_main(script)  # type: ignore[attr-defined]  # what `python -m` calls
        return
    path, machinery = os.path.abspath(script), importlib.machinery
    loader: Any = machinery.SourcelessFileLoader if path.endswith(".pyc") else machinery.SourceFileLoader
    loader = loader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader)
    if path.endswith(".pyc"):
        exec(loader.get_code("__main__"), vars(main))
    else:
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def status_of(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return (error.code or 0) % 256
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def show(error: BaseException) -> None:
    """Print what Python does for a program that ends with `error`. The traceback begins in the script."""
    if not isinstance(error, SystemExit):
        rest = error.__traceback__
        while rest and rest.tb_frame.f_code is not run_as_main.__code__:
            rest = rest.tb_next
        error.with_traceback(rest.tb_next if rest else error.__traceback__)
        sys.excepthook(type(error), error, error.__traceback__)
    elif not isinstance(error.code, int | None):
        print(error.code, file=sys.stderr)


def leave(status: int) -> NoReturn:
    """Join threads, run exit handlers, close files and exit, without returning to the caller's callers."""
    ctypes.pythonapi.Py_Exit(status)
    raise AssertionError
