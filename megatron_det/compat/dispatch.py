"""Seeing calls on native process groups, from any thread, by way of torch's dispatcher."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.compat import c10d
from megatron_det.compat.patches import Patches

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
    library = torch.library.Library("c10d", "IMPL")
    _installed.callback(library._destroy)
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "c10d" and "reduce" in name:
            library.impl(
                name, _kernel(getattr(torch.ops.c10d, name).default), "BackendSelect", with_keyset=True
            )
    patches, backend = _installed.enter_context(Patches()), torch._C._distributed_c10d.Backend
    for name, method in list(vars(backend).items()):
        if "reduce" in name and not name.startswith("__"):
            patches.set(backend, name, _method(name, method))


def _kernel(op: Any) -> Callable[..., Any]:
    position = [argument.name for argument in op._schema.arguments].index("reduce_op")
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        _notify(op._opname, args[position].op(), args)
        return op.redispatch(keys & below, *args, **kwargs)

    return kernel


def _method(name: str, original: Any) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = [getattr(value, "reduceOp", value) for value in (*args, *kwargs.values())]
        kinds = [value for value in given if isinstance(value, dist.ReduceOp | dist.ReduceOp.RedOpType)]
        _notify(name, kinds[0] if kinds else dist.ReduceOp.SUM, (args, kwargs))
        return original(self, *args, **kwargs)

    return method


def _notify(name: str, op: Any, arguments: Any) -> None:
    tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    for listener in tuple(_listeners):
        listener(name.strip("_"), c10d.reduction_name(op), tensors)
