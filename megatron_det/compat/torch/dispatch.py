"""Seeing calls on native process groups, from any thread, by way of torch's dispatcher."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.compat.patches import Patches
from megatron_det.compat.torch import c10d, native_calls

#: Called with the name of the operation, the reduction (`"SUM"` and so on) and the operands.
Listener = Callable[[str, str, list[torch.Tensor]], None]

_listeners: list[Listener] = []
_installed = contextlib.ExitStack()


@contextlib.contextmanager
def native_reductions(listener: Listener) -> Iterator[None]:
    """Tell `listener` of each reduction that reaches a native backend in this block.

    A native group's calls pass through the dispatcher, also those made by C++. A backend's own methods do
    not, so they are wrapped. A dispatch mode would see neither those nor other threads.
    """
    if not _listeners:
        _install()
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
        if not _listeners:
            _installed.close()


def _install() -> None:
    _installed.enter_context(native_calls.intercepted_by(_on_operator))
    patches, backend = _installed.enter_context(Patches()), torch._C._distributed_c10d.Backend
    for name, method in list(vars(backend).items()):
        if "reduce" in name and not name.startswith("__"):
            patches.set(backend, name, _method(name, method))


def _on_operator(name: str, given: dict[str, Any]) -> None:
    if "reduce_op" in given:
        _notify(name, given["reduce_op"].op(), given)


def _method(name: str, original: Any) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = [getattr(value, "reduceOp", value) for value in (*args, *kwargs.values())]
        kinds = [value for value in given if isinstance(value, dist.ReduceOp | dist.ReduceOp.RedOpType)]
        if self.size() > 2:  # det_nccl leaves the sum of two ranks, which has one order, to its backend.
            _notify(name, kinds[0] if kinds else dist.ReduceOp.SUM, (args, kwargs))
        return original(self, *args, **kwargs)

    return method


def _notify(name: str, op: Any, arguments: Any) -> None:
    tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    for listener in tuple(_listeners):
        listener(name.strip("_"), c10d.reduction_name(op), tensors)
