"""Watching modules and gradients without touching the autograd graph. For every version of torch.

Module hooks will not do. A backward hook adds nodes, which reorders the accumulation of gradients and breaks
in-place modules. A forward hook runs before those registered later, is copied with its module, and is
compiled into a region that calls the module. So this takes the slot that `Module.compile` uses: it surrounds
all hooks, copies and pickles leave it out, and the compiler does not look at it.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.nn.modules import module as torch_module

from megatron_det.compat.classes import is_a
from megatron_det.compat.patches import Patches

_SLOT = "_compiled_call_impl"
_is_watched = True

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Surrounded:
    """Sends the module's calls through `around(call, args, kwargs)`, outside compiled code, until `remove`."""

    def __init__(self, module: nn.Module, around: Around) -> None:
        self._attributes, self._previous = vars(module), vars(module).get(_SLOT)
        call = self._previous or module._call_impl

        def surrounded(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or get_eval_frame_callback() is not None:
                return call(*args, **kwargs)
            return around(call, args, kwargs)

        if "torch._dynamo" in sys.modules:
            # After a graph break, the compiler would otherwise start a graph at this frame.
            torch._dynamo.eval_frame.skip_code(surrounded.__code__)
        self._attributes[_SLOT] = self._ours = surrounded

    def remove(self) -> None:
        if self._attributes.get(_SLOT) is self._ours:
            self._attributes[_SLOT] = self._previous


def compiled_wrappers(chunk: nn.Module) -> dict[nn.Module, nn.Module]:
    """The wrapper that `torch.compile` returned for each compiled module."""
    return {each._modules["_orig_mod"]: each for each in chunk.modules() if "_orig_mod" in each._modules}  # type: ignore[misc]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def unwatched(patches: Patches) -> None:
    """Keep the calls that follow out of any trace, since their results will be thrown away."""
    patches.set(sys.modules[__name__], "_is_watched", False)


def tensors_are_readable() -> bool:
    """Not while a CUDA graph is captured, nor under `vmap` and its kin."""
    capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return _is_watched and not capturing and not torch._C._are_functorch_transforms_active()


def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or torch_module._global_forward_pre_hooks)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or torch_module._global_forward_hooks) or has_pre_hooks(module)


def gradient_hooks(tensor: Tensor) -> dict[int, Any]:
    """The hooks on the tensor's current value, in the order in which they run."""
    return tensor._backward_hooks or {}


def hook_first(tensor: Tensor, hook: Callable[[Tensor], None]) -> None:
    """Like `register_hook`, but ahead of the hooks that the tensor has."""
    earlier = list(gradient_hooks(tensor))
    tensor.register_hook(hook)
    hooks = gradient_hooks(tensor)
    for key in earlier:  # autograd reads the plain dict, which `move_to_end` leaves as it is
        hooks[key] = hooks.pop(key)


class BeforeAccumulation:
    """Calls `see(gradient)` after the parameter's own hooks, and before anything adds the gradient up.

    If it returns `(None,)`, the gradient is dropped.
    """

    def __init__(self, parameter: Tensor, see: Callable[[Tensor | None], tuple[None] | None]) -> None:
        with torch.enable_grad():
            self._node = torch.autograd.graph.get_gradient_edge(parameter).node  # it lives while it is held
        self._handle = self._node.register_prehook(lambda gradients: see(gradients[0]))

    def remove(self) -> None:
        self._handle.remove()


def plain(tensor: Any) -> Tensor | None:
    """This rank's values as an ordinary tensor, or None if there are none to read."""
    if type(tensor) is not Tensor:
        if is_a(tensor, "DTensor"):
            tensor = tensor._local_tensor
        if is_a(tensor, "AsyncCollectiveTensor"):
            tensor = tensor.trigger_wait()
        if is_a(tensor, "QuantizedTensor", "Float8Tensor"):
            tensor = tensor.detach().dequantize()
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:  # a wrapper with no memory
            return None
    return None if tensor.is_meta or tensor.is_nested or tensor.is_quantized else tensor
