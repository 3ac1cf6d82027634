"""Running a function on several local ranks."""

import datetime
import multiprocessing
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

T = TypeVar("T")


class RankError(AssertionError):
    """A rank raised, died or did not finish in time."""


def run_on_ranks(
    function: Callable[..., T],
    world_size: int,
    *args: Any,
    backend: str | None = "gloo",
    env: Mapping[str, str] | None = None,
    timeout: float = 300.0,
) -> list[T]:
    """Call `function(*args)` in `world_size` new processes, and return the results in rank order.

    The function must be importable, and its arguments and result must pickle. Each process has the default
    process group on `backend`. With `backend=None` it has torchrun's variables instead, and initialises the
    group itself. Megatron is ready to import, on the CPU if there is no GPU.

    The first failure ends every rank and raises `RankError` with that rank's traceback.
    """
    import torch
    import torch.distributed as dist

    # CUDA does not survive a fork. On the CPU, forking from a loaded server saves seconds for each rank.
    context: Any = multiprocessing.get_context("spawn" if torch.cuda.device_count() else "forkserver")
    context.set_forkserver_preload(["megatron_det.testing._preload"])
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        **(env or {}),
    }
    call = pickle.dumps((function, args))
    ranks: dict[Connection, int] = {}
    processes = []
    try:
        for rank in range(world_size):
            reader, writer = context.Pipe(duplex=False)
            variables = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            process = context.Process(target=_rank_main, args=(call, variables, backend, timeout, writer))
            process.start()
            writer.close()
            processes.append(process)
            ranks[reader] = rank
        return _collect(ranks, timeout)
    finally:
        for process in processes:
            process.kill()
            process.join()


def _collect(ranks: dict[Connection, int], timeout: float) -> list[Any]:
    results, deadline = {}, time.monotonic() + timeout
    while ranks:
        ready: list[Any] = wait(list(ranks), max(deadline - time.monotonic(), 0))
        if not ready:
            raise RankError(f"ranks {sorted(ranks.values())} did not finish within {timeout:g} s")
        for reader in ready:
            rank = ranks.pop(reader)
            try:
                failure, results[rank] = pickle.loads(reader.recv_bytes())
            except EOFError:
                raise RankError(f"rank {rank} died without a result") from None
            if failure:
                raise RankError(f"rank {rank} failed:\n{failure}")
    return [results[rank] for rank in sorted(results)]


def _rank_main(
    call: bytes, variables: dict[str, str], backend: str | None, timeout: float, writer: Connection
) -> None:
    os.environ.clear()
    os.environ.update(variables)
    try:
        import torch
        import torch.distributed as dist

        from megatron_det.compat.stack import prepare

        prepare()
        torch.set_num_threads(1)
        if torch.cuda.device_count():
            torch.cuda.set_device(int(variables["RANK"]) % torch.cuda.device_count())
        if backend is not None:
            if "det_" in backend:
                from megatron_det.collectives import register_backends

                register_backends()
            dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout))
        function, args = pickle.loads(call)
        outcome = pickle.dumps((None, function(*args)))
    except BaseException:
        outcome = pickle.dumps((traceback.format_exc(), None))
    sys.stdout.flush()
    sys.stderr.flush()
    writer.send_bytes(outcome)
    # Stay until the caller ends every rank: leaving would break the connections of those still at work.
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
