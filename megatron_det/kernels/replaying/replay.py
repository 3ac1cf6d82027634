"""Running a function or module again on the same inputs, and comparing all that it produced."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from megatron_det.compat.megatron import random_state
from megatron_det.kernels.replaying import options
from megatron_det.kernels.replaying.comparison import BitMismatch, differences, leaves, plain
from megatron_det.kernels.replaying.stressors import STRESSORS, Stressor


def assert_replays(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    runs: int = 2,
    backward: bool = True,
    modules: Iterable[torch.nn.Module] = (),
    stressors: Iterable[Stressor] = (),
    reset: Callable[[], object] | None = None,
) -> dict[str, Any]:
    """Call `function(*args, **kwargs)` `runs` times, and raise `BitMismatch` unless every byte repeats.

    Each run gets fresh copies of the input tensors, and starts from the same random state (Python, NumPy,
    torch and Megatron's tracker) and the same parameters and buffers. `reset` is called before each run, for
    any other state. With `backward`, fixed random gradients are sent back through the outputs.

    Compared are the outputs, the inputs, parameters and buffers after the call, and their gradients. The
    modules are `function` (or the one whose method it is), those among the arguments, and `modules`.

    Returns the first run's values by name: `output`, `output[0]`, `args[0]`, `args[0].grad`,
    `kwargs['bias'].grad`, `fc.weight.grad`, `modules[0].fc.weight.grad`. Every run is made before a
    difference is raised, so a failure on one rank leaves no other waiting in a collective.
    """
    __tracebackhide__ = True
    if runs < 2:
        raise ValueError(f"runs={runs} leaves nothing to compare. Pass 2 or more.")
    if not isinstance(args, list | tuple):
        raise TypeError(f"args is a {type(args).__name__}. Pass a tuple of arguments, such as (x,).")
    runs = max(runs, int(os.environ.get(options.RUNS, 0)))
    stressors = tuple(dict.fromkeys((*stressors, *(STRESSORS if os.environ.get(options.STRESS) else ()))))
    inputs = {"args": tuple(args), "kwargs": dict(kwargs or {})}
    state = _ModuleState(dict(_find_modules(function, inputs, modules)))
    restore_random_state = random_state.save()

    first: dict[str, Any] = {}
    failure = None
    for run in range(runs):
        state.restore()
        if reset is not None:
            reset()
        with contextlib.ExitStack() as conditions:
            for stressor in stressors:
                conditions.enter_context(stressor(run))
            restore_random_state()
            values = _run(function, _copy(inputs), state, backward)
        if run == 0:
            first = values
        elif failure is None and (found := differences(values, first)):
            failure = BitMismatch(f"run {run + 1} of {_name(function)} differs from run 1", found)
    if failure is not None:
        raise failure
    if all(value is None for value in first.values()):
        raise ValueError(f"{_name(function)} returns nothing and is given no tensor: nothing was compared.")
    return first


def _name(function: Any) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    return getattr(function, "__qualname__", type(function).__name__)


def _find_modules(
    function: Any, inputs: dict[str, Any], others: Iterable[torch.nn.Module]
) -> Iterator[tuple[str, torch.nn.Module]]:
    owner = getattr(function, "__self__", function)
    if isinstance(owner, torch.nn.Module):
        yield "", owner
    for name, value in _named({**inputs, "modules": list(others)}):
        if isinstance(value, torch.nn.Module):
            yield f"{name}.", value


def _named(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        yield from leaves(value, name)


class _ModuleState:
    """The parameters and buffers of some modules, as they were at first."""

    def __init__(self, modules: dict[str, torch.nn.Module]) -> None:
        self.modules = modules
        self.saved = {name: tensor.detach().clone() for name, tensor in self.tensors()}
        self.buffers = [
            (part, dict(part._buffers)) for module in modules.values() for part in module.modules()
        ]

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for prefix, module in self.modules.items():
            for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                yield prefix + name, tensor

    @torch.no_grad()
    def restore(self) -> None:
        for part, buffers in self.buffers:  # a module may have replaced one instead of writing to it
            part._buffers.update(buffers)
        for name, tensor in self.tensors():
            if name in self.saved:
                tensor.copy_(self.saved[name])
            tensor.grad = None
            if torch.is_tensor(main_grad := getattr(tensor, "main_grad", None)):
                main_grad.zero_()


def _copy(inputs: dict[str, Any]) -> dict[str, Any]:
    """Copy the tensors with their strides, offsets and attributes. Those that shared memory still do."""
    storages: dict[int, torch.UntypedStorage] = {}
    copies: dict[int, torch.Tensor] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in copies:
            return copies[id(tensor)]
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided:
            source = tensor.resolve_conj().resolve_neg()
            storage = source.untyped_storage()
            if source is not tensor or storage._cdata not in storages:
                storages[storage._cdata] = storage.clone()
            result = tensor.detach().new_zeros(0)
            result.set_(storages[storage._cdata], source.storage_offset(), source.shape, source.stride())
            copies[id(tensor)] = result
            vars(result).update(tree_map_only(torch.Tensor, copy, vars(tensor)))
        else:
            copies[id(tensor)] = tensor.detach().clone()
        return copies[id(tensor)].requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, copy, inputs)


def _run(
    function: Callable[..., Any], inputs: dict[str, Any], state: _ModuleState, backward: bool
) -> dict[str, Any]:
    outputs = dict(leaves(function(*inputs["args"], **inputs["kwargs"]), "output"))
    # Copied now, because a backward may use an output as scratch.
    values = {name: _snapshot(value, name) for name, value in outputs.items()}
    if backward:
        _send_gradients(
            [value for value in outputs.values() if torch.is_tensor(value) and value.requires_grad]
        )
    tensors = [(name, value) for name, value in _named(inputs) if torch.is_tensor(value)]
    for name, tensor in (*tensors, *state.tensors()):
        related = {
            name: tensor,
            f"{name}.grad": tensor.grad if tensor.is_leaf else None,
            f"{name}.main_grad": getattr(tensor, "main_grad", None),
        }
        if getattr(tensor, "grad_added_to_main_grad", False):
            del related[f"{name}.grad"]  # Megatron's placeholder, which is never written
        values.update({key: _snapshot(value, key) for key, value in related.items() if value is not None})
    return values


def _snapshot(value: Any, name: str) -> Any:
    dense = plain(value, name)
    return dense.clone() if torch.is_tensor(dense) else dense


def _send_gradients(outputs: list[torch.Tensor]) -> None:
    # Random, since the sum of ones is exact in any order, and a softmax sends back zeros for them.
    generator = torch.Generator().manual_seed(0)
    gradients = [
        torch.randn(output.shape, generator=generator, device="cpu").to(output.device, output.dtype)
        for output in outputs
    ]
    if outputs:
        torch.autograd.backward(outputs, gradients)
