"""Running a function on several ranks of this machine, and ending them all when one fails."""

import atexit
import os
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any

from megatron_det.launch import processes
from megatron_det.launch.processes import Process, ProcessFailure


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

    Raises `ProcessFailure` if a rank raises, dies or does not finish in time.
    """
    listener, envs = rendezvous(nproc, env or {})
    with processes.started(start_method, envs) as ranks:
        store = serve(listener)
        for rank in ranks:
            rank.submit(_call_and_finish, function, args)
        results = _collect(ranks, timeout)
        del store
        return results


def rendezvous(nproc: int, env: Mapping[str, str]) -> tuple[socket.socket, list[dict[str, str]]]:
    """The socket at which the ranks will meet, and each one's environment."""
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
        **env,
    }
    return listener, [{**variables, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(nproc)]


def serve(listener: socket.socket) -> Any:
    """The ranks' store. Its thread must not exist when they are forked."""
    import torch.distributed as dist

    host, port = listener.getsockname()
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _call_and_finish(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    result = function(*args)
    atexit._run_exitfuncs()
    return result


def _collect(ranks: list[Process], timeout: float | None) -> list[Any]:
    results: dict[Process, Any] = {}
    start = time.monotonic()
    while pending := [rank for rank in ranks if rank not in results]:
        if timeout is not None and time.monotonic() - start > timeout:
            raise ProcessFailure(f"ranks {[*map(ranks.index, pending)]} did not finish within {timeout:g} s")
        finished = processes.ready(pending)
        _check_alive(ranks)
        for rank in finished:
            try:
                results[rank] = rank.result()
            except ProcessFailure as failure:
                time.sleep(
                    processes.POLL_SECONDS
                )  # if a rank has just died, this error only follows from that
                _check_alive(ranks)
                raise ProcessFailure(f"rank {ranks.index(rank)} {failure}", failure.mistake) from None
    return [results[rank] for rank in ranks]


def _check_alive(ranks: list[Process]) -> None:
    for number, rank in enumerate(ranks):
        if rank.ending:
            raise ProcessFailure(f"rank {number} died ({rank.ending}), so every rank was stopped")
