"""The one way to start a process: for ranks, for independent launches, and for workers.

A process ends when it is closed, together with whatever it started, and also when its parent is killed.
"""

import atexit
import contextlib
import ctypes
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from megatron_det.errors import InputError

FRESH = "fresh"
"""A start method beside multiprocessing's: a new interpreter, which inherits nothing but its environment."""
POLL_SECONDS = 0.1

Output = Path | int | None
"""Where a process prints: at the end of a file, to a descriptor, or where its parent does."""


class ProcessFailure(Exception):
    """A call raised, or its process died. `mistake` is the error's text, if the user's input caused it."""

    def __init__(self, message: str, mistake: str | None = None) -> None:
        super().__init__(message)
        self.mistake = mistake


class Process:
    """A child that calls the functions that it is sent. They and their results must pickle."""

    def __init__(
        self, start_method: str, env: Mapping[str, str] | None = None, output: Output = None
    ) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        context: Any = multiprocessing.get_context("fork" if start_method == FRESH else start_method)
        settings = (theirs, dict(os.environ if env is None else env), output, start_method == FRESH)
        self._process = context.Process(target=_start, args=settings)
        with theirs:
            self._process.start()

    def submit(self, function: Callable[..., Any], *args: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `result` says how it died
            self._connection.send_bytes(pickle.dumps((function, args)))

    def result(self) -> Any:
        """Wait for the result of the submitted call. Raises `ProcessFailure`."""
        while not ready([self]):
            pass
        try:
            if not self._connection.poll():
                raise EOFError
            failure, mistake, result = pickle.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            self.wait()
            raise ProcessFailure(f"died ({self.ending})") from None
        if failure:
            raise ProcessFailure(f"failed:\n{failure}", mistake)
        return result

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        self.submit(function, *args)
        return self.result()

    @property
    def ending(self) -> str | None:
        """The signal or the exit status that it ended with. None while it runs."""
        if (code := self._process.exitcode) is None:
            return None
        return signal.Signals(-code).name if code < 0 else f"exit status {code}"

    def wait(self) -> int:
        self._process.join()
        return self._process.exitcode

    def kill(self, grace: float = 0) -> None:
        """`grace` is the seconds that it gets, after SIGTERM, to end ranks of its own."""
        if grace:
            deadline = time.monotonic() + grace
            self._process.terminate()
            while not self.ending and time.monotonic() < deadline:
                time.sleep(0.01)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()

    def close(self) -> None:
        if not self._connection.closed:
            self.kill()
            self.wait()
            self._connection.close()


def ready(processes: Sequence[Process]) -> list[Process]:
    """Those that have a result or have died, after a wait of up to `POLL_SECONDS`."""
    readable = multiprocessing.connection.wait([each._connection for each in processes], POLL_SECONDS)
    return [each for each in processes if each._connection in readable or each.ending]


@contextlib.contextmanager
def started(
    start_method: str, envs: Sequence[Mapping[str, str]], output: Output = None, *, grace: float = 0
) -> Iterator[list[Process]]:
    """A process for each environment. None is left when the block ends, also by SIGTERM."""
    processes: list[Process] = []
    with _Termination() as termination:
        try:
            processes.extend(Process(start_method, env, output) for env in envs)
            with termination.at_once():
                yield processes
        finally:
            for process in processes:  # all at once, so that none reports the loss of another
                process.kill(grace)
            for process in processes:
                process.close()


def run_command(
    command: Sequence[str], env: Mapping[str, str], output: Output, by: Callable[..., NoReturn] | None = None
) -> int:
    """Run a program to its end, and return its exit status. `by` takes the place of `become`."""
    with started("fork", [env], output, grace=10) as (process,):
        process.submit(by or become, command)
        return process.wait()


class _Termination:
    """Turns SIGTERM into `SystemExit`. By default it skips all clean-up, and what the children started lives on.

    Outside `at_once` the exit is put off, so that it cuts short neither the children's start nor their end.
    """

    def __init__(self) -> None:
        self._received = False
        self._is_put_off = True

    def __enter__(self) -> "_Termination":
        is_default = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        if threading.current_thread() is threading.main_thread() and is_default:
            signal.signal(signal.SIGTERM, self)
        return self

    def __exit__(self, *_: object) -> None:
        if signal.getsignal(signal.SIGTERM) is self:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._exit_if_received()

    def __call__(self, *_: object) -> None:
        self._received = True
        if not self._is_put_off:
            self._exit_if_received()

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        self._is_put_off = False
        try:
            self._exit_if_received()
            yield
        finally:
            self._is_put_off = True

    def _exit_if_received(self) -> None:
        if self._received:
            sys.exit(128 + signal.SIGTERM)


def _start(connection: Connection, env: dict[str, str], output: Output, is_fresh: bool) -> None:
    # A group of its own: Ctrl-C reaches the parent alone, who ends this process together with its children.
    os.setpgid(0, 0)
    end_with_the_parent()
    if isinstance(signal.getsignal(signal.SIGTERM), _Termination):  # inherited through a fork
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.detach()  # or a fork that ends as Python does would remove its parent's temporary folders
    atexit._clear()
    os.environ.clear()
    os.environ.update(env)
    if output is not None:
        file = (
            output
            if isinstance(output, int)
            else os.open(output, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        )
        os.dup2(file, 1)
        os.dup2(file, 2)
    if is_fresh:
        os.set_inheritable(fd := connection.fileno(), True)
        become([sys.executable, "-c", f"from {__name__} import Connection, _serve; _serve(Connection({fd}))"])
    _serve(connection)


def end_with_the_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def become(command: Sequence[str]) -> NoReturn:
    try:
        os.execvp(command[0], list(command))
    except OSError as error:
        os.write(2, f"cannot run {command[0]}: {error.strerror}\n".encode())
        os._exit(127)


def _serve(connection: Connection) -> None:
    """It stays until the parent ends it: a rank that left would break the connections of those still at work."""
    with contextlib.suppress(EOFError, ConnectionError):
        while call := connection.recv_bytes():
            try:
                function, args = pickle.loads(call)
                outcome = pickle.dumps((None, None, function(*args)))
            except BaseException as error:
                mistake = str(error) if isinstance(error, InputError) else getattr(error, "mistake", None)
                outcome = pickle.dumps((traceback.format_exc(), mistake, None))
            with contextlib.suppress(OSError):
                sys.stdout.flush()
                sys.stderr.flush()
            connection.send_bytes(outcome)
