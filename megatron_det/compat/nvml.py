"""What NVML knows of NVLink. torch has no Python call for either question, and neither needs a CUDA context."""

import ctypes
import functools
import os
from collections.abc import Iterable
from typing import Any

_FABRIC_COMPLETED, _P2P_OVER_NVLINK = 3, 2


class _Fabric(ctypes.Structure):
    """nvmlGpuFabricInfo_v2_t."""

    _fields_ = (
        ("version", ctypes.c_uint),
        ("cluster", ctypes.c_ubyte * 16),
        ("status", ctypes.c_int),
        ("clique", ctypes.c_uint),
        ("state", ctypes.c_ubyte),
        ("health", ctypes.c_uint),
    )


@functools.cache
def _library() -> Any:
    return ctypes.CDLL("libnvidia-ml.so.1")


def _ask(function: str, *args: Any, into: Any) -> Any:
    if status := _library().nvmlInit_v2() or getattr(_library(), function)(*args, ctypes.pointer(into)):
        raise OSError(f"{function} returned {status}")
    return into


def domain() -> str | None:
    """The NVLink domain of this host's GPUs, if it can reach other hosts: by NCCL's rule and its variables."""
    clique = os.environ.get("NCCL_MNNVL_CLIQUE_ID", "-1")
    # With -2, NCCL splits the domain by a serial number that is not read here.
    if os.environ.get("NCCL_MNNVL_ENABLE") == "0" or not _may_use_nvlink() or clique == "-2":
        return None
    found = set()
    try:
        for index in range(_ask("nvmlDeviceGetCount_v2", into=ctypes.c_uint()).value):
            gpu = _ask("nvmlDeviceGetHandleByIndex_v2", index, into=ctypes.c_void_p())
            fabric = _ask("nvmlDeviceGetGpuFabricInfoV", gpu, into=_Fabric(ctypes.sizeof(_Fabric) | 2 << 24))
            if fabric.state != _FABRIC_COMPLETED or fabric.status or not any(fabric.cluster):
                return None
            found.add(f"{bytes(fabric.cluster).hex()}.{fabric.clique if clique == '-1' else clique}")
    except (OSError, AttributeError):  # There is no driver, or an older one.
        return None
    return found.pop() if len(found) == 1 else None


def has_nvlink(uuid: str, peers: Iterable[str]) -> bool:
    """Whether this GPU reaches each of the `peers` over NVLink."""

    def gpu(uuid: str) -> Any:
        return _ask("nvmlDeviceGetHandleByUUID", f"GPU-{uuid}".encode(), into=ctypes.c_void_p())

    def is_linked(peer: str) -> bool:
        status = _ask("nvmlDeviceGetP2PStatus", gpu(uuid), gpu(peer), _P2P_OVER_NVLINK, into=ctypes.c_int())
        return not status.value

    try:
        return _may_use_nvlink() and all(map(is_linked, peers))
    except (OSError, AttributeError):
        return False


def _may_use_nvlink() -> bool:
    return os.environ.get("NCCL_P2P_DISABLE") != "1" and os.environ.get("NCCL_P2P_LEVEL") not in ("0", "LOC")
