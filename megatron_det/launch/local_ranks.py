"""Starting ranks on this machine with torch's launcher, and ending them all when one fails."""

import atexit
import contextlib
import ctypes
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any

from megatron_det.errors import InputError


class RankFailure(Exception):
    """A rank raised, died or did not finish in time. `mistake` is its error, if the user's input caused it."""

    def __init__(self, message: str, mistake: str | None = None) -> None:
        super().__init__(message)
        self.mistake = mistake


def end_with_the_parent() -> None:
    """Have Linux kill this process when the one that started it ends, however that happens."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def start_ranks(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    nproc: int,
    *,
    start_method: str,
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> list[Any]:
    """Call `function(*args)` in `nproc` processes with torchrun's variables, and return their results.

    No process is left when this returns or raises, nor when the caller is killed.
    """
    import torch.distributed as dist
    import torch.multiprocessing

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    variables = {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "WORLD_SIZE": str(nproc),
        "LOCAL_WORLD_SIZE": str(nproc),
        **(env or {}),
    }
    readers, writers = zip(*(multiprocessing.Pipe(duplex=False) for _ in range(nproc)), strict=True)
    sys.stdout.flush()
    with _Termination() as termination:
        context: Any = torch.multiprocessing.start_processes(
            _rank_main,
            (pickle.dumps((function, args)), variables, writers),
            nproc,
            join=False,
            start_method=start_method,
        )
        try:
            # Served only now, because its thread must not exist when the ranks are forked.
            store = dist.TCPStore(
                "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
            with termination.at_once():
                results = _collect(readers, context.processes, timeout)
            del store
            return results
        finally:
            for process in context.processes:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with whatever it started
                process.kill()
            for process in context.processes:
                process.join()
            for connection in readers + writers:
                connection.close()


class _Termination:
    """Turns SIGTERM into `SystemExit`. By default it skips all clean-up, and what the ranks started lives on.

    Outside `at_once` the exit is put off, so that it cuts short neither the ranks' start nor their end.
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


def _collect(readers: tuple[Connection, ...], processes: list[Any], timeout: float | None) -> list[Any]:
    results: dict[int, Any] = {}
    start = time.monotonic()
    while pending := [rank for rank in range(len(readers)) if rank not in results]:
        if timeout is not None and time.monotonic() - start > timeout:
            raise RankFailure(f"ranks {pending} did not finish within {timeout:g} s")
        ready = wait([readers[rank] for rank in pending], 0.1)
        _check_alive(processes)
        for rank in pending:
            if readers[rank] in ready:
                failure, mistake, results[rank] = pickle.loads(readers[rank].recv_bytes())
                if failure:
                    # If a rank has just died, this error is only its echo.
                    wait([process.sentinel for process in processes], 0.1)
                    _check_alive(processes)
                    raise RankFailure(f"rank {rank} failed:\n{failure}", mistake)
    return [results[rank] for rank in range(len(readers))]


def _check_alive(processes: list[Any]) -> None:
    for rank, process in enumerate(processes):
        if (code := process.exitcode) is not None:
            cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            raise RankFailure(f"rank {rank} died ({cause}), so every rank was stopped")


def _rank_main(rank: int, call: bytes, variables: dict[str, str], writers: tuple[Connection, ...]) -> None:
    # A group of its own: Ctrl-C reaches the caller alone, who ends the rank together with its children.
    os.setpgid(0, 0)
    end_with_the_parent()
    if isinstance(signal.getsignal(signal.SIGTERM), _Termination):  # inherited through a fork
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    atexit._clear()
    os.environ.clear()
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank))
    try:
        function, args = pickle.loads(call)
        outcome = pickle.dumps((None, None, function(*args)))
        atexit._run_exitfuncs()
    except BaseException as error:
        outcome = pickle.dumps(
            (traceback.format_exc(), str(error) if isinstance(error, InputError) else None, None)
        )
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    writers[rank].send_bytes(outcome)
    # Stay until the caller ends every rank: leaving would break the connections of those still at work.
    while True:
        signal.pause()
