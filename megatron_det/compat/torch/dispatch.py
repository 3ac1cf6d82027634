"""Seeing calls on native process groups, from any thread, by way of torch's dispatcher."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.compat.patches import Patches, SharedPatches
from megatron_det.compat.torch import c10d, native_calls

#: Called with the name of the operation, the reduction (`"SUM"` and so on) and the operands.
Listener = Callable[[str, str, list[torch.Tensor]], None]


def native_reductions(listener: Listener) -> contextlib.AbstractContextManager[None]:
    """Tell `listener` of each reduction that reaches a native backend in this block.

    A native group's calls pass through the dispatcher, also those made by C++. A backend's own methods do
    not, so they are wrapped. A dispatch mode would see neither those nor other threads.
    """
    return _listening.used_by(listener)


@SharedPatches
def _listening(patches: Patches) -> None:
    patches.enter(native_calls.intercepted_by(_on_operator))
    backend = torch._C._distributed_c10d.Backend
    for name in [name for name in vars(backend) if "reduce" in name and not name.startswith("__")]:
        patches.around(backend, name)(functools.partial(_on_method, name))


def _on_operator(name: str, given: dict[str, Any]) -> None:
    if "reduce_op" in given:
        _notify(name, given["reduce_op"].op(), given)


def _on_method(name: str, original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    given = [getattr(value, "reduceOp", value) for value in (*args, *kwargs.values())]
    kinds = [value for value in given if isinstance(value, dist.ReduceOp | dist.ReduceOp.RedOpType)]
    if self.size() > 2:  # det_nccl leaves the sum of two ranks, which has one order, to its backend.
        _notify(name, kinds[0] if kinds else dist.ReduceOp.SUM, (args, kwargs))
    return original(self, *args, **kwargs)


def _notify(name: str, op: Any, arguments: Any) -> None:
    tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    for listener in tuple(_listening.users):
        listener(name.strip("_"), c10d.reduction_name(op), tensors)
