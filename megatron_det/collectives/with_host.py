"""The fixed-order form of torch's `cpu:gloo,cuda:nccl`."""

import datetime
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from megatron_det.collectives.group import FixedOrderGroup
from megatron_det.collectives.methods import Collectives


class GroupWithHost(FixedOrderGroup):
    """A group of `det_nccl` that passes each call on the host's tensors to a group of `det_gloo`."""

    host: FixedOrderGroup

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        super().set_timeout(timeout)
        self.host.set_timeout(timeout)

    def shutdown(self) -> None:
        super().shutdown()
        self.host.shutdown()

    def abort(self) -> None:
        super().abort()
        self.host.abort()

    def _get_backend(self, device: torch.device) -> Any:
        return (self.host if device.type == "cpu" else self)._capabilities

    get_backend = _get_backend

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), *super()._device_types]


def _by_device(name: str) -> Callable[..., Any]:
    def method(self: GroupWithHost, *args: Any, **kwargs: Any) -> Any:
        is_on_host = any(
            isinstance(each, torch.Tensor) and each.is_cpu for each in tree_leaves((args, kwargs))
        )
        return getattr(FixedOrderGroup, name)(self.host if is_on_host else self, *args, **kwargs)

    return method


_PRIVATE = ("_allgather_base", "_reduce_scatter_base")
for _name in (*vars(Collectives), "send", "recv", "recv_anysource", "recvAnysource"):
    if not _name.startswith("_") or _name in _PRIVATE:
        setattr(GroupWithHost, _name, _by_device(_name))
