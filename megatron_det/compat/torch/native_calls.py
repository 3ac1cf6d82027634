"""Seeing whom each call on a native process group talks to, before it is made. For every version."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.compat.patches import Patches, SharedPatches

#: Called with the name of the operation, the group's global ranks (None if torch does not know them), and a
#: message's peer in the group and tag. What it raises reaches the caller, and the operation is not made.
Listener = Callable[[str, Sequence[int] | None, int | None, int], None]

#: Called with the name of an operator that is about to run, and its arguments by name.
Interceptor = Callable[[str, dict[str, Any]], None]


def group_named(name: str) -> dist.ProcessGroup:
    """An operator cannot take a group, so it takes the group's name."""
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def keep_in_program_order(op: Any) -> None:
    """Stop the compiler from dropping, merging or moving a custom operator: other ranks wait for each call."""
    from torch._library.effects import EffectType

    op.register_effect(EffectType.ORDERED)


def watched_by(listener: Listener) -> contextlib.AbstractContextManager[None]:
    """Tell `listener` of each call on a native group in this block."""

    def tell(name: str, given: dict[str, Any]) -> None:
        ranks = _global_ranks(dist.ProcessGroup.unbox(given["process_group"]))
        listener(name, ranks, given.get("dst", given.get("src")), given.get("tag", 0))

    return intercepted_by(tell)


def intercepted_by(interceptor: Interceptor) -> contextlib.AbstractContextManager[None]:
    """Call `interceptor` before each call on a native group in this block, from any thread and from C++."""
    return _intercepting.used_by(interceptor)


@SharedPatches
def _intercepting(patches: Patches) -> None:
    library = torch.library.Library("c10d", "IMPL")
    patches.on_undo(library._destroy)
    for op in _group_ops():
        library.impl(op, _kernel(op), "BackendSelect", with_keyset=True)


@functools.cache
def _group_ops() -> list[Any]:
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    ops = [getattr(torch.ops.c10d, name.removeprefix("c10d::")).default for name in names]
    return [op for op in ops if any(argument.name == "process_group" for argument in op._schema.arguments)]


def _kernel(op: Any) -> Callable[..., Any]:
    names = [argument.name for argument in op._schema.arguments]
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False))
        for interceptor in tuple(_intercepting.users):
            interceptor(op._opname.strip("_"), given)
        # This releases the GIL. Calling the device's kernel directly would not, and would deadlock with a
        # gloo thread that holds its queue's lock while it frees a tensor.
        return op.redispatch(keys & below, *args, **kwargs)

    return kernel


def _global_ranks(group: dist.ProcessGroup) -> list[int] | None:
    try:
        return dist.get_process_group_ranks(group)
    except (KeyError, ValueError):  # built without new_group
        return [] if group.size() == 1 else None
