"""Seeing whom each call on a native process group talks to, before it is made. For every version."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

#: Called with the name of the operation, the group's global ranks (None if torch does not know them), and a
#: message's peer in the group and tag. What it raises reaches the caller, and the operation is not made.
Listener = Callable[[str, Sequence[int] | None, int | None, int], None]

_KEYS = ("CPU", "CUDA", "SparseCPU", "SparseCUDA")

_listeners: list[Listener] = []
_installed = contextlib.ExitStack()


def group_named(name: str) -> dist.ProcessGroup:
    """An operator cannot take a group, so it takes the group's name."""
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def keep_in_program_order(op: Any) -> None:
    """Stop the compiler from dropping, merging or moving a custom operator: other ranks wait for each call."""
    from torch._library.effects import EffectType

    op.register_effect(EffectType.ORDERED)


@contextlib.contextmanager
def watched_by(listener: Listener) -> Iterator[None]:
    """Tell `listener` of each call on a native group in this block, from any thread and from C++."""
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
    # The devices' own keys leave BackendSelect to `dispatch.native_reductions`, so that the two can nest.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for op in _group_ops():
            for key in _KEYS:
                if op.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, key)):
                    library.impl(op, _kernel(op, torch.library.get_kernel(op, key)), key, with_keyset=True)


@functools.cache
def _group_ops() -> list[Any]:
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    ops = [getattr(torch.ops.c10d, name.removeprefix("c10d::")).default for name in names]
    return [op for op in ops if any(argument.name == "process_group" for argument in op._schema.arguments)]


def _kernel(op: Any, original: Any) -> Callable[..., Any]:
    names = [argument.name for argument in op._schema.arguments]

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False))
        ranks = _global_ranks(dist.ProcessGroup.unbox(given["process_group"]))
        for listener in tuple(_listeners):
            listener(op._opname.strip("_"), ranks, given.get("dst", given.get("src")), given.get("tag", 0))
        return original.call_boxed(keys, *args, **kwargs)

    return kernel


def _global_ranks(group: dist.ProcessGroup) -> list[int] | None:
    try:
        return dist.get_process_group_ranks(group)
    except (KeyError, ValueError):  # built without new_group
        return [] if group.size() == 1 else None
