"""torch's symmetric memory for some ranks of a fixed-order group, which torch cannot use as they are."""

import datetime
import os
import socket
import uuid
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as _C

_TIMEOUT = datetime.timedelta(seconds=30)
#: How many rendezvous this process has made, or -1 once one has failed. Up to 2.14, torch numbers the store's keys
#: with one counter for all groups, so ranks that differ in this would never find each other's.
made = 0


def gpu_uuid(device: torch.device) -> uuid.UUID:
    return uuid.UUID(str(torch.cuda.get_device_properties(device).uuid))


def sockets() -> tuple[str, str]:
    """This host, and where torch puts the socket that passes memory within it. It waits on that with no timeout."""
    folder = next(filter(None, map(os.environ.get, ("TMPDIR", "TMP", "TEMP", "TEMPDIR"))), "/tmp")
    status = os.stat(folder)
    return socket.gethostname(), f"{status.st_dev} {status.st_ino} {os.stat('/proc/self/ns/pid').st_ino}"


def allocate(nbytes: int, device: torch.device) -> Tensor:
    memory: Any = _C._SymmetricMemory
    # The others allocate collectively, over the default group.
    if (backend := memory.get_backend(device)) != "CUDA":
        raise RuntimeError(f"torch's symmetric memory has the backend {backend}")
    return memory.empty_strided_p2p((nbytes,), (1,), torch.uint8, device)


def rendezvous(segment: Tensor, store: dist.Store, name: str, rank: int, size: int) -> list[int]:
    """The address of each rank's segment. They stay mapped for as long as `segment` lives.

    torch looks up the store and the ranks of a group by its name, and some versions ask its backend for an option.
    So this registers a group that has those, and moves nothing.
    """
    global made
    memory: Any = _C._SymmetricMemory
    before, made = made, -1
    own = store.clone()  # type: ignore[attr-defined]
    own.set_timeout(_TIMEOUT)
    own = dist.PrefixStore(name, own)
    group: Any = dist.ProcessGroup(own, rank, size)
    kind = dist.ProcessGroup.BackendType.CUSTOM
    group._set_default_backend(kind)
    group._register_backend(torch.device("cuda"), kind, _C.FakeProcessGroup._create_internal(rank, size))
    memory.set_group_info(name, rank, size, own)  # where older versions look
    _C._register_process_group(name, group)  # type: ignore[arg-type]
    try:
        addresses = list(memory.rendezvous(segment, name).buffer_ptrs)
    finally:
        _C._unregister_process_group(name)  # type: ignore[arg-type]
    made = before + 1
    return addresses
