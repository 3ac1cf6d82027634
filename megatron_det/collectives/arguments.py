"""Reading the arguments of a process group's methods, which torch overloads."""

import datetime
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_det.compat.torch import c10d
from megatron_det.errors import DeterminismError, InputError

_NO_TIME = datetime.timedelta(0)


class Options:
    """The arguments after the tensors: an options object, or a root, an operation and a timeout."""

    op: Any = dist.ReduceOp.SUM
    root = 0
    timeout: datetime.timedelta | None = None
    #: Whether the caller waits at once.
    wait = False
    _given: Any = None

    @classmethod
    def parse(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Options":
        self = cls()
        for value in (*args, *kwargs.values()):
            if hasattr(value, "asyncOp"):
                self._given, self.wait, self.timeout = value, not value.asyncOp, value.timeout
                self.op = getattr(value, "reduceOp", self.op)
                self.root = getattr(value, "rootRank", 0)
            elif isinstance(value, dist.ReduceOp | dist.ReduceOp.RedOpType):
                self.op = value
            elif isinstance(value, int):
                self.root = value
            elif isinstance(value, datetime.timedelta):
                self.timeout = value
            elif value is not None:
                raise TypeError(f"{value!r} is not an option of a collective")
        if self.timeout is not None and self.timeout <= _NO_TIME:
            self.timeout = None
        return self

    @property
    def reduction(self) -> str:
        return c10d.reduction_name(self.op)

    @property
    def device_ids(self) -> list[int]:
        """A barrier's choice of device."""
        return self._given.device_ids if self._given is not None else []


def listed(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    """One tensor, given bare or in a list."""
    if isinstance(tensors, Tensor):
        return [tensors]
    if len(tensors) != 1:
        raise InputError(f"A fixed-order group takes one tensor from each rank. It got {len(tensors)}.")
    return list(tensors)


def nested(tensors: list[Any]) -> list[Tensor]:
    """A list of tensors, given bare or in a list of one."""
    return list(tensors[0] if tensors and not isinstance(tensors[0], Tensor) else tensors)


def describe(tensors: list[Tensor]) -> tuple[tuple[torch.dtype, torch.Size], ...]:
    return tuple([(tensor.dtype, tensor.shape) for tensor in tensors])


def require_dense(tensors: list[Tensor], backend: str, devices: tuple[str, ...]) -> None:
    for tensor in tensors:
        if tensor.layout is not torch.strided:
            raise DeterminismError(
                f"{backend} got a {tensor.layout} tensor, and only dense tensors have a specified order. "
                "Call to_dense(), or build the embedding with sparse=False."
            )
        if ("cpu" if tensor.is_cpu else tensor.device.type) not in devices:
            raise InputError(
                f"{backend} got a tensor on {tensor.device}, and takes only {' and '.join(devices)} tensors. "
                "Move the tensor, or use a det_gloo group for it."
            )
