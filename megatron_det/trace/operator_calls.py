"""Seeing the operators of one module call, forward and backward, through torch's private dispatch stack.

For every version of torch. The autograd engine resets the stack for each node, so a backward pass is watched
node by node, from hooks that add nothing to the graph.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch as dispatch
from torch.utils._pytree import tree_leaves

See = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class Watch(dispatch.TorchDispatchMode):
    """While it is on, each operator goes through `see(operator, args, kwargs)`, which runs it."""

    supports_higher_order_operators = True

    def __init__(self, see: See) -> None:
        super().__init__()
        self._see = see

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled functions would run eagerly, with other bits

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **(kwargs or {}))
        return self._see(func, args, kwargs or {})

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        with contextlib.nullcontext() if _is_watching() else self:
            yield

    def during(self, node: Any, after: Callable[[Any], None]) -> None:
        """Be on while the node runs. `after` gets the gradients that it returns."""
        pushed = []

        def start(_: Any) -> None:
            if not _is_watching():
                dispatch._push_mode(self)
                pushed.append(True)

        def stop(gradients: Any, _: Any) -> None:
            if pushed and pushed.pop():
                dispatch._pop_mode()
                after(gradients)

        node.register_prehook(start)
        node.register_hook(stop)


def _is_watching() -> bool:
    return any(isinstance(mode, Watch) for mode in dispatch._get_current_dispatch_mode_stack())


def next_node_number() -> int:
    """Of this thread. An operator's node is made just before the operator is seen."""
    return torch.autograd._get_sequence_nr()


def running_node() -> Any:
    return torch._C._current_autograd_node()


def number_of(node: Any) -> int:
    return node._sequence_nr()


def backward_of(node: Any) -> Any:
    """The `backward` of a custom autograd function, or None for one of torch's nodes."""
    return getattr(getattr(node, "_forward_cls", None), "backward", None)


def nodes_since(first: int, outputs: Iterable[Tensor]) -> set[Any]:
    """The nodes behind the outputs that this thread made from number `first` on."""
    made, found, pending = range(first, next_node_number()), set(), [each.grad_fn for each in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in found and number_of(node) in made:
            found.add(node)
            pending += [following for following, _ in node.next_functions]
    return found


def operands(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """The arguments other than `out`, flattened, and those that the operator writes."""
    schema = operator._schema.arguments
    given = {**dict(zip((each.name for each in schema), args, strict=False)), **kwargs}
    read = [given.get(each.name) for each in schema if not each.is_out]
    written = [given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]
    return tree_leaves(read), tree_leaves(written)


def has_memory(tensor: Tensor) -> bool:
    """FSDP frees a parameter's storage, and leaves its shape."""
    return (
        tensor.layout == torch.strided
        and not tensor._is_zerotensor()
        and tensor.untyped_storage().nbytes() > 0
    )
