"""`det_nccl` on the package's fake GPU, with data that really moves, and stand-ins for NVML and symmetric memory."""

import ctypes
import json
import mmap
import os
import types
import uuid

import torch
import torch.distributed as dist

from megatron_det.bench import fake_nccl
from megatron_det.bench.streams import FakeGPU, Stream
from megatron_det.collectives import symmetric_memory
from megatron_det.collectives.transports import Transport
from megatron_det.compat import nvml
from megatron_det.compat.patches import Patches
from megatron_det.compat.torch import symmetric
from megatron_det.numerics.ordered_sum import ordered_sum_with_torch

from . import strict


class NVML:
    """A host whose GPUs are each in a `(cluster, clique, state)`."""

    def __init__(self, *fabrics, link=0):
        self.fabrics, self.link = fabrics, link

    def nvmlInit_v2(self):
        return 0

    def nvmlDeviceGetCount_v2(self, count):
        count.contents.value = len(self.fabrics)

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        handle.contents.value = index + 1

    def nvmlDeviceGetGpuFabricInfoV(self, handle, info):
        assert info.contents.version == 0x02000024
        info.contents.cluster[0], info.contents.clique, info.contents.state = self.fabrics[handle.value - 1]

    def nvmlDeviceGetHandleByUUID(self, name, handle):
        handle.contents.value = uuid.UUID(name.decode().removeprefix("GPU-")).int >> 100

    def nvmlDeviceGetP2PStatus(self, first, second, kind, status):
        assert first.value != second.value and kind == 2
        status.contents.value = self.link


class SymmetricMemory:
    """torch's `_SymmetricMemory`, on files that the ranks map. As there, the group is found by its name."""

    def __init__(self):
        self.descriptors, self.mapped, self.segment = {}, [], None

    def get_backend(self, device):
        return "CUDA"

    def set_group_info(self, name, rank, size, store):
        pass

    def empty_strided_p2p(self, shape, strides, dtype, device):
        os.ftruncate(descriptor := os.memfd_create("segment"), shape[0])
        segment = torch.frombuffer(mmap.mmap(descriptor, 0), dtype=dtype)
        self.descriptors[segment.data_ptr()] = descriptor
        return segment

    def rendezvous(self, segment, name):
        group, addresses = dist.distributed_c10d._resolve_process_group(name), []
        assert not getattr(group, "use_pg_for_symm_mem_rendezvous", False)
        store = group.get_group_store()
        store.set(str(group.rank()), json.dumps([os.getpid(), self.descriptors[segment.data_ptr()]]))
        for peer in range(group.size()):
            with open("/proc/{}/fd/{}".format(*json.loads(store.get(str(peer)))), "r+b") as file:
                self.mapped.append(torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8))
            addresses.append((segment if peer == group.rank() else self.mapped[-1]).data_ptr())
        return types.SimpleNamespace(buffer_ptrs=addresses)


def rows_at(row, distances, columns):
    """What the kernel reads."""
    memory = [
        (ctypes.c_char * (columns * row.itemsize)).from_address(row.data_ptr() + 256 * int(distance))
        for distance in distances
    ]
    return torch.stack([torch.frombuffer(each, dtype=row.dtype) for each in memory])


def install():
    """For the rest of this process. The peers run this code too, so a stream of theirs reads what this rank reads."""
    gpu, patches = FakeGPU(), Patches()
    peers = Stream(gpu)
    fake_nccl.install(gpu, patches, strict.StrictBackend)
    patches.set(nvml, "_library", lambda: NVML((0, 0, 3)))
    patches.set(torch._C._distributed_c10d, "_SymmetricMemory", SymmetricMemory())
    patches.set(symmetric, "gpu_uuid", lambda device: uuid.UUID(int=dist.get_rank() + 1 << 100))

    def peer_sum(row, distances, out, average, programs):
        with gpu.on(peers):
            gpu.launch(None, [row[: len(out)]], [])
        gpu.launch(
            "peer sums",
            [row[: len(out)], distances],
            [out],
            lambda: ordered_sum_with_torch(rows_at(row, distances, len(out)), out, average=average),
        )

    @patches.around(Transport, "meet")
    def meeting(meet, transport, signals):
        meet(transport, signals)
        peers.clock = gpu.current_stream().clock = peers.clock | gpu.current_stream().clock
        peers.clock = peers.clock.copy()

    patches.set(symmetric_memory, "peer_sum", peer_sum)
    return gpu


def new_group(**env):
    with Patches() as patches:
        for name, value in env.items():
            patches.set_item(os.environ, name, value)
        return dist.new_group(backend=fake_nccl.BACKEND)
