"""The process group that torch.distributed sees.

Every communicating method is overridden. No native backend is registered with the C++ base class, so a route
that torch adds later raises instead of summing in another order.
"""

import dataclasses
import datetime
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_det.collectives import messages
from megatron_det.collectives.arguments import listed, require_dense
from megatron_det.collectives.communicator import Communicator
from megatron_det.collectives.methods import Collectives
from megatron_det.collectives.work import Done, Several
from megatron_det.compat.torch import c10d
from megatron_det.errors import DeterminismError, InputError

#: NCCL's watchdog fires this much later than our timeout, and sleeps a minute more before it ends the process.
#: So the diagnosis comes first.
WATCHDOG_DELAY = datetime.timedelta(seconds=20)


@dataclasses.dataclass(frozen=True)
class _Capabilities:
    """Stands in for the native backend, which would let its holder sum in another order."""

    backend: str
    supports_coalescing: bool
    options: Any
    _owner: Communicator
    supports_splitting = supports_tensor_alloc = supports_time_estimate = supports_shrinking = False

    def name(self) -> str:
        return self.backend

    _get_backend_name = name

    def register_mem_pool(self, pool: Any, **options: Any) -> None:
        """NCCL's user buffers speed up our transfers. NCCL may then sum in a switch, so it gets no float to add."""
        if self._owner.enqueues and not self._owner.alone:
            self._owner.transport.sums_floats = False
            self._owner.transport.native.register_mem_pool(pool, **options)

    def deregister_mem_pool(self, pool: Any) -> None:
        if self._owner.enqueues and not self._owner.alone:
            self._owner.transport.native.deregister_mem_pool(pool)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{self.backend} does not offer the native backend's {name!r}: it would bypass the fixed order. "
            "Turn off the feature that needs it, or give that feature a native group."
        )


class FixedOrderGroup(Collectives, dist.ProcessGroup):  # type: ignore[misc]
    """A group of `det_gloo` or `det_nccl`."""

    def __init__(self, backend: str, devices: tuple[str, ...], owner: Communicator, options: Any) -> None:
        dist.ProcessGroup.__init__(self, owner.rank, owner.size)  # type: ignore[call-arg, arg-type]
        self.communicator, self._backend_name, self._devices = owner, backend, devices
        self._capabilities = _Capabilities(backend, owner.enqueues, options, owner)
        self._name, self._description = owner.name, "undefined"
        self._batch: list[messages.Message] = []

    # Megatron asks for these in every layer, and the base class would look for an override each time.
    def rank(self) -> int:
        return self.communicator.rank

    def size(self) -> int:
        return self.communicator.size

    def send(self, tensors: list[Tensor], dstRank: int, tag: int = 0) -> Done:
        return self._message("send", tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int = 0) -> Done:
        return self._message("recv", tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Done:
        return self._message("recv", tensors, None, tag)

    def _message(self, name: str, tensors: list[Tensor], peer: int | None, tag: int) -> Done:
        owner, (tensor,) = self.communicator, listed(tensors)
        require_dense([tensor], self._backend_name, self._devices)
        if peer is not None and not 0 <= peer < owner.size:
            raise InputError(f"The peer {peer} of a {name} is not a rank of a group of {owner.size}.")
        if owner.enqueues and owner.block is None and c10d.inside_torch_batch():
            raise InputError(
                "batch_isend_irecv was imported before register_backends(), and would deadlock on "
                f"{self._backend_name}. Call it as torch.distributed.batch_isend_irecv, or register first."
            )
        message = messages.Message(owner, name, tensor, peer, tag)
        if owner.enqueues and owner.block is not None:
            self._batch.append(message)
            return owner.block
        work = messages.launch([message])
        if owner.block is not None:
            owner.block.add(work)
        return work

    def start_coalescing(self, device: torch.device) -> None:
        """Hold back sends and receives, to launch them as one. A sum has to add what it receives, so it cannot wait."""
        self.communicator.block, self._batch = Several(), []

    def end_coalescing(self, device: torch.device) -> Done:
        block, batch = self.communicator.block or Several(), self._batch
        self.communicator.block, self._batch = None, []
        if batch:
            block.add(messages.launch(batch, together=True))
        return block

    def split_group(self, *args: Any, **kwargs: Any) -> Any:
        raise DeterminismError(
            f"A {self._backend_name} group cannot be split or merged in place, because the result would be a "
            "native group. Use torch.distributed.new_group."
        )

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        owner = self.communicator
        owner.timeout = timeout
        if owner.is_connected:
            c10d.set_native_timeout(owner.transport.native, timeout + WATCHDOG_DELAY * owner.enqueues)

    def shutdown(self) -> None:
        self.communicator.close()

    def abort(self) -> None:
        self.communicator.close(abort=True)

    def _get_backend(self, device: torch.device) -> Any:
        return self._capabilities

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(device) for device in self._devices]

    def get_group_store(self) -> dist.Store:
        return self.communicator.store

    def _get_sequence_number_for_group(self) -> int:
        return self.communicator.log.collectives

    def name(self) -> str:
        return self._backend_name

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    group_name = property(getGroupName)  # type: ignore[assignment]
    group_desc = property(getGroupDesc)  # type: ignore[assignment]

    # C++ looks for overrides under its own names.
    getBackendName = _get_backend_name = name
    setGroupName, setGroupDesc = _set_group_name, _set_group_desc
    recvAnysource = recv_anysource
    _start_coalescing, _end_coalescing = start_coalescing, end_coalescing
    splitGroup = merge_remote_group = mergeRemoteGroup = split_group
    get_backend = _get_backend


def is_fixed_order(group: dist.ProcessGroup | None = None) -> bool:
    """Whether every floating-point sum on `group` has the specified order. None is the default group."""
    found = dist.group.WORLD if group is None else group
    # miles and slime keep each group in a wrapper, so that they can destroy it and make it again.
    return isinstance(getattr(found, "__dict__", {}).get("group", found), FixedOrderGroup)
